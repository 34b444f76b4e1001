"""Plays episodes in several simulators at once: for evaluation, for online learning and for recording."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rrl.core import UserError, require, warn
from rrl.core.observations import Observation, map_parts
from rrl.data import Episodes
from rrl.data.corrupt import CorruptedEpisode, Corruption
from rrl.deploy.policy import Exploration, Policy
from rrl.envs import as_action, call_simulators, copy_observation, leaf_spaces, time_limit

STEP_CAP = 10_000  # for simulators with no time limit


@dataclass
class RunningEpisode:
    """An episode so far, in the simulator's own units."""

    seed: int
    observations: list[Observation]
    masks: list[np.ndarray | None]  # the actions that the last two observations allow, if the simulator says
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    capped: bool = False  # truncated by rrl, not by the simulator
    success: bool | None = None  # at any step, if the simulator says
    corrupt: CorruptedEpisode | None = None
    truths: list[Observation] = field(default_factory=list)  # the simulator's own, before `env.corrupt`

    def see(self, observation: Observation) -> None:
        self.truths.append(observation)
        if self.corrupt:
            observation = map_parts(lambda it: it[0], self.corrupt(map_parts(lambda it: it[None], observation)))
        self.observations.append(observation)

    @property
    def over(self) -> bool:
        return self.terminated or self.truncated


def stack_observations(observations: Sequence[Observation]) -> Observation:
    return map_parts(lambda *parts: np.stack(parts), *observations)


def to_logged_episodes(episodes: Sequence[RunningEpisode]) -> Episodes:
    """Converts episodes that were played with `record=True`, and so have all their observations."""
    lengths = np.array([len(episode.rewards) for episode in episodes])
    terminated = np.zeros(lengths.sum(), dtype=bool)
    terminated[lengths.cumsum() - 1] = [episode.terminated for episode in episodes]
    observations = stack_observations([frame for episode in episodes for frame in episode.observations])
    actions = np.concatenate([episode.actions for episode in episodes])
    rewards = np.concatenate([episode.rewards for episode in episodes])
    return Episodes(observations, actions, rewards, terminated, lengths, complete=np.ones(len(episodes), dtype=bool))


def step_limit(env: gym.Env) -> int:
    return time_limit(env) or STEP_CAP


class Player:
    """Steps several simulators. An idle one is reset with the next seed; with no autoreset, every step is real."""

    def __init__(
        self,
        policy: Policy,
        envs: Sequence[gym.Env],
        seeds: Iterator[int],
        record: bool = True,
        corruption: Corruption | None = None,
    ) -> None:
        """Without `record`, an episode holds only its last two observations."""
        self.policy, self.envs, self.seeds, self.record = policy, envs, seeds, record
        self.parts, self.limit = leaf_spaces(envs[0].observation_space), step_limit(envs[0])
        self.carry, self.corruption = policy.initial_carry(len(envs)), corruption
        self.running: dict[int, RunningEpisode] = {}  # by the simulator's index

    def step(self, exploration: Exploration) -> dict[int, RunningEpisode]:
        """Step each running episode, and return them by simulator index. Empty when all seeds have been played."""
        rows = range(len(self.envs))
        fresh = dict(zip([row for row in rows if row not in self.running], self.seeds, strict=False))
        self.start(fresh)
        if not self.running:
            return {}
        filler = next(iter(self.running.values()))  # pads the rows of idle simulators, whose actions are unused
        batch = stack_observations([self.running.get(row, filler).observations[-1] for row in rows])
        if isinstance(shape := self.policy.spec.observation_shape, tuple) and isinstance(batch, np.ndarray):
            batch = batch.reshape(len(rows), *shape)  # in logged data a scalar observation has shape [1]
        masks = [self.running.get(row, filler).masks[-1] for row in rows]
        mask, first = None if masks[0] is None else np.array(masks), [row in fresh for row in rows]
        rewards = [(self.running.get(row, filler).rewards or [0])[-1] for row in rows]
        actions, self.carry = self.policy.explore(batch, self.carry, first, exploration, mask, rewards)
        return self.take({row: actions[row] for row in sorted(self.running)})

    def start(self, seeds: dict[int, int]) -> None:
        for row, (observation, mask, _) in call_simulators(self.envs, "reset", seeds).items():
            corrupt = CorruptedEpisode(self.corruption, seeds[row]) if self.corruption else None
            self.running[row] = RunningEpisode(seeds[row], [], [self._mask(mask)], corrupt=corrupt)
            self.running[row].see(copy_observation(observation, self.parts))
            self._require_valid(self.running[row])

    def take(self, actions: dict[int, np.ndarray]) -> dict[int, RunningEpisode]:
        episodes = {row: self.running[row] for row in actions}
        space = self.envs[0].action_space
        converted = {row: as_action(space, action) for row, action in actions.items()}
        for row, outcome in call_simulators(self.envs, "step", converted).items():
            episode, (observation, reward, terminated, truncated, mask, success) = episodes[row], outcome
            episode.success = episode.success if success is None else success or bool(episode.success)
            episode.masks = [episode.masks[-1], self._mask(mask)]
            episode.see(copy_observation(observation, self.parts))
            episode.actions.append(np.asarray(actions[row]))
            require(np.size(reward) == 1, "The simulator's reward must be one number a step. Sum or weigh its parts.")
            episode.rewards.append(np.asarray(reward, dtype=float).item())
            episode.capped = not (terminated or truncated) and len(episode.rewards) >= self.limit
            episode.terminated, episode.truncated = bool(terminated), bool(truncated) or episode.capped
            self._require_valid(episode)
            if not self.record:
                del episode.observations[:-2], episode.truths[:-2]
            if episode.over:
                del self.running[row]
        return episodes

    def _mask(self, given: Any) -> np.ndarray | None:
        """Only a policy that learned with masks obeys the simulator's `info["action_mask"]`."""
        if not (size := len(self.policy.spec.table.mask)):
            return None
        mask = np.ones(size, dtype=bool) if given is None else np.hstack(given).astype(bool)
        require(
            mask.shape == (size,), f"The simulator's action_mask has {mask.size} entries, and the data's has {size}."
        )
        return mask | ~mask.any()  # a final observation may allow nothing

    def _require_valid(self, episode: RunningEpisode) -> None:
        finite = all(map(math.isfinite, episode.rewards[-1:]))
        if fault := self.policy.spec.find_invalid(episode.observations[-1]) if finite else "NaN or infinity":
            place = f"at step {len(episode.rewards)} of the episode with seed {episode.seed}"
            advice = "Fix the simulator. An offline run can also skip evaluation: eval.episodes=0."
            raise UserError(f"The simulator returned {fault} {place}. {advice}")


def episode_seeds(seed: int, episodes: int, stream: int = 0) -> list[int]:
    """Hashed, so that they overlap neither another run's seeds nor the 0, 1, 2, ... that data is recorded with."""
    return np.random.SeedSequence(seed, spawn_key=(0, stream) if stream else ()).generate_state(episodes).tolist()


def rollout(
    policy: Policy, envs: Sequence[gym.Env], seeds: Sequence[int], on_step: Callable[[int], object] = lambda _: None
) -> list[float]:
    """One episode's return for each seed."""
    player = Player(policy, envs, iter(seeds), record=False)
    return [it.total for it in outcomes(player, seeds, Exploration(), on_step)]


class Outcome(NamedTuple):
    total: float
    length: int
    success: bool | None


def outcomes(player: Player, seeds: Sequence[int], how: Exploration, on_step: Callable[[int], object]) -> list[Outcome]:
    """Of one episode for each of the `player`'s seeds.

    Every seed is played to its end, whichever simulator is free to take it. So the returns do not
    depend on how many simulators there are, and short episodes are not favoured.
    After each step, `on_step` is told how many episodes have just ended.
    """
    ended = play(player, how, on_step)
    found = {it.seed: Outcome(float(np.cumsum(it.rewards)[-1]), len(it.rewards), it.success) for it in ended}
    return [found[seed] for seed in seeds]


def play(player: Player, exploration: Exploration, on_step: Callable[[int], object]) -> Iterator[RunningEpisode]:
    """Yields the player's episodes as they end."""
    capped = 0
    while episodes := player.step(exploration):
        ended = [episode for episode in episodes.values() if episode.over]
        capped += sum(episode.capped for episode in ended)
        yield from ended
        on_step(len(ended))
    if capped:
        limit = f"{player.limit:,} steps"
        warn(f"{capped} episodes were stopped after {limit}. Set env.kwargs.max_episode_steps to change that.")
