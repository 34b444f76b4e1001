"""Evaluation: whole episodes of a policy in several simulators at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from rrl.data.episodes import ScoreScale
from rrl.errors import require, warn
from rrl.policy import Exploration, Policy
from rrl.runtime.player import Game, Player


@dataclass
class EvalConfig:
    """The `eval.*` keys."""

    method: str
    every: int
    episodes: int
    num_envs: int
    holdout: float | None = 0.0
    updates: int | None = None

    def __post_init__(self) -> None:
        require(self.method in ("rollout", "fqe"), f"eval.method must be rollout or fqe, not {self.method!r}.")
        require(0 <= (self.holdout or 0) <= 0.5, "eval.holdout must lie between 0 and 0.5.")
        require(self.every >= 1, "eval.every must be at least 1; eval.episodes=0 turns evaluation off.")
        require(self.episodes >= 0, "eval.episodes must be 0 or more.")
        require(self.num_envs >= 1, "eval.num_envs must be at least 1.")


def episode_seeds(seed: int, episodes: int, stream: int = 0) -> list[int]:
    """Hashed, so that they meet neither another run's nor the 0, 1, 2, ... that data is recorded with."""
    return np.random.SeedSequence(seed, spawn_key=(0, stream) if stream else ()).generate_state(episodes).tolist()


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
    games = play(Player(policy, envs, iter(seeds), keep=False), Exploration(), on_step)
    returns = {game.seed: float(np.cumsum(game.rewards)[-1]) for game in games}
    return [returns[seed] for seed in seeds]


def play(player: Player, exploration: Exploration, on_step: Callable[[int], object]) -> Iterator[Game]:
    """The player's episodes, as they end."""
    capped = 0
    while games := player.step(exploration):
        ended = [game for game in games.values() if game.over]
        capped += sum(game.capped for game in ended)
        yield from ended
        on_step(len(ended))
    if capped:
        limit = f"{player.limit:,} steps"
        warn(f"{capped} episodes were stopped after {limit}. Set env.kwargs.max_episode_steps to change that.")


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
