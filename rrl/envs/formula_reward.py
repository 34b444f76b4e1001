"""Replaces a simulator's reward by `env.reward`, so that its returns compare with the data's."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from rrl.core.observations import flatten
from rrl.envs.spaces import leaf_spaces
from rrl.task.formulas import BoundFormula, Read, evaluate


def can_compute_while_playing(formula: BoundFormula, arrays: set[str]) -> bool:
    """A step knows the next value of the observation's `arrays`, but not the next action or reward."""
    latest = dict.fromkeys(arrays, 1) | {"action": 0, "reward": 0}
    return all(read.shift <= latest.get(read.entry.array, -np.inf) for read in formula.reads)


class FormulaReward(gym.Wrapper):
    def __init__(self, env: gym.Env, formula: BoundFormula) -> None:
        super().__init__(env)
        self.formula, self.parts = formula, leaf_spaces(env.observation_space)
        self.rows: deque[dict[str, Any]] = deque(maxlen=2 - min([0, *(read.shift for read in formula.reads)]))

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec  # Gymnasium would add this wrapper, which a recorded data set cannot store

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self.rows.clear()
        self._add(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.rows[-1]["action"] = np.array(action)
        observation, self.rows[-1]["reward"], terminated, truncated, info = self.env.step(action)
        self._add(observation)
        return observation, float(evaluate(self.formula.root, self._read, np.zeros(()))), terminated, truncated, info

    def _add(self, observation: Any) -> None:
        parts = flatten(observation, leaves=self.parts).items()
        self.rows.append({f"observation {name}".strip(): np.array(part) for name, part in parts})

    def _read(self, read: Read) -> np.ndarray:
        row = self.rows[max(0, len(self.rows) - 2 + read.shift)]
        return np.array(np.ravel(row[read.entry.array])[read.entry.position], np.float64)
