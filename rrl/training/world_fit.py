"""Fits a task's world in a folder, or opens the one that `world.path` names. `rrl fit` and training share this."""

import hashlib
from dataclasses import replace
from pathlib import Path

from rrl.config import Config, EnvConfig
from rrl.core import UserError, format_names, normalize_name, require, warn
from rrl.data import Dataset, Spec
from rrl.runtime.seeding import seeded
from rrl.training.task import Task
from rrl.world.figures import draw_fit
from rrl.world.fit import fit_world
from rrl.world.layout import choose_layout
from rrl.world.log import Log
from rrl.world.objective import Objective
from rrl.world.stored import WEIGHTS, World, load_world

CHECKPOINT = "fit_checkpoint.pt"
MIN_STEPS = 100


def logged(task: Task) -> Log:
    assert task.dataset
    return Log.of(task.dataset.episodes, task.spec, task.dataset.baseline).to(task.device)


def fit_key(config: Config, dataset: Dataset, spec: Spec, *more: object) -> str:
    """A digest of all that a fit depends on, and of `more`."""
    env = config.env
    settings = (
        env.mapping,
        env.reward,
        env.exogenous,
        env.ends,
        env.period,
        env.time_format,
        config.world.steps,
        config.seed,
    )
    return hashlib.sha256(repr((dataset.sha256, spec, settings, *more)).encode()).hexdigest()[:16]


def require_fittable(dataset: Dataset, spec: Spec, env: EnvConfig) -> None:
    choose_layout(dataset, spec, env, quiet=True)
    episodes = dataset.episodes
    count = int((episodes.lengths - ~episodes.complete).sum())
    require(
        count >= MIN_STEPS, f"A world needs at least {MIN_STEPS} steps with a next observation, and there are {count}."
    )


def fit_in(folder: Path, config: Config, task: Task, log: Log) -> World:
    """An interrupted fit goes on from its checkpoint in `folder`."""
    assert task.dataset
    layout, key = choose_layout(task.dataset, task.spec, config.env), fit_key(config, task.dataset, task.spec)
    folder.mkdir(parents=True, exist_ok=True)
    with seeded(task.device, config.seed):
        fit = fit_world(layout, log, config.world.steps, folder / CHECKPOINT, key)
    if Objective(config.env, task.spec, layout.known).reward_formula:
        fit.report["reward"] = "formula"
    elif config.env.reward:
        problem = "The world learns the reward, because env.reward reads a column that is no observation or action"
        remedy = "Add such a column to env.columns.observation, and to env.exogenous if no action affects it."
        fit.report["warnings"].append(f"{problem}, or looks over a step ahead. {remedy}")
    draw_fit(folder, fit, log)
    (world := World(fit.model, log, fit.report, config.env.reward, key)).save(folder)
    (folder / CHECKPOINT).unlink(missing_ok=True)
    for warning in fit.report["warnings"]:
        warn(warning)
    return world


def require_world_fits(world: World, config: Config, spec: Spec) -> None:
    """A world from another log may serve, if it has the same columns and limits and predicts all that is needed."""
    layout, again = world.model.layout, "Fit it again with this task, or leave world.path out."
    theirs, name = layout.spec, f"The world in {config.world.path}"
    for role in ("observation", "action"):
        own, other = ([normalize_name(it) for it in getattr(table, role)] for table in (spec.table, theirs.table))
        require(not (own and other) or own == other, f"{name} has other {role} columns: {format_names(other)}. {again}")
    if (theirs.observation_shape, theirs.table.categories) != (spec.observation_shape, spec.table.categories):
        raise UserError(f"{name} has other observations, of shape {theirs.observation_shape}. {again}")
    limits = f"low {list(theirs.amounts.low)}, high {list(theirs.amounts.high)}, rate {list(theirs.amounts.rate)}"
    same_actions = replace(theirs.amounts, shape=()) == replace(spec.amounts, shape=())  # a simulator may add an axis
    require(same_actions, f"{name} has other actions or limits: {limits}. {again}")
    if lacking := set(spec.observe or range(layout.size)) - layout.known:
        raise UserError(f"{name} leaves out {layout.names[lacking.pop()]}, which the policy sees. {again}")
    has_formula = Objective(config.env, spec, layout.known).reward_formula
    require(
        has_formula or (layout.learns_reward and world.reward == config.env.reward),
        f"{name} has another reward. {again}",
    )


def has_world(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file()


def open_world(config: Config, spec: Spec) -> World:
    require_world_fits(world := load_world(str(config.world.path)), config, spec)
    return world
