"""Fits a task's world in a folder, or opens the one that `world.path` names. Training and `rrl compare` share this."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rrl.config import Config
from rrl.core import UserError, format_names, normalize_name, require, warn
from rrl.data import Spec, measure_unseen_actions
from rrl.data.sources import absolute_name
from rrl.envs import time_limit
from rrl.runtime import seeded
from rrl.sim.log import Log
from rrl.sim.model import WorldModel
from rrl.sim.plant import Plant, objective_for
from rrl.training.task import Task
from rrl.world.assessment import why_not_identified
from rrl.world.figures import PICTURES, draw_fit
from rrl.world.fit import fit_world
from rrl.world.roles import choose_roles
from rrl.world.stored import FORMAT_VERSION, REPORT, WEIGHTS, World, load_world

CHECKPOINT = "fit_checkpoint.pt"
SAME_PERIOD = 0.2  # steps whose lengths differ by less than this share count as alike


def logged(task: Task) -> Log:
    assert task.dataset
    return Log.of(task.dataset, task.spec).to(task.device)


def measured(config: Config, task: Task, log: Log) -> WorldModel:
    """The roles and the scales of the task's world."""
    assert task.dataset
    spec = replace(task.spec, unseen_actions=measure_unseen_actions(task.dataset.episodes, task.spec))
    return WorldModel(spec, choose_roles(task.dataset, spec, config.env)).to(task.device).measure(log)


def fit_key(config: Config, task: Task, judged: bool) -> str:
    """A digest of all that a fit depends on."""
    assert task.dataset
    keys = ["columns", "reward", "baseline", "constraints", "exogenous", "setpoints", "ends", "period", "time_format"]
    keys += ["action_shift", "privileged", "corrupt"]
    settings = [getattr(config.env, key) for key in keys], config.world.steps, config.seed, judged, FORMAT_VERSION
    return hashlib.sha256(repr((task.dataset.sha256, task.spec, settings)).encode()).hexdigest()[:16]


def fit_in(folder: Path, config: Config, task: Task, log: Log, judged: bool = False) -> World:
    """On the judge's part of the log, or on the other. An interrupted fit goes on from its checkpoint in `folder`."""
    scales, key = measured(config, task, log), fit_key(config, task, judged)
    objective, held_out = objective_for(config.env, task.spec, scales.known), log.part(not judged)
    folder.mkdir(parents=True, exist_ok=True)
    with seeded(task.device, config.seed):
        fit = fit_world(
            scales, log.part(judged), held_out, objective.entries, config.world.steps, folder / CHECKPOINT, key
        )
    if objective.reward_formula:
        fit.report["reward"] = "formula"
    elif config.env.reward:
        problem = "The world learns the reward, because env.reward reads a column that is no observation or action"
        remedy = "Add such a column to env.columns.observation, and to env.setpoints if it does not act on the plant."
        fit.report["warnings"].append(f"{problem}, or looks over a step ahead. {remedy}")
    if any(fit.effects.identified) and (why := why_not_identified(Plant(fit.model, log, config.env), fit.effects)):
        fit.report["warnings"].append(why)
    draw_fit(folder, fit, held_out)
    about: dict[str, Any] = asdict(config.env) | {
        "dataset": absolute_name(str(config.env.dataset)),
        "id": None,
        "kwargs": {},
    }
    about["time_limit"] = time_limit(task.env)
    world = World(fit.model, fit.outcomes, fit.effects, fit.report, about, key, log.actions[0].tolist())
    world.save(folder)
    (folder / CHECKPOINT).unlink(missing_ok=True)
    for warning in fit.report["warnings"]:
        warn(warning)
    return world


def has_world(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file()


def require_nothing_lost(folder: Path) -> None:
    """A fit writes its pictures and its report before its weights, so those that a stopped fit left are rrl's own."""
    with suppress(OSError, ValueError, TypeError):
        if {"errors", "step_responses", "format_version"} <= set(json.loads((folder / REPORT).read_bytes())):
            return
    for name in (REPORT, *(() if (folder / ".lock").exists() else PICTURES)):
        require(not (folder / name).exists(), f"{folder / name} exists, and is not rrl's. Choose another out.")


def require_same_period(owner: str, theirs: float | None, ours: float | None) -> None:
    if theirs and ours and not math.isclose(theirs, ours, rel_tol=SAME_PERIOD):
        problem = f"{owner} was made for steps of {theirs:g} seconds, and this task's are {ours:g}"
        raise UserError(f"{problem}. Use the same env.period.")


def open_world(config: Config, task: Task) -> World | None:
    """A world from another log may serve, if it has the same columns, roles and limits and predicts all that is needed.

    It is None for one of format version 1, which was never checked for the bias that feedback causes.
    """
    world, spec = load_world(str(config.world.path)), task.spec
    model, again = world.model, "Fit it again with this task, or leave world.path out."
    theirs, name = model.spec, f"The world in {config.world.path}"
    for role in ("observation", "action"):
        own, other = ([normalize_name(it) for it in getattr(table, role)] for table in (spec.table, theirs.table))
        require(not (own and other) or own == other, f"{name} has other {role} columns: {format_names(other)}. {again}")
    if (theirs.observation_shape, theirs.table.categories) != (spec.observation_shape, spec.table.categories):
        raise UserError(f"{name} has other observations, of shape {theirs.observation_shape}. {again}")
    require_same_period(name, theirs.table.period, spec.table.period)
    limits = f"low {list(theirs.amounts.low)}, high {list(theirs.amounts.high)}, rate {list(theirs.amounts.rate)}"
    same_actions = replace(theirs.amounts, shape=()) == replace(spec.amounts, shape=())  # a simulator may add an axis
    require(same_actions, f"{name} has other actions or limits: {limits}. {again}")
    if lacking := set(spec.observe or range(len(model.names))) - model.known:
        raise UserError(f"{name} leaves out {model.names[lacking.pop()]}, which the policy sees. {again}")
    same_reward = model.roles.learns_reward and world.task["reward"] == config.env.reward
    require(
        objective_for(config.env, spec, model.known).reward_formula or same_reward,
        f"{name} has another reward. {again}",
    )
    if world.log:
        return None
    _require_same_roles(world, config, task, spec, f"{name} has other roles", again)
    return world


def _require_same_roles(world: World, config: Config, task: Task, spec: Spec, problem: str, remedy: str) -> None:
    assert task.dataset
    ours, theirs = choose_roles(task.dataset, spec, config.env), world.model.roles
    for key, role in (("setpoints", "setpoints"), ("exogenous", "declared")):
        if differing := set(getattr(ours, role)) ^ set(getattr(theirs, role)):
            names = format_names([world.model.names[entry] for entry in sorted(differing)])
            raise UserError(f"{problem}: it and this task differ on whether {names} is in env.{key}. {remedy}")
    require(theirs.learns_ends or not ours.learns_ends, f"{problem}: it knows of no true ends. {remedy}")
