"""Computes `env.reward`, `env.baseline` and `env.constraints` on a log's episodes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rrl.config import EnvConfig
from rrl.core import UserError, refuse_or_warn, require, warn
from rrl.core.observations import Shape, map_parts, named_parts
from rrl.data import Dataset, Episodes, Spec, TableColumns
from rrl.data.readers.checks import LARGEST
from rrl.envs.formula_reward import can_compute_while_playing
from rrl.task.formulas import BoundFormula, Entry, Read, bind, evaluate, step_entries

BLOCK_STEPS = 1 << 15


class FormulaColumn(NamedTuple):
    values: np.ndarray  # [S+E, size], by frame as observations are; NaN at a final frame that has no value
    labels: tuple[str, ...] = ()


def step_columns(shape: Shape | dict[str, Shape], action_size: int, table: TableColumns) -> dict[str, list[Entry]]:
    """The names by which a formula reads the observation, its parts if it has any, and the action."""
    if not isinstance(shape, dict):
        return table.entries(math.prod(shape), action_size)
    parts = {
        name: [Entry(f"observation {name}", at, (), True) for at in range(math.prod(it))] for name, it in shape.items()
    }
    return parts | step_entries("action", action_size, (), {})


def simulator_reward(env: EnvConfig, spec: Spec, required: bool) -> BoundFormula | None:
    """`env.reward` for a simulator's steps. If they lack what it reads, that is an error only if it is `required`."""
    if not (formula := env.formulas.get("env.reward")):
        return None
    action_size = math.prod(getattr(spec.actions, "shape", ()))
    columns = {"reward": [Entry("reward", 0)]} | step_columns(spec.observation_shape, action_size, spec.table)
    try:
        bound = bind(formula, columns)
        arrays = {f"observation {name}".strip() for name in named_parts(spec.observation_shape)}
        require(can_compute_while_playing(bound, arrays), "env.reward looks further ahead than the next observation.")
    except UserError as error:
        if required:
            raise UserError(f"A simulator's steps do not give what env.reward reads. {error}") from error
        warn("env.reward reads what a simulator does not give, so the policy's returns are in the simulator's reward.")
        return None
    return bound


def with_formulas(
    dataset: Dataset, env: EnvConfig, own: Mapping[str, FormulaColumn] = {}, place: Callable[[int], str] | None = None
) -> Dataset:
    """`own` are a table's columns that the formulas name. `place` gives the row of a step."""
    if not env.formulas:
        return dataset
    log = _Log(dataset, own)
    bound = {key: bind(formula, log.columns) for key, formula in env.formulas.items()}
    lengths = log.computable_lengths([read for formula in bound.values() for read in formula.reads])
    require(lengths.any(), "No step has the later values that the formulas read with next().")
    episodes, kept = dataset.episodes.first_steps_of_each(lengths)
    steps = np.flatnonzero(kept)
    values = {key: log.evaluate(formula, steps) for key, formula in bound.items()}
    notes = [*dataset.notes, *log.notes]
    if dropped := len(kept) - len(steps):
        notes.append(f"{dropped:,} steps at the ends of episodes are left out, as next() has no value there.")
    if (rewards := values.pop("env.reward", None)) is not None:
        if (wrong := ~(np.abs(rewards) < LARGEST)).any():
            step, count = int(steps[wrong.argmax()]), np.count_nonzero(wrong)
            where = (place or partial(_episode_and_step, dataset.episodes))(step)
            advice = "Guard divisions, logarithms and roots, as in log(max(x, 0.001))."
            refuse_or_warn(
                f"env.reward is {rewards[wrong][0]} at {where}, and is not finite in {count:,} steps. {advice}"
            )
        episodes = replace(episodes, rewards=np.where(wrong, 0, rewards))
    if (baseline := values.pop("env.baseline", None)) is not None:
        require((baseline := baseline != 0).any(), "env.baseline is true in no row, so there is no controller to beat.")
    broken = {key.removeprefix("env.constraints."): holds == 0 for key, holds in values.items()}
    has_rewards, scale = dataset.has_rewards or rewards is not None, dataset.score_scale if rewards is None else None
    changes = {"has_rewards": has_rewards, "score_scale": scale, "baseline": baseline, "broken": broken}
    return replace(dataset, episodes=episodes, notes=notes, **changes)  # type: ignore[arg-type]


def _episode_and_step(episodes: Episodes, step: int) -> str:
    episode = int(np.searchsorted(episodes.first_steps, step, "right")) - 1
    return f"row {step}, which is step {step - episodes.first_steps[episode]} of episode {episode} (counting from 0)"


class _Log:
    """The arrays that formulas read. `frames` have a row for each observation, and `steps` one for each action."""

    def __init__(self, dataset: Dataset, own: Mapping[str, FormulaColumn]) -> None:
        self.episodes = episodes = dataset.episodes
        self.first_steps, self.first_frames, self.notes = episodes.first_steps, episodes.first_frames, list[str]()
        actions, table = episodes.actions, dataset.table
        if actions.dtype.kind == "U":
            texts, actions = np.unique(actions, return_inverse=True)
            table = replace(table, action_categories={0: tuple(texts.tolist())})
        parts = named_parts(episodes.observations)
        self.frames = {f"observation {name}".strip(): part.reshape(len(part), -1) for name, part in parts.items()}
        self.steps = {"action": actions.reshape(len(actions), -1), "reward": episodes.rewards[:, None]}
        self.has_final = dict.fromkeys(self.frames, episodes.complete) | dict.fromkeys(self.steps, False)
        shape = map_parts(lambda part: part.shape[1:], episodes.observations)
        self.columns = {"reward": [Entry("reward", 0)]} if dataset.has_rewards else {}
        self.columns |= step_columns(shape, self.steps["action"].shape[1], table)
        for name, (values, labels) in own.items():
            self.frames[array := f"column {name}"] = values
            self.has_final[array] = ~np.isnan(values[self.first_frames + episodes.lengths]).any(1)
            single = values.dtype == np.float32
            self.columns[name] = [Entry(array, position, labels, single) for position in range(values.shape[1])]

    def last_known(self, array: str) -> np.ndarray:
        """`[E]`: the last time in each episode at which `array` has a value."""
        return self.episodes.lengths - 1 + self.has_final[array]

    def computable_lengths(self, reads: list[Read]) -> np.ndarray:
        """`[E]`. An episode that terminates keeps all its steps, since its last reward may be what matters."""
        whole, terminated = self.episodes.lengths, self.episodes.ends_terminated
        lengths = np.minimum.reduce([whole, *(self.last_known(it.entry.array) + 1 - it.shift for it in reads)]).clip(
            min=0
        )
        if count := np.count_nonzero(terminated & (lengths < whole)):
            self.notes.append(f"At {count:,} true ends next() has no value, so it repeats the last one.")
        return np.where(terminated, whole, lengths)

    def evaluate(self, formula: BoundFormula, steps: np.ndarray) -> np.ndarray:
        blocks = np.split(steps, range(BLOCK_STEPS, len(steps), BLOCK_STEPS))
        last_known = {read.entry.array: self.last_known(read.entry.array) for read in formula.reads}

        def values(block: np.ndarray) -> np.ndarray:
            episode = np.searchsorted(self.first_steps, block, "right") - 1

            def read(wanted: Read) -> np.ndarray:
                name = wanted.entry.array
                array, first = (
                    (self.frames[name], self.first_frames)
                    if name in self.frames
                    else (self.steps[name], self.first_steps)
                )
                time = (block - self.first_steps[episode] + wanted.shift).clip(0, last_known[name][episode])
                return array[first[episode] + time, wanted.entry.position].astype(np.float64)

            return evaluate(formula.root, read, np.zeros(len(block)))

        return np.concatenate(list(map(values, blocks)))
