"""Evaluation: whole episodes of a policy in several simulators at once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rrl.data.episodes import ScoreScale
from rrl.envs.make import time_limit
from rrl.errors import UserError, require, warn
from rrl.policy import Policy

STEP_CAP = 10_000  # for simulators with no time limit


@dataclass
class EvalConfig:
    """The `eval.*` keys."""

    method: str
    every: int
    episodes: int
    num_envs: int

    def __post_init__(self) -> None:
        require(self.method == "rollout", f"eval.method must be rollout, not {self.method!r}.")
        require(self.every >= 1, "eval.every must be at least 1; eval.episodes=0 turns evaluation off.")
        require(self.episodes >= 0, "eval.episodes must be 0 or more.")
        require(self.num_envs >= 1, "eval.num_envs must be at least 1.")


def episode_seeds(seed: int, episodes: int) -> list[int]:
    """Hashed, so that they meet neither another run's nor the 0, 1, 2, ... that data is recorded with."""
    return np.random.SeedSequence(seed).generate_state(episodes).tolist()


def rollout(
    policy: Policy,
    envs: Sequence[gym.Env],
    seeds: Sequence[int],
    on_step: Callable[[int], object] = lambda _: None,
) -> list[float]:
    """One episode's return for each seed.

    Every seed is played to its end, whichever simulator is free to take it. So the returns do not
    depend on how many simulators there are, and short episodes are not favoured.
    After each step, `on_step` is told how many episodes have just ended.
    """
    count, cap = len(envs), time_limit(envs[0]) or STEP_CAP
    waiting = list(reversed(range(len(seeds))))
    playing: dict[int, int] = {}  # simulator -> episode
    returns, lengths, capped = np.zeros(len(seeds)), np.zeros(len(seeds), dtype=int), 0
    observations = np.zeros((count, *policy.spec.observation_shape))
    carry = policy.initial_carry(count)
    while waiting or playing:
        first = np.zeros(count, dtype=bool)
        for row, env in enumerate(envs):
            if row not in playing and waiting:
                playing[row], first[row] = waiting.pop(), True
                observations[row], _ = env.reset(seed=seeds[playing[row]])
        actions, carry = policy.act(observations, carry, first)
        busy = len(playing)
        for row, episode in list(playing.items()):
            observation, reward, terminated, truncated, _ = envs[row].step(_for(envs[row], actions[row]))
            returns[episode] += float(reward)
            lengths[episode] += 1
            if not (
                math.isfinite(returns[episode]) and np.isfinite(policy.spec.visible(np.asarray(observation))).all()
            ):
                raise UserError(
                    f"The simulator returned NaN or infinity at step {lengths[episode]} of the episode with seed "
                    f"{seeds[episode]}. Mend it, or go on without it: eval.episodes=0."
                )
            if terminated or truncated or lengths[episode] >= cap:
                capped += not (terminated or truncated)
                del playing[row]
            else:
                observations[row] = observation
        on_step(busy - len(playing))
    if capped:
        warn(f"{capped} episodes were stopped after {cap:,} steps. Set env.kwargs.max_episode_steps to change that.")
    return returns.tolist()


def _for(env: gym.Env, action: np.ndarray) -> Any:
    """A policy trained with no simulator acts in the data's types: labels such as 1.0, or no action axis."""
    if isinstance(env.action_space, gym.spaces.Discrete):
        return int(action)
    return np.reshape(action, env.action_space.shape or ())


def summarise(returns: Sequence[float] | None, scale: ScoreScale | None) -> dict[str, float | None]:
    """The three figures that every output gives, each None if unknown."""
    if not returns:
        return dict.fromkeys(("return_mean", "return_std", "normalized_score"))
    mean = float(np.mean(returns))
    return {
        "return_mean": mean,
        "return_std": float(np.std(returns)),
        "normalized_score": scale.score(mean) if scale else None,
    }
