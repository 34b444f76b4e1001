"""The log of `toy_envs:Lagged-v0`, a plant that is solved by hand, under a controller that aims too low."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np

import rrl
from helpers import SEED, as_rows, play
from rrl.benchmarks.loops import Loop
from rrl.config import EnvConfig
from rrl.world.environment import read_log

TASK = {"env.exogenous": [1], "env.observe": [0, 1], "env.reward": "-(next(obs[0]) - 1) ** 2"}
TASK |= {"env.limits.low": -2, "env.limits.high": 2, "device": "cpu", "seed": SEED}
TINY = {"algo": "model_based", "model.hidden_size": 16, "model.head_sizes": [16], "algo.horizon": 4}


def lagged_log(episodes=40, spread=0.6):
    rng = np.random.default_rng(SEED)
    return as_rows(
        play(gym.make("toy_envs:Lagged-v0"), episodes, lambda _: np.float32([0.2 + spread * rng.normal()]), SEED)
    )


def loop_task(structure, excitation, steps=9000, seed=SEED, resolution=None, **options):
    """A PI loop, and the settings that name its log."""
    loop = Loop(seed, structure, excitation)
    loop.resolution = resolution or loop.resolution
    task = loop.write_task(f"{structure}-{excitation}", steps, **options)
    return loop, {"env": task, "device": "cpu", "seed": SEED}


def acting(run):
    """A function from a batch of observations to the run's actions, which keeps the carry."""
    policy, carry = rrl.load_policy(run), None

    def act(observations):
        nonlocal carry
        actions, carry = policy.act(observations, carry or policy.initial_carry(len(observations)))
        return actions

    return act


def report_of(folder):
    return json.loads(Path(folder, "fit.json").read_text())


def first_order_log(steps, control, pole=0.8, gain=0.2, noise=0.05, seed=SEED):
    """x' = pole x + gain a + a wandering load. `control` maps the step, x and a random generator to the action."""
    rng, x, load, rows = np.random.default_rng(seed), 0.0, 0.0, []
    for step in range(steps):
        rows.append((x, action := control(step, x, rng)))
        load = 0.98 * load + noise * rng.normal()
        x = pole * x + gain * (action + load)
    return dict(zip(("obs", "action"), np.array(rows).T, strict=True))


def world_and_log(settings, data):
    world = rrl.load_world(folder := rrl.fit(settings | {"out": "world"}, data=data))
    return world, read_log(world, EnvConfig(), world.task["dataset"], folder / "world.pt")
