"""Starts a run in one pass: check the settings, open the data, resolve the automatic values, train. Or resumes one."""

import re
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rrl.algos.common import learner_class
from rrl.commands.job.auto_model import choose_model, warn_of_short_slices
from rrl.commands.job.init_from import open_source_run, with_inherited
from rrl.commands.job.inputs import open_inputs, optional_simulator
from rrl.commands.job.run import run_job, with_absolute_paths
from rrl.commands.job.stored_run import announce_import, stored_config
from rrl.commands.report.outdated import mark_outdated
from rrl.config import Config, Settings, dotted
from rrl.config.check import check
from rrl.config.resolve import require_training_source, resolve, with_step_budget
from rrl.core import UserError, print_note, require
from rrl.data import Scales, Spec, measure_ranges, measure_scales, measure_stuck_limits, measure_unseen_actions
from rrl.data.prepare.infer_spec import infer_spec, observation_indices, require_fit
from rrl.data.sources import HALFCHEETAH_LOCAL, absolute_name, d4rl, needs_fetching
from rrl.envs.make import simulator_kwargs
from rrl.evaluation import require_method_usable
from rrl.registry import choices
from rrl.runs import RunFolder
from rrl.runtime import pick_device, ranks
from rrl.training import Task, pick_precision, require_gpu_for
from rrl.training.cloning import controller_integrates
from rrl.training.memory import require_memory_for
from rrl.training.world_fit import open_world
from rrl.world.roles import choose_roles, why_no_world


def check_settings(given: Settings, typed: dict[str, Any]) -> Config:
    """Refuse whatever can be refused without the data, and on any machine. `typed` are the user's own values."""
    config = check(with_inherited(given, typed))
    require_training_source(config, _non_null(typed))
    require_method_usable(config)
    name = str(config.env.dataset)
    if name in choices("env") and name not in d4rl.TASK_OF and not Path(name).exists():
        raise UserError(f"{name} is a preset. Write env={name}.")
    return config


def start(given: Settings, typed: dict[str, Any], folder: RunFolder | None = None) -> Path:
    """A sweep passes the job's `folder`, which it has locked already."""
    config = check_settings(given, typed)
    require_memory_for(config)
    device = pick_device(config.device)
    pick_precision(config.train.precision, device, faster=False)
    require_gpu_for(
        device, [f"train.{key}" for key, value in vars(config.train).items() if value], config.train.cuda_graph
    )
    folder = folder or RunFolder(ranks.gather(config.out or RunFolder.fresh(_label(config)).path)[0])
    folder.require_unused()

    config, task, scales, weights = _prepare(config, typed, device)
    run_job(with_absolute_paths(config, folder), task, scales, folder, typed, weights=weights)
    return folder.path


def preview(given: Settings, typed: dict[str, Any]) -> Settings:
    """The settings that `start` would use. Data that would need a download is taken to be large."""
    config = check(with_inherited(given, typed))
    try:
        # The id that a run draws for itself must not end up in a config that several runs use.
        return _resolve_with_no_download(config, typed).with_values({"logger.id": config.logger.id}).to_settings()
    except UserError as error:  # a config may be meant for another machine
        print_note(f"The keys that are chosen from the data stay null. {error}")
    return config.to_settings()


def _resolve_with_no_download(config: Config, typed: dict[str, Any]) -> Config:
    name, cpu = config.env.dataset, torch.device("cpu")
    require(name or config.env.id, "Name the task to see them: env=PRESET, or env.dataset=FILE.")
    is_quick_to_make = str(name).startswith("rrl/") and name != HALFCHEETAH_LOCAL
    if not name or is_quick_to_make or not needs_fetching(name):
        return _prepare(config, typed, cpu)[0]
    require(env := optional_simulator(config.env), f"{name} is not on this machine.")
    print_note(f"{name} is not on this machine. These values are for a large data set.")
    return resolve(config, Task(infer_spec(None, env, config.env), cpu, None, env).info(), _non_null(typed))


def _prepare(config: Config, typed: dict[str, Any], device: torch.device) -> tuple[Config, Task, Scales, Any]:
    """Opens the inputs. Returns the resolved config, and the weights of `train.init_from` if there are any."""
    dataset, env = open_inputs(config)
    if config.train.init_from:
        spec, scales, weights, dataset = open_source_run(config, dataset, env)
    else:
        spec, weights = infer_spec(dataset, env, config.env), None
    learner_class(config.algo, spec)  # refuses the wrong kind of action
    config = config.with_values({"env.kwargs": simulator_kwargs(config.env)})
    config = config.with_values({"env.dataset": config.env.dataset and absolute_name(config.env.dataset)})
    task = Task.for_training(config, spec, device, dataset, env)
    if not config.train.init_from:
        task, scales = _measured(config, task)
    if config.algo.needs_world:
        _require_world(config, task)
    config = _with_form_of_clone(config, task)
    if config.model.name == "auto":
        config = choose_model(config, task, _non_null(typed))
    config = resolve(config, task.info(), _non_null(typed))
    warn_of_short_slices(config)
    return config, task, scales, weights


def _measured(config: Config, task: Task) -> tuple[Task, Scales]:
    """With what the guard needs to know of the data."""
    if not task.dataset:
        return task, Scales.identity(task.spec)
    episodes, spec = task.dataset.episodes, task.spec
    targets = observation_indices("env.setpoints", config.env.setpoints, spec.observation_shape, spec.table.observation)
    spec = replace(
        spec, ranges=measure_ranges(episodes, spec), stuck_after=measure_stuck_limits(episodes, spec, targets)
    )
    spec = replace(spec, unseen_actions=() if config.is_online else measure_unseen_actions(episodes, spec))
    return replace(task, spec=spec), measure_scales(episodes, spec)


def _require_world(config: Config, task: Task) -> None:
    """Refuses what no world can be fitted to, before a run folder is made."""
    assert task.dataset
    require(ranks.count() == 1, f"algo={config.algo.name} does not run under torchrun.")
    choose_roles(task.dataset, task.spec, config.env)
    if config.world.path:
        open_world(config, task)


def _with_form_of_clone(config: Config, task: Task) -> Config:
    """A clone of a controller with integral action must add to its own previous action."""
    model = config.model
    if model.incremental and not config.train.init_from:
        require(config.algo.clones, "model.incremental applies to algo=bc and algo=model_based.")
        require(not why_no_world(task.spec), "model.incremental needs one vector of readings, and continuous actions.")
    is_open = config.algo.clones and model.incremental is None and model.previous_action is not False
    is_open = is_open and model.actor == "gaussian" and not model.reads_rewards
    if is_open and model.differences and controller_integrates(task):
        print_note("The logged controller integrates, so the policy adds to its previous action.")
        return config.with_values({"model.incremental": True})
    return config


def _non_null(typed: dict[str, Any]) -> list[str]:
    return [key for key, value in typed.items() if value is not None]


def _label(config: Config) -> str:
    name = str(config.env.id).split(":")[-1]
    if config.env.dataset:
        data = Path(config.env.dataset)
        name = data.stem if Path(absolute_name(str(data))).is_absolute() else "-".join(data.parts[-2:])
    return re.sub(r"[^\w-]+", "_", f"{name[:40]}-{config.algo.name}-{config.model.name}")


def _require_same_task(config: Config, trained: Config) -> None:
    ours, theirs = (dotted(asdict(it.env), "env.") for it in (config, trained))
    for key in sorted((ours.keys() | theirs.keys()) - {"env.dataset", "env.vectorization"}):
        if ours.get(key) != theirs.get(key):
            raise UserError(
                f"The task file changes {key}, so the run cannot go on. Start a new one, or use train.init_from."
            )


def resume(folder: RunFolder, values: dict[str, Any]) -> None:
    # The lock is taken before the checkpoint is read, so that no other process writes a newer one.
    with folder.locked() if ranks.is_leader() else nullcontext():
        config = with_absolute_paths(stored_config(folder, values, to_train=True), folder)
        announce_import(config, values)
        if "env" in values:
            _require_same_task(config, stored_config(folder, {key: values[key] for key in values.keys() & {"plugins"}}))
        require_training_source(config, values)
        require_method_usable(config)
        device = pick_device(config.device)
        require_gpu_for(device, [key for key, value in values.items() if value], config.train.cuda_graph)
        config = with_step_budget(config, None if "train.steps" in values else config.train.env_steps)

        checkpoint = folder.load_checkpoint()
        done = checkpoint["progress"]["step"]
        key, least = ("env_steps", config.online.env_steps_for(done)) if config.train.env_steps else ("steps", done)
        if not config.train.steps >= done:
            raise UserError(f"The run has made {done:,} updates, so train.{key} must be {least} or more.")
        dataset, env = open_inputs(config)
        if (dataset and dataset.sha256) != checkpoint["dataset_sha256"]:
            problem = f"{config.env.dataset} is not the data that this run learned from: its sha256 differs"
            raise UserError(f"{problem}. Point env.dataset at the original, or start a new run.")
        # The stored spec and scales are used, whatever this release would derive from the data.
        spec, scales = Spec.from_dict(checkpoint["spec"]), Scales(**checkpoint["scales"])
        if env:
            require_fit(spec, env, "The run")
        if dataset and not spec.table.mask:  # an earlier release ignored masks
            dataset = replace(dataset, episodes=replace(dataset.episodes, masks=None))
        dataset = dataset and dataset.with_categories_of(spec.table)
        if dataset and "reward_headroom" not in checkpoint["scales"]:  # before version 4
            episodes = dataset.shaped_as(spec.observation_shape).episodes
            scales = replace(scales, reward_headroom=measure_scales(episodes, spec).reward_headroom)
        if ranks.is_leader() and (
            config.train.steps > done or (config.algo.needs_world and checkpoint["format_version"] < 5)
        ):
            mark_outdated(folder)
        run_job(config, Task.for_training(config, spec, device, dataset, env), scales, folder, values, checkpoint)
