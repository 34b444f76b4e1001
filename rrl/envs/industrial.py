"""Siemens' Industrial Benchmark (Hein et al. 2017) at set point 70, as a Gymnasium environment."""

from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from rrl.core import install_line, require

SET_POINT, STEPS = 70, 1000


class Industrial(gym.Env):
    """An observation is the set point, the three steerings, fatigue and consumption. Actions move the steerings."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,))
    action_space = gym.spaces.Box(-1, 1, (3,))

    def __init__(self) -> None:
        installed = find_spec("industrial_benchmark_python")
        require(installed, f"The Industrial Benchmark is not installed. Install it: {install_line('industrial')}")
        self.module: Any = import_module("industrial_benchmark_python.IDS")
        # The package uses `np.float`, which NumPy has removed, and reseeds NumPy's global generator. It gets its own
        # copy of NumPy's names, so that it runs and leaves the caller's random numbers alone.
        self.numpy = SimpleNamespace(**vars(np) | {"float": float, "random": np.random.RandomState()})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.module.np = self.numpy
        self.plant = self.module.IDS(SET_POINT, inital_seed=int(self.np_random.integers(2**32)))
        return self.plant.visibleState()[:6].astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.module.np = self.numpy
        self.plant.step(np.clip(action, -1, 1).astype(float))
        observation = self.plant.visibleState()[:6]
        return observation.astype(np.float32), -float(3 * observation[4] + observation[5]) / 100, False, False, {}


def steer_towards(observation: np.ndarray, level: float) -> np.ndarray:
    return np.clip(level - observation[1:4], -1, 1).astype(np.float32)


gym.register("rrl/Industrial-v0", "rrl.envs.industrial:Industrial", max_episode_steps=STEPS)
