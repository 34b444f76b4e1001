"""Starts a new run: opens its data, and settles what was left for the data to choose."""

import re
from pathlib import Path
from typing import Any

from rrl import ranks
from rrl.algos import ALGORITHMS, learner_for
from rrl.app import auto, fqe, online, settings
from rrl.app.catalog import choices
from rrl.app.init_from import inherit, inherited_scales
from rrl.app.job import Job, run_job
from rrl.app.opening import open_task, require_same_columns
from rrl.app.schema import Config, Settings, check
from rrl.data import d4rl
from rrl.data.scales import measure_scales
from rrl.data.sources import absolute
from rrl.data.spec import derive_spec, require_data_fits, require_fit
from rrl.errors import UserError, require
from rrl.observations import each
from rrl.runtime.device import pick_device
from rrl.runtime.player import step_limit
from rrl.runtime.run_folder import RunFolder
from rrl.runtime.updater import pick_precision, require_gpu_for
from rrl.types import Scales, Spec


def check_early(given: Settings, typed: dict[str, Any]) -> tuple[Config, Settings, dict[str, Any] | None]:
    """Refuse what can be refused before any download, and on any machine.

    Returns a config with stand-ins for what the data will choose, and what `inherit` does.
    """
    given, source = inherit(given, typed)
    early = check(auto.fill(given, None))
    online.require_a_source(early, _chosen(typed))
    fqe.require_logs(early)
    name = str(early.env.dataset)
    require(
        name not in choices("env") or name in d4rl.TASK_OF or Path(name).exists(),
        f"{name} is a preset. Write env={name}.",
    )
    return early, given, source


def start(given: Settings, typed: dict[str, Any], folder: RunFolder | None = None) -> Path:
    """`typed` is the part of `given` that was on the command line. A sweep brings the `folder`."""
    early, given, source = check_early(given, typed)
    device = pick_device(early.device)
    pick_precision(early.train.precision, device, pays=False)
    require_gpu_for(device, [f"train.{key}" for key, value in vars(early.train).items() if value])
    folder = folder or RunFolder(ranks.gathered(early.out or RunFolder.fresh(_label(early)).path)[0])
    folder.require_unused()

    dataset, env = open_task(early)
    if source:
        spec = Spec.from_dict(source["spec"])
        if env:
            require_fit(spec, env, "The run in train.init_from")
        if dataset:
            require_data_fits(spec, dataset.shaped_as(spec.observation_shape))
            require_same_columns(dataset, RunFolder(str(early.train.init_from)))
        scales = inherited_scales(source, early, dataset)
    else:
        spec = derive_spec(dataset, env, early.env.observed, early.env.action_type)
        scales = measure_scales(dataset.episodes, spec) if dataset else Scales.neutral(spec)
    learner_for(early.algo.name, spec)
    if spec.discrete:
        _refuse_continuous_keys(given, early, spec)
    config = check(auto.fill(given, spec))
    config.model.state_shape = _state_shape(config.model.state_shape, spec)
    online.fill(config, spec, env, _chosen(typed))
    auto.hold_out(config, watched=bool(env))
    played = step_limit(env) if env and online.is_online(config) else 0
    auto.fit_episodes(config, int(dataset.episodes.lengths.max()) if dataset else 0, played)
    config.logger.choose_id()
    run_job(Job(config, folder, device, dataset, env, spec, scales), weights=source and source["learner"])
    return folder.path


def _chosen(typed: dict[str, Any]) -> list[str]:
    return [key for key, value in typed.items() if value is not None]


def _label(config: Config) -> str:
    if config.env.dataset:
        data = Path(config.env.dataset)
        name = data.stem if Path(absolute(str(data))).is_absolute() else "-".join(data.parts[-2:])
    else:
        name = str(config.env.id).split(":")[-1]
    return re.sub(r"[^\w-]+", "_", f"{name[:40]}-{config.algo.name}-{config.model.name}")


def _state_shape(given: Any, spec: Spec) -> Any:
    derived = each(list, spec.state_shape)
    require(
        given in (None, derived),
        f"model.state_shape is {given}, but ONE frame has shape {derived}; the sequence length is no part of it. "
        f"Use model.state_shape={settings.to_override(derived)}, or leave it out.",
    )
    return derived


def _refuse_continuous_keys(given: Settings, config: Config, spec: Spec) -> None:
    """A setting that would silently do nothing is a mistake."""
    defaults = settings.compose({"algo": config.algo.name})
    chosen = auto.fill(defaults, spec)
    for key, harmless in ALGORITHMS[config.algo.name].continuous_only.items():
        if given["algo"].get(key, harmless) not in (defaults["algo"][key], chosen["algo"][key], harmless):
            raise UserError(f"algo.{key} applies to continuous actions only, and these are discrete. Leave it out.")
