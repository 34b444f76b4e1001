"""`rrl train`: one run, or with `-m` a sweep."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from rrl import ranks
from rrl.app import auto, settings
from rrl.app.flags import train_flags
from rrl.app.init_from import inherit
from rrl.app.schema import check
from rrl.app.start import start
from rrl.app.sweep.arguments import is_hydras
from rrl.app.sweep.command import sweep
from rrl.app.sweep.engine import Engine
from rrl.errors import require


def train(overrides: Sequence[str]) -> Path:
    """Do what `rrl train` does with these arguments, and return the run's folder, or the sweep's."""
    require(not isinstance(overrides, str), "rrl.train takes a list of arguments, such as ['env=pendulum-mixed'].")
    flags = train_flags(overrides)
    require(not flags.cfg, "--cfg prints a config and makes no run, so it is for the command line only.")
    return _train(flags)


def main(arguments: Sequence[str]) -> None:
    flags = train_flags(arguments)
    if flags.cfg:
        require(not flags.multirun, "--cfg prints one run's config. Leave out -m, and give each key one value.")
        typed = settings.parse([argument for argument in flags.overrides if not is_hydras(argument)])
        given = inherit(settings.compose(typed, flags.config_dir), typed)[0]
        check(auto.fill(given, None))
        print(settings.to_yaml(given), end="")
    else:
        _train(flags)


def _train(flags: Namespace) -> Path:
    if flags.multirun:
        require(not ranks.launched(), "torchrun shares one run among its processes, so it takes no -m.")
        return sweep(flags.overrides, flags.config_dir)
    for argument in flags.overrides:
        require(not is_hydras(argument), f"{argument} is for a sweep. Add -m.")
    typed = settings.parse(flags.overrides)
    if typed.get("sweep"):  # a user's group of that name may also hold plain settings
        lists = Engine(typed, [], flags.config_dir).take_params()
        require(not lists, f"sweep={typed['sweep']} is for a sweep. Add -m.")
    with ranks.joined():
        return start(settings.compose(typed, flags.config_dir), typed)
