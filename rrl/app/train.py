"""`rrl train`."""

import re
from collections.abc import Sequence
from pathlib import Path

from rrl.algos import ALGORITHMS
from rrl.app import auto, settings
from rrl.app.catalog import choices
from rrl.app.flags import train_flags
from rrl.app.job import open_data, run_job
from rrl.app.schema import Config, Settings, check
from rrl.data import d4rl
from rrl.data.scales import measure_scales
from rrl.data.sources import absolute
from rrl.data.spec import derive_spec
from rrl.errors import UserError, require
from rrl.runtime.device import pick_device
from rrl.runtime.run_folder import RunFolder
from rrl.types import Spec


def train(overrides: Sequence[str]) -> Path:
    """Do what `rrl train` does with these arguments, and return the run's folder."""
    require(not isinstance(overrides, str), "rrl.train takes a list of arguments, such as ['env=pendulum-mixed'].")
    flags = train_flags(overrides)
    require(not flags.cfg, "--cfg prints a config and makes no run, so it is for the command line only.")
    return _train(settings.compose(settings.parse(flags.overrides), flags.config_dir))


def main(arguments: Sequence[str]) -> None:
    flags = train_flags(arguments)
    given = settings.compose(settings.parse(flags.overrides), flags.config_dir)
    if flags.cfg:
        check(auto.fill(given, None))
        print(settings.to_yaml(given), end="")
    else:
        _train(given)


def _train(given: Settings) -> Path:
    # What can be refused without the data is refused before any download.
    early = check(auto.fill(given, None))
    require(early.env.dataset, "There is no data. Name a preset, such as env=pendulum-mixed, or env.dataset=FILE.")
    name = str(early.env.dataset)
    require(
        name not in choices("env") or name in d4rl.TASK_OF or Path(name).exists(),
        f"{name} is a preset. Write env={name}.",
    )
    device = pick_device(early.device)
    folder = RunFolder(early.out) if early.out else RunFolder.fresh(_label(early))
    folder.require_unused()

    dataset, env = open_data(early)
    spec = derive_spec(dataset, env, early.env.observed, early.env.action_type)
    if spec.discrete:
        _refuse_continuous_keys(given, early)
    config = check(auto.fill(given, spec))
    config.model.state_shape = _state_shape(config.model.state_shape, spec)
    run_job(config, folder, dataset, spec, measure_scales(dataset.episodes, spec), device, can_evaluate=env is not None)
    return folder.path


def _label(config: Config) -> str:
    data = Path(str(config.env.dataset))
    name = data.stem if Path(absolute(str(data))).is_absolute() else "-".join(data.parts[-2:])
    return re.sub(r"[^\w-]+", "_", f"{name[:40]}-{config.algo.name}-{config.model.name}")


def _state_shape(given: list[int] | None, spec: Spec) -> list[int]:
    derived = list(spec.state_shape)
    right = str(derived).replace(" ", "")
    require(
        given in (None, derived),
        f"model.state_shape is {given}, but ONE frame has shape {derived}; the sequence length is no part of it. "
        f"Use model.state_shape={right}, or leave it out.",
    )
    return derived


def _refuse_continuous_keys(given: Settings, config: Config) -> None:
    """A setting that would silently do nothing is a mistake."""
    defaults = settings.compose({"algo": config.algo.name})["algo"]
    for key, harmless in ALGORITHMS[config.algo.name].continuous_only.items():
        if given["algo"][key] not in (defaults[key], harmless):
            raise UserError(f"algo.{key} applies to continuous actions only, and these are discrete. Leave it out.")
