"""The `rrl` command: picks the subcommand, and turns errors into a line or two and an exit status."""

import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version

from rrl.app.catalog import choices
from rrl.errors import (
    DivergedError,
    Interrupted,
    JobsFailed,
    RankLost,
    SimulatorCrashed,
    UserError,
    require,
    say,
    suggest,
)

# Each with its module in rrl.app.
COMMANDS = {name: name for name in ("inspect", "train", "resume", "collect", "export", "report")} | {"eval": "evaluate"}

HELP = """\
rrl trains policies with memory from logged data, or online in a simulator.

Commands
  rrl inspect env.dataset=FILE [env.observe=LIST] [out=PICTURE.png] [json=true]
                               see whether data is fit to learn from, and whether memory helps
  rrl train  KEY=VALUE ...     learn a policy into a new run folder
      -m                       sweep: a run for each combination of KEY=A,B,C
      --cfg job                print every key and its value, and stop
      --config-dir FOLDER      also look there for env/, algo/, model/ and sweep/ files
  rrl resume run=RUN [train.steps=N | train.env_steps=N]
                               continue a run exactly where it stopped
  rrl eval   run=RUN [eval.episodes=N] [env.id=ID] [seed=N] [video=FILE.mp4] [json=true]
                               play its policy in the simulator
  rrl eval   run=RUN eval.method=fqe [env.dataset=FILE] [json=true]
                               estimate its value from logs alone
  rrl export run=RUN [out=policy.onnx]
                               write its policy for onnxruntime
  rrl collect run=RUN dataset=me/task/name-v0 [episodes=N] [sampled=BOOL] [noise=X]
                               record its play as a Minari data set
  rrl report runs=FOLDER [out=FOLDER]
                               compare the runs in a folder: a table, a CSV file and a web page

Choices
  algo=   {algo}
  model=  {model}
  logger= {logger}
  sweep=  {sweep}

Presets
{env}

Examples
  rrl train algo=cql env=pendulum-mixed env.observe=positions    # no download
  rrl train algo=cql env=halfcheetah-medium device=cuda:0        # a public data set
  rrl train algo=cql env.dataset=logs.csv model=gru out=my-run   # your own file
  rrl train algo=sac env=pendulum env.observe=positions          # online
  rrl train algo=sac env=pendulum train.init_from=my-run         # offline, then online
  rrl train -m env=pendulum-mixed model=lstm,mlp seed=0,1,2      # a sweep
  rrl eval run=my-run env.id=Pendulum-v1 eval.episodes=100
"""


def help_text() -> str:
    presets = textwrap.fill(
        ", ".join(choices("env")),
        100,
        initial_indent="  env=    ",
        subsequent_indent=" " * 10,
        break_on_hyphens=False,
    )
    groups = {group: ", ".join(choices(group)) for group in ("algo", "model", "logger", "sweep")}
    return HELP.format(env=presets, **groups)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] == "help" or {"-h", "--help"} & set(arguments):
        print(help_text(), end="")
        return 0
    if arguments[0] == "--version":
        print(f"rrl {version('rrl')}")
        return 0
    try:
        command = arguments[0]
        require(command in COMMANDS, f"There is no command {command!r}. {suggest(command, COMMANDS)}")
        import_module(f"rrl.app.{COMMANDS[command]}").main(arguments[1:])
    except UserError as error:
        return _fail(f"error: {error}", 2)
    except OSError as error:
        if error.filename is None:  # not a matter of the user's files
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
    with suppress(BrokenPipeError):  # Ctrl-C may have ended whatever read our output
        say(message)
    return status
