"""`rrl train` and `rrl.train`: one run, or with `-m` a sweep."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from rrl.commands.job.start import preview, start
from rrl.commands.sweep.plan import is_hydra_argument, key_of, split_swept
from rrl.commands.sweep.run import run_sweep
from rrl.commands.sweep.sweepers import take_params
from rrl.config import dotted
from rrl.config.arguments import Overrides, parse, parse_flags, to_arguments
from rrl.config.compose import Composer, to_yaml
from rrl.core.errors import UserError, require
from rrl.data.readers.in_memory import saved_data
from rrl.runs.folder import RunFolder
from rrl.runtime import ranks


def train(overrides: Overrides = (), *, data: Any = None) -> Path:
    """Do what `rrl train` does, and return the run's folder, or the sweep's.

    `overrides` is a dict of settings or a list of command-line arguments. `data` is a dict of arrays or a data frame
    with one row for each step. It is saved in the run's folder, so that the run can be resumed and evaluated.
    """
    flags = parse_flags(to_arguments(overrides))
    require(not flags.cfg, "--cfg prints a config and makes no run, so it is for the command line only.")
    composer = Composer(flags.config_dir)
    if flags.multirun and ranks.launched():
        raise UserError("torchrun shares one run among its processes, so it takes no -m.")
    with ranks.process_group(), ExitStack() as stack:
        arguments = flags.overrides
        if data is not None:
            arguments = [*arguments, *_save_data(data, arguments, composer, stack)]
        if flags.multirun:
            return run_sweep(arguments, composer)
        for argument in arguments:
            require(not is_hydra_argument(argument), f"{argument} is for a sweep. Add -m.")
        typed = parse(arguments)
        # A user's own group with the name `sweep` may also hold plain settings.
        if typed.get("sweep") and take_params(composer.compose_hydra(typed, [])):
            raise UserError(f"sweep={typed['sweep']} is for a sweep. Add -m.")
        return start(composer.compose(typed), typed)


def main(arguments: Sequence[str]) -> None:
    flags = parse_flags(arguments)
    if not flags.cfg:
        train(arguments)
        return
    require(not flags.multirun, "--cfg prints one run's config. Leave out -m, and give each key one value.")
    typed = parse([argument for argument in flags.overrides if not is_hydra_argument(argument)])
    with redirect_stdout(sys.stderr):  # simulators print banners
        settings = preview(Composer(flags.config_dir).compose(typed), typed)
    print(to_yaml(settings), end="")


def _save_data(data: Any, arguments: Sequence[str], composer: Composer, stack: ExitStack) -> list[str]:
    """Writes `data` into the run's or the sweep's folder, and returns the arguments that point there."""
    require("env.dataset" not in map(key_of, arguments), "data= and env.dataset both name the data. Give one of them.")
    fixed = parse(split_swept([it for it in arguments if not is_hydra_argument(it)], composer)[0])
    given = dotted(composer.compose(fixed))
    label = f"data-{given.get('algo.name')}-{given.get('model.name')}"
    folder = RunFolder(ranks.gather(given.get("out") or RunFolder.fresh(label).path)[0])
    folder.require_unused()
    path = ranks.gather(stack.enter_context(saved_data(data, folder.path)) if ranks.is_leader() else None)[0]
    return [f"out={folder.path}", f"env.dataset={path}"]
