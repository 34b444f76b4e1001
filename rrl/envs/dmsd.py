"""Two masses between springs and dampers, to be pushed to their targets: the DMSD task of NeoRL-2 (Gao et al. 2025)."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

MASS, STIFFNESS, DAMPING, MAX_FORCE, SECONDS, STEPS = 20.0, 2.0, 4.0, 30.0, 0.2, 100
COUPLING = np.array([[2.0, -1.0], [-1.0, 2.0]])  # each mass is tied to its wall and to the other mass
PID_GAINS = np.array([[4.604, 1.522], [0.751, 0.810], [4.977, 2.828]])  # fitted to the actions in NeoRL-2's log


class DMSD(gym.Env):
    """An observation is two positions, two velocities and two targets. A target may change halfway."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.time = self.np_random.uniform(-1, 1, (3, 2)) * [[0.25], [0.1], [1.5]], 0
        return self.state.ravel().astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        position, velocity, target = self.state
        force = MAX_FORCE * np.clip(action, -1, 1) - COUPLING @ (STIFFNESS * position + DAMPING * velocity)
        self.time += 1
        if self.time == STEPS // 2:
            target = np.where(self.np_random.random(2) < 0.5, self.np_random.uniform(-1.5, 1.5, 2), target)
        self.state = np.stack([position + SECONDS * velocity, velocity + SECONDS * force / MASS, target])
        reward = -np.log(np.abs(self.state[0] - target) + 0.01).sum()
        return self.state.ravel().astype(np.float32), float(reward), False, False, {}


def pid_controller() -> Callable[[np.ndarray], np.ndarray]:
    """For one episode."""
    errors: list[np.ndarray] = []

    def command(observation: np.ndarray) -> np.ndarray:
        errors.append(observation[4:] - observation[:2])
        terms = errors[-1], SECONDS * np.sum(errors, 0), (errors[-1] - errors[-2:][0]) / SECONDS
        return np.clip((PID_GAINS * terms).sum(0), -1, 1).astype(np.float32)

    return command


gym.register("rrl/DMSD-v0", "rrl.envs.dmsd:DMSD", max_episode_steps=STEPS)
