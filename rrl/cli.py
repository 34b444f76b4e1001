"""The `rrl` command: picks the subcommand, and turns errors into a line or two and an exit status."""

import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version

from rrl.core import DivergedError, Interrupted, JobsFailed, RankLost, SimulatorCrashed, UserError, print_note, suggest
from rrl.registry import CONFIG_DIR, choices

# Maps each command to its module in rrl.commands.
COMMANDS = {name: name for name in ("inspect", "fit", "train", "resume", "compare", "collect", "export", "report")} | {
    "eval": "evaluate"
}


def help_text() -> str:
    names, indent = ", ".join(choices("env")), " " * 10
    presets = textwrap.fill(names, 100, initial_indent="  env=    ", subsequent_indent=indent, break_on_hyphens=False)
    groups = {group: ", ".join(choices(group)) for group in ("algo", "model", "logger", "sweep")}
    return (CONFIG_DIR / "help.txt").read_text(encoding="utf-8").format(env=presets, **groups)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        print(help_text(), end="")
        return 0
    if arguments[0] == "--version":
        print(f"rrl {version('rrl')}")
        return 0
    if (command := arguments[0]) not in COMMANDS:
        return _fail(f"error: There is no command {command!r}. {suggest(command, COMMANDS)}", 2)
    try:
        import_module(f"rrl.commands.{COMMANDS[command]}").main(arguments[1:])
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except OSError as error:
        if error.filename is None:  # not about one of the user's files, so keep the traceback
            raise
        return _fail(f"error: {error.filename}: {error.strerror}. Check the path and its permissions.", 2)
    except (DivergedError, SimulatorCrashed, RankLost, JobsFailed) as error:
        return _fail(f"error: {error}", 1)
    except Interrupted as stop:
        return _fail(str(stop), 128 + stop.signal_number)
    except KeyboardInterrupt:
        return _fail("Stopped.", 130)
    return 0


def _fail(message: str, status: int) -> int:
    with suppress(BrokenPipeError):  # Ctrl-C may also have ended the process that reads our output
        print_note(message)
    return status
