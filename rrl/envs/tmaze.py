"""The passive T-maze of Ni et al. 2023, "When Do Transformers Shine in RL?", as `rrl.envs.tmaze:TMaze-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np

FORWARD, UP, BACK, DOWN = range(4)
LONGEST, MAX_DISTRACTORS = 100_000, 100


class TMaze(gym.Env):
    """An observation is (at the junction, side), then noise. At reset, `side` shows the goal: 1 is up, -1 is down.

    An episode is just long enough to walk the corridor and turn. The last step gives a reward of 1 in the goal's arm.
    Each earlier step costs 1 / length if the agent has fallen behind a straight walk.
    """

    def __init__(self, length: int, distractors: int) -> None:
        limits = [("length", length, 1, LONGEST), ("distractors", distractors, 0, MAX_DISTRACTORS)]
        for name, value, low, high in limits:
            if type(value) is not int or not low <= value <= high:
                raise ValueError(f"{name} must be a whole number from {low} to {high:,}")
        self.length, self.distractors = length, distractors
        self.observation_space = gym.spaces.Box(-1, 1, (2 + distractors,))
        self.action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.goal = 2 * int(self.np_random.integers(2)) - 1
        self.time = self.place = self.side = 0
        return self._frame(self.goal), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time += 1
        if action in (FORWARD, BACK):
            self.place = min(max(self.place + (1 if action == FORWARD else -1), 0), self.length)
        elif self.place == self.length:
            self.side = 1 if action == UP else -1
        over = self.time > self.length
        reward = float(self.side == self.goal) if over else -(self.place < self.time) / self.length
        return self._frame(self.side), reward, over, False, {}

    def _frame(self, side: int) -> np.ndarray:
        noise = self.np_random.uniform(-1, 1, self.distractors)
        return np.array([self.place == self.length, side, *noise], dtype=np.float32)


def make(length: int = 100, distractors: int = 0) -> gym.Env:
    """The maze ends its own episodes. The `TimeLimit` only tells rrl how long they are."""
    return gym.wrappers.TimeLimit(TMaze(length, distractors), length + 1)


def guess(observation: np.ndarray, rng: np.random.Generator) -> int:
    """A policy with no memory: it walks the corridor, and turns up or down at random."""
    return int(rng.choice([UP, DOWN])) if observation[0] else FORWARD


gym.register("TMaze-v0", "rrl.envs.tmaze:make")
