"""The log of `toy_envs:Lagged-v0`, a plant that is solved by hand, under a controller that aims too low."""

import gymnasium as gym
import numpy as np

from helpers import SEED, as_rows, play

TASK = {"env.exogenous": [1], "env.observe": [0, 1], "env.reward": "-(next(obs[0]) - 1) ** 2"}
TASK |= {"env.limits.low": -2, "env.limits.high": 2, "device": "cpu", "seed": SEED}
TINY = {"algo": "model_based", "model.hidden_size": 16, "model.head_sizes": [16], "algo.horizon": 4}


def lagged_log(episodes=40, spread=0.6):
    rng = np.random.default_rng(SEED)
    return as_rows(
        play(gym.make("toy_envs:Lagged-v0"), episodes, lambda _: np.float32([0.2 + spread * rng.normal()]), SEED)
    )
