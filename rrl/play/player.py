"""Plays episodes in several simulators at once: for evaluation, for online learning and for recording."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

from rrl.core import UserError, require, warn
from rrl.core.observations import Observation, map_parts
from rrl.data import Episodes
from rrl.envs import as_action, call_simulators, copy_observation, leaf_spaces, time_limit
from rrl.policy import Exploration, Policy

STEP_CAP = 10_000  # for simulators with no time limit


@dataclass
class RunningEpisode:
    """An episode so far, in the simulator's own units."""

    seed: int
    observations: list[Observation]
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    capped: bool = False  # truncated by rrl, not by the simulator

    @property
    def over(self) -> bool:
        return self.terminated or self.truncated


def stack_observations(observations: Sequence[Observation]) -> Observation:
    return map_parts(lambda *parts: np.stack(parts), *observations)


def to_logged_episodes(games: Sequence[RunningEpisode]) -> Episodes:
    """Of games that kept their observations."""
    lengths = np.array([len(game.rewards) for game in games])
    terminated = np.zeros(lengths.sum(), dtype=bool)
    terminated[lengths.cumsum() - 1] = [game.terminated for game in games]
    return Episodes(
        observations=stack_observations([observation for game in games for observation in game.observations]),
        actions=np.concatenate([game.actions for game in games]),
        rewards=np.concatenate([game.rewards for game in games]),
        terminated=terminated,
        lengths=lengths,
        complete=np.ones(len(games), dtype=bool),
    )


def step_limit(env: gym.Env) -> int:
    return time_limit(env) or STEP_CAP


class Player:
    """A simulator that is free takes the next seed. rrl resets it itself, so no step is ever a reset's dummy."""

    def __init__(self, policy: Policy, envs: Sequence[gym.Env], seeds: Iterator[int], keep: bool = True) -> None:
        """Without `keep`, a game holds only its last two observations."""
        self.policy, self.envs, self.seeds, self.keep = policy, envs, seeds, keep
        self.parts, self.limit = leaf_spaces(envs[0].observation_space), step_limit(envs[0])
        self.carry = policy.initial_carry(len(envs))
        self.games: dict[int, RunningEpisode] = {}  # the running ones, by simulator

    def step(self, exploration: Exploration) -> dict[int, RunningEpisode]:
        """Move each game on by one step, and return them by simulator; none when the seeds are used up."""
        rows = range(len(self.envs))
        fresh = dict(zip([row for row in rows if row not in self.games], self.seeds, strict=False))
        self.start(fresh)
        if not self.games:
            return {}
        filler = next(iter(self.games.values()))  # for idle rows, whose actions go nowhere
        seen = stack_observations([self.games.get(row, filler).observations[-1] for row in rows])
        if isinstance(shape := self.policy.spec.observation_shape, tuple) and isinstance(seen, np.ndarray):
            seen = seen.reshape(len(rows), *shape)  # data gives a lone number an axis
        actions, self.carry = self.policy.explore(seen, self.carry, [row in fresh for row in rows], exploration)
        return self.take({row: actions[row] for row in sorted(self.games)})

    def start(self, seeds: dict[int, int]) -> None:
        for row, observation in call_simulators(self.envs, "reset", seeds).items():
            self.games[row] = RunningEpisode(seeds[row], [copy_observation(observation, self.parts)])
            self._require_sound(self.games[row])

    def take(self, actions: dict[int, np.ndarray]) -> dict[int, RunningEpisode]:
        games = {row: self.games[row] for row in actions}
        space = self.envs[0].action_space
        outcomes = call_simulators(
            self.envs, "step", {row: as_action(space, action) for row, action in actions.items()}
        )
        for row, (observation, reward, terminated, truncated) in outcomes.items():
            game = games[row]
            game.observations.append(copy_observation(observation, self.parts))
            game.actions.append(np.asarray(actions[row]))
            require(np.size(reward) == 1, "The simulator's reward must be one number a step. Sum or weigh its parts.")
            game.rewards.append(np.asarray(reward, dtype=float).item())
            game.capped = not (terminated or truncated) and len(game.rewards) >= self.limit
            game.terminated, game.truncated = bool(terminated), bool(truncated) or game.capped
            self._require_sound(game)
            if not self.keep:
                del game.observations[:-2]
            if game.over:
                del self.games[row]
        return games

    def _require_sound(self, game: RunningEpisode) -> None:
        finite = all(map(math.isfinite, game.rewards[-1:]))
        if fault := self.policy.spec.find_invalid(game.observations[-1]) if finite else "NaN or infinity":
            raise UserError(
                f"The simulator returned {fault} at step {len(game.rewards)} of the episode with seed {game.seed}. "
                "Mend it. An offline run can also do without it: eval.episodes=0."
            )


def episode_seeds(seed: int, episodes: int, stream: int = 0) -> list[int]:
    """Hashed, so that they meet neither another run's nor the 0, 1, 2, ... that data is recorded with."""
    return np.random.SeedSequence(seed, spawn_key=(0, stream) if stream else ()).generate_state(episodes).tolist()


def rollout(
    policy: Policy, envs: Sequence[gym.Env], seeds: Sequence[int], on_step: Callable[[int], object] = lambda _: None
) -> list[float]:
    """One episode's return for each seed.

    Every seed is played to its end, whichever simulator is free to take it. So the returns do not
    depend on how many simulators there are, and short episodes are not favoured.
    After each step, `on_step` is told how many episodes have just ended.
    """
    games = play(Player(policy, envs, iter(seeds), keep=False), Exploration(), on_step)
    returns = {game.seed: float(np.cumsum(game.rewards)[-1]) for game in games}
    return [returns[seed] for seed in seeds]


def play(player: Player, exploration: Exploration, on_step: Callable[[int], object]) -> Iterator[RunningEpisode]:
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
