"""Tiny simulators with known answers, named as `toy_envs:Cue-v0`."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete


class Toy(gym.Env):
    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.secret = 0, self.np_random.integers(2)
        return self.frame(), {}

    def frame(self):
        return self.np_random.normal(size=2)

    def step(self, action):
        self.time += 1
        reward, terminated = self.outcome(action)
        return self.frame(), reward, terminated, False, {}


class Cue(Toy):
    """Only the first frame shows the cue, and it must be answered five steps later. The return is 1 or 0."""

    def __init__(self, discrete):
        self.action_space = Discrete(2) if discrete else Toy.action_space

    def frame(self):
        return np.array([(2.0 * self.secret - 1) * (self.time == 0), self.time == 5])

    def outcome(self, action):
        return float(self.time == 6 and (np.sum(action) > 0) == self.secret), self.time == 6


class Setpoint(Toy):
    """A bandit whose actions lie in 300..500, of which 420 is the best."""

    action_space = Box(300, 500, (1,))

    def outcome(self, action):
        return -(((action[0] - 420) / 100) ** 2), True


class Uneven(Toy):
    """Lasts 2 or 30 steps, and pays for each action."""

    def outcome(self, action):
        return 1 + float(action[0]), self.time == (30 if self.secret else 2)


class Steady(Toy):
    """Pays 10 a step, and never ends by itself. It prints, and draws from torch's generator."""

    def __init__(self, crash_at=None, nan_at=None):
        self.crash_at, self.nan_at = crash_at, nan_at
        print("a banner", torch.rand(()))

    def outcome(self, action):
        if self.time == self.crash_at:
            raise RuntimeError("the simulator broke")
        torch.rand(())
        return np.nan if self.time == self.nan_at else 10.0, False


gym.register("Cue-v0", Cue, kwargs={"discrete": True})
gym.register("ContinuousCue-v0", Cue, kwargs={"discrete": False})
gym.register("Setpoint-v0", Setpoint)
gym.register("Uneven-v0", Uneven)
gym.register("Endless-v0", Steady)
gym.register("Steady-v0", "toy_envs:Steady", max_episode_steps=10)
gym.register("Stacked-v0", lambda: gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 4))
