"""The `rrl` command: picks the subcommand, and turns errors into a line or two and an exit status."""

import gc
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from rrl.core import (
    DivergedError,
    Interrupted,
    JobsFailed,
    RankLost,
    SimulatorCrashed,
    UserError,
    first_line,
    print_note,
    suggest,
)
from rrl.core.errors import exit_is_a_crash
from rrl.core.storage import DISK_FULL
from rrl.registry import CONFIG_DIR, choices

# Maps each command to its module in rrl.commands.
COMMANDS = {name: name for name in ("inspect", "fit", "train", "resume", "compare", "collect", "export")}
COMMANDS |= {"report": "report.command", "eval": "evaluate"}


def help_text(command: str | None = None) -> str:
    """A command's help is its part of the general help, and then its own file."""
    names, indent = ", ".join(choices("env")), " " * 10
    presets = textwrap.fill(names, 100, initial_indent="  env=    ", subsequent_indent=indent, break_on_hyphens=False)
    groups = {group: ", ".join(choices(group)) for group in ("algo", "model", "recipe", "logger", "sweep")}
    text = (CONFIG_DIR / "help.txt").read_text(encoding="utf-8").format(env=presets, **groups)
    if not command:
        return text
    usage = "".join(re.findall(rf"^  rrl {command} .*\n(?:    .*\n)*", text.partition("\nChoices")[0], re.MULTILINE))
    details = (CONFIG_DIR / "help" / f"{command}.txt").read_text(encoding="utf-8")
    return f"Usage\n{usage}\n{details}" + text[text.index("\nChoices") :] * (command == "train")


def main(arguments: Sequence[str] | None = None) -> int:
    owns_process, arguments = arguments is None, sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        print(help_text(next((it for it in arguments[:2] if it in COMMANDS), None)), end="")
        return 0
    if arguments[0] == "--version":
        print(f"rrl {version('rrl')}")
        return 0
    if (command := arguments[0]) not in COMMANDS:
        return _fail(f"error: There is no command {command!r}. {suggest(command, COMMANDS)}", 2)
    try:
        if command == "train":
            import_module("rrl.config.typos").refuse_typos(arguments[1:])
        with exit_is_a_crash():
            _import_command(command, owns_process).main(arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        if owns_process:  # Python would otherwise fail again, as it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail("Stopped, because a pipe was closed.", 141)
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except OSError as error:
        if error.errno in DISK_FULL:
            return _fail(_full_disk(error, command), 2)
        if error.filename is None:  # not about one of the user's files, so keep the traceback
            raise
        return _fail(f"error: {error.filename}: {error.strerror}. Check the path and its permissions.", 2)
    except (DivergedError, SimulatorCrashed, RankLost, JobsFailed) as error:
        return _fail(f"error: {error}", 1)
    except Interrupted as stop:
        return _fail(str(stop), 128 + stop.signal_number)
    except KeyboardInterrupt:
        return _fail("Stopped.", 130)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("can't allocate memory|out of memory", str(error)):
            raise
        remedy = "Lower train.batch_size or the network's size" + ", or set train.stream=true" * ("CUDA" in str(error))
        if command not in ("train", "resume"):
            remedy = "Use device=cpu" if "CUDA" in str(error) else "Use less data, or a larger machine"
        return _fail(f"error: Out of memory ({first_line(error)[:200]}). {remedy}.", 1)
    return 0


def _import_command(command: str, owns_process: bool) -> ModuleType:
    """Searching the libraries' objects for garbage, while they load and again at exit, would take most of a second."""
    if owns_process:
        gc.disable()
    module = import_module(f"rrl.commands.{COMMANDS[command]}")
    if owns_process:
        gc.freeze()
        gc.enable()
    return module


def _full_disk(error: OSError, command: str) -> str:
    path = Path(error.filename or ".").absolute()
    disk = next(it for it in (path, *path.parents) if os.path.ismount(it))
    remedy = "Make room, and run the command again" + ", or continue a saved run with rrl resume" * (command == "train")
    return f"error: {path} cannot be written to the disk at {disk}: {error.strerror}. {remedy}."


def _fail(message: str, status: int) -> int:
    with suppress(BrokenPipeError):  # Ctrl-C may also have ended the process that reads our output
        print_note(message)
    return status
