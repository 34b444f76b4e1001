"""Gives each entry of an observation its role in a world: learned, replayed, computed, or left out."""

import numpy as np

from rrl.config import EnvConfig
from rrl.core import UserError, require, warn
from rrl.data import Dataset, Spec
from rrl.data.prepare import observation_indices
from rrl.sim.log import Log
from rrl.sim.plant import objective_for
from rrl.task.roles import Roles

RARE_CHANGE = 0.03  # an entry that changes in fewer of the steps than this cannot be learned step by step
MIN_STEPS = 100


def why_no_world(spec: Spec) -> tuple[str, str] | None:
    """The problem and the algorithms to use instead, for observations or actions of a kind that no world takes."""
    needs = "A world needs observations that are one vector of numbers, and continuous actions"
    if spec.discrete:
        return f"{needs}. These actions are discrete", "algo=cql"
    if spec.amounts.labels:
        return f"{needs}. These actions include a choice", "algo=td3_bc or algo=cql"
    if not isinstance(spec.observation_shape, tuple) or len(spec.observation_shape) != 1 or spec.labels:
        return f"{needs}. These have shape {spec.observation_shape}, or are labels", "algo=td3_bc or algo=cql"
    return None


class NoWorld(UserError):
    def __init__(self, problem: str, instead: str | None = None) -> None:
        super().__init__(f"{problem}: use {instead}." if instead else f"{problem}.")
        self.problem = problem


def choose_roles(dataset: Dataset, spec: Spec, env: EnvConfig) -> Roles:
    """A world has the entries that the policy sees, and those that the formulas read."""
    if found := why_no_world(spec):
        raise NoWorld(*found)
    episodes, frames = dataset.episodes, np.asarray(dataset.episodes.observations)
    objective = objective_for(env, spec, every := range(frames.shape[1]))
    exogenous, setpoints = (
        observation_indices(f"env.{key}", getattr(env, key), spec.observation_shape, spec.table.observation)
        for key in ("exogenous", "setpoints")
    )
    for key, entries in (("exogenous", exogenous), ("setpoints", setpoints)):
        for entry in set(entries) & set(spec.actuator):
            require(False, f"Entry {entry} of the observation is in both env.{key} and env.actuator.")
    declared = tuple(dict.fromkeys(exogenous + setpoints))
    rest = sorted({*(spec.for_critics.observe or every), *objective.entries} - {*declared, *spec.actuator})

    steps = np.delete(np.arange(len(frames)), episodes.first_frames + episodes.lengths)
    if (count := len(steps) - np.count_nonzero(~episodes.complete)) < MIN_STEPS:
        raise NoWorld(f"A world needs at least {MIN_STEPS} steps with a next observation, and there are {count}")
    log = Log.of(dataset, spec)
    if min(len(log.part(judged).steps(before=1)) for judged in (False, True)) < MIN_STEPS // 10:
        raise NoWorld("A world needs episodes of at least two steps, in both the judge's part of the log and the rest")
    steps = steps[:: 1 + len(steps) // 200_000]
    changed = frames[steps + 1] != frames[steps]
    changes, repeated = changed.mean(0), (changed & (frames[steps] != frames[steps - 1])).mean(0)
    is_held = (changes < RARE_CHANGE) & (2 * repeated <= changes)  # one that mostly rests at a bound moves in runs
    held = [entry for entry in rest if is_held[entry] or entry in spec.table.categories]
    if not (learned := tuple(entry for entry in rest if entry not in held)):
        raise NoWorld(
            "A world has nothing to learn here: every observation is exogenous, an actuator, or hardly changes"
        )
    inputs = tuple(entry for entry in (*declared, *held) if entry not in setpoints)
    if env.terminal_cost is not None and not episodes.terminated.any():
        warn("env.terminal_cost has no effect, since no episode of the log truly ends. See env.columns.terminated.")
    learns_reward = dataset.has_rewards and not objective.reward_formula
    return Roles(
        learned, inputs, declared, learns_reward, bool(episodes.terminated.any()), tuple(dict.fromkeys(setpoints))
    )
