"""Tiny simulators with known answers, named as `toy_envs:Cue-v0`."""

import copy
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple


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


def draw_from_torch():
    """Only where torch is loaded already, so that a worker process does not have to import it."""
    return "torch" in sys.modules and sys.modules["torch"].rand(())


class Steady(Toy):
    """Pays 10 a step, and never ends by itself. It prints, and draws from torch's generator."""

    def __init__(self, crash_at=None, nan_at=None):
        self.crash_at, self.nan_at = crash_at, nan_at
        print("a banner", draw_from_torch())

    def outcome(self, action):
        if self.time == self.crash_at:
            raise RuntimeError("the simulator broke")
        draw_from_torch()
        return np.nan if self.time == self.nan_at else 10.0, False


class Counter(gym.Env):
    """Shows (seed, step) in one array that it reuses, and lasts 3 or 5 steps. Its info never has the same keys."""

    observation_space = Box(0, np.inf, (2,), np.float32)
    action_space = Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        self.shown = np.array([seed % 10_007, 0], dtype=np.float32)
        return self.shown, {"opening": object()}

    def step(self, action):
        self.shown[1] += 1
        name, time = self.shown
        info = {f"step {time}": [None] * int(time), "unpicklable": (x for x in ())}
        short = name % 2 == 1
        return self.shown, 10 * time + action, bool(short and time == 3), bool(time == 5), info


class PictureCue(Cue):
    """The cue is the half of the first image that holds a bright patch. The vector only says when to answer."""

    observation_space = Dict(image=Box(0, 255, (12, 12, 3), np.uint8), vector=Box(-5, 5, (2,), np.float64))

    def __init__(self, discrete=True):
        super().__init__(discrete)

    def frame(self):
        image = self.np_random.integers(60, size=(12, 12, 3), dtype=np.uint8)
        top, left = self.np_random.integers(10), self.np_random.integers(4) + 6 * self.secret
        image[top : top + 3, left : left + 3] = 255 * (self.time == 0)
        return {"image": image, "vector": np.array([self.np_random.uniform(-1, 1), self.time == 5])}


class Fragile(Toy):
    """Fails after 60 steps in all, for as long as the file `broken` says how."""

    steps = 0

    def outcome(self, action):
        self.steps += 1
        print("chatter")
        if self.steps > 60 and Path("broken").exists():
            if Path("broken").read_text() == "raise":
                raise RuntimeError("the gearbox jammed")
            os.kill(os.getpid(), 9)
        return float(action[0]), False


class Gate(Toy):
    """While the file `gate` exists, leaves its process's id in `waiting` and waits, from its second episode on."""

    episodes = 0

    def __init__(self, shuts=True):
        self.shuts = shuts

    def outcome(self, action):
        self.episodes += self.time == 10
        if self.shuts and self.episodes > 1 and Path("gate").exists():
            Path("waiting").mkdir(exist_ok=True)
            Path("waiting", str(os.getpid())).touch()
            while Path("gate").exists():
                time.sleep(0.02)
        return float(action[0]), False


def picture(*shape):
    return Box(0, 255, shape, np.uint8)


OBSERVATIONS = {
    "scalar": Box(-1, 1, ()),
    "discrete": Discrete(5, start=-2),
    "multi_discrete": MultiDiscrete([[2, 3], [4, 2]]),
    "binary": MultiBinary(3),
    "tuple": Tuple([Discrete(3), Box(-1, 1, (2,))]),
    "channels_first": picture(3, 9, 10),
    "channels_last": picture(33, 32, 3),
    "grey": picture(6, 7),
    "stacked_images": picture(2, 9, 10, 3),
    "nested": Dict(
        depth=Box(0, 5, (1, 9, 9)),
        arm=Dict(joints=Box(-1, 1, (2,)), grip=Tuple([Discrete(2), Box(0, 1, ())])),
        note=Text(5),
    ),
    "slashed": Dict({"arm/angle": Box(-1, 1, (2,))}),
    "sequence": Dict(items=Sequence(Discrete(2))),
}
ACTIONS = {
    "box": Box(-2, 3, (2,)),
    "discrete": Discrete(3, start=4),
    "joint": MultiDiscrete([2, 3], start=[1, -1]),
    "branched": MultiDiscrete([[7, 7], [3, 2]]),
    "binary": MultiBinary(2),
    "whole": Box(0, 3, (2,), np.int64),
    "unbounded": Box(-np.inf, np.inf, (1,)),
    "dict": Dict(a=Discrete(2)),
}


class Anything(gym.Env):
    """Random observations of any space. It insists on valid actions."""

    def __init__(self, sees="nested", does="discrete"):
        self.observation_space, self.action_space = copy.deepcopy((OBSERVATIONS[sees], ACTIONS[does]))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        reward = np.sum(action["a"] if isinstance(action, dict) else action)
        return self.observation_space.sample(), float(reward), False, False, {}


class Lock(Toy):
    """Pays the share of its dials that are set right, which depends on what it shows."""

    observation_space = Discrete(2)

    def __init__(self, dials):
        self.action_space = MultiDiscrete([3] * dials)

    def frame(self):
        return int(self.secret)

    def outcome(self, action):
        return np.mean(action == (np.arange(len(action)) + self.secret) % 3), True


gym.register("Cue-v0", Cue, kwargs={"discrete": True})
gym.register("ContinuousCue-v0", Cue, kwargs={"discrete": False})
gym.register("Setpoint-v0", Setpoint)
gym.register("Uneven-v0", Uneven)
gym.register("Endless-v0", Steady)
gym.register("Steady-v0", "toy_envs:Steady", max_episode_steps=10)
gym.register("Stacked-v0", lambda: gym.wrappers.FrameStackObservation(gym.make("Pendulum-v1"), 4))
gym.register("Counter-v0", Counter)
gym.register("PictureCue-v0", PictureCue)
gym.register("Fragile-v0", Fragile, max_episode_steps=10)
gym.register("Gate-v0", Gate, max_episode_steps=10)
gym.register("Anything-v0", Anything, max_episode_steps=6)
gym.register("Lock-v0", Lock)


class OneAllowed(gym.Env):
    """Only its action mask tells which action it accepts."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._next()

    def step(self, action):
        assert action == self.allowed
        observation, info = self._next()
        return observation, 1.0, False, False, info

    def _next(self):
        self.allowed = self.np_random.integers(3)
        return np.zeros(1, np.float32), {"action_mask": np.arange(3) == self.allowed}


gym.register("OneAllowed-v0", OneAllowed, max_episode_steps=5)


class Lagged(gym.Env):
    """x' = x / 2 + the action of the step before + d / 4, where d is drawn anew at each step. A third entry is noise.

    The reward is -(x' - 1)². An action acts on an unknown d, so the best mean reward is minus the variance of d / 4,
    which is 1 / 48.
    """

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (3,)), gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.pending = 1.0, 0.5
        return self._observe(), {}

    def step(self, action):
        self.x, self.pending = self.x / 2 + self.pending + self.d / 4, float(action[0])
        return self._observe(), -((self.x - 1) ** 2), False, False, {}

    def _observe(self):
        self.d, noise = self.np_random.uniform(-1, 1, 2)
        return np.float32([self.x, self.d, noise])


gym.register("Lagged-v0", Lagged, max_episode_steps=40)


class Stuck(Lagged):
    """Once the file `trouble` exists, a step hangs or exits, as the file says."""

    def step(self, action):
        if (trouble := Path("trouble")).exists():
            Path("stuck").touch()
            while trouble.read_text() == "hang":
                with suppress(Exception):  # as code that reconnects does
                    time.sleep(600)
            sys.exit(0)
        return super().step(action)


gym.register("Stuck-v0", Stuck, max_episode_steps=5)


class Fork(gym.Env):
    """A point moves on by a step at a time, and steers sideways. It succeeds if it passes a post on either side."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([0, 0.01 * self.np_random.normal()])
        return self.place, {}

    def step(self, action):
        self.place = self.place + np.float32([1, action[0]])
        success = bool(self.place[0] == 2 and abs(self.place[1]) > 1)
        return self.place, float(success), bool(self.place[0] == 2), False, {"is_success": success}


gym.register("Fork-v0", Fork, max_episode_steps=2)
