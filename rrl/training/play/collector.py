"""Collects online experience into the ring buffer while the learner trains."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rrl.config import OnlineConfig
from rrl.core import print_note, require
from rrl.data import Episodes
from rrl.data.corrupt import Corruption
from rrl.data.replay import RingBuffer
from rrl.deploy.policy import Exploration, Policy
from rrl.nn import Actor
from rrl.training.play.player import Player, RunningEpisode, to_logged_episodes


class Collector:
    player: Player

    def __init__(
        self,
        ring: RingBuffer,
        envs: Sequence[gym.Env],
        config: OnlineConfig,
        seed: int,
        trained: bool,
        corruption: Corruption | None = None,
    ) -> None:
        """`trained` means that the initial weights are pretrained, so the warm-up needs no random actions."""
        self.ring, self.envs, self.config, self.seed, self.trained = ring, envs, config, seed, trained
        self.steps, self.episodes, self.corruption = 0, 0, corruption
        self.returns: list[float] = []  # of the episodes that ended since the last report

    def attach(self, explorer: Actor) -> None:
        """Act with this network from now on. Running episodes continue, but their carry is reset."""
        running = self.player.running if self.steps else {}
        self.player = Player(Policy.of(explorer), self.envs, self._seeds(), False, self.corruption)
        self.player.running = running

    def warm_up(self, on_step: Callable[[], object]) -> Episodes:
        """Collect the steps that come before the first update, and return them."""
        episodes: dict[int, RunningEpisode] = {}
        self.player.record = True
        while self.steps < max(1, self.config.warmup or 0):
            on_step()
            episodes |= {id(episode): episode for episode in self._step()}
        self.player.record = False
        return to_logged_episodes(list(episodes.values()))

    def play_until(self, steps: int, explorer: Actor) -> None:
        if self.steps < steps:
            self.player.policy.copy_weights_from(explorer)
        while self.steps < steps:
            self._step()

    def report(self) -> dict[str, float]:
        returns, self.returns = self.returns, []
        return {"env_steps": self.steps} | ({"collected_return": float(np.mean(returns))} if returns else {})

    def _step(self) -> list[RunningEpisode]:
        episodes = self.player.step(self._exploration())
        for episode in episodes.values() if self.ring.spec.privileged else ():
            fault = next(filter(None, map(self.ring.spec.for_critics.find_invalid, episode.observations)), None)
            require(not fault, f"The simulator returned {fault} in an entry that env.privileged shows to the critics.")
        for row, episode in episodes.items():
            if len(episode.rewards) == 1:
                self.ring.start_episode(row, episode.observations[0], episode.masks[0])
            step = episode.actions[-1], episode.rewards[-1], episode.terminated, episode.observations[-1]
            self.ring.add(row, *step, episode.masks[-1], episode.observations[-2])
            if episode.over:
                self.returns.append(sum(episode.rewards))
        self.steps += len(episodes)
        return list(episodes.values())

    def _exploration(self) -> Exploration:
        config = self.config
        since_warmup = self.steps - (config.warmup or 0)
        if since_warmup < 0 and not self.trained:
            return Exploration(random_share=1.0)
        if not self.ring.spec.discrete:
            return Exploration(sampled=True)
        decaying_epsilon = 1 - since_warmup / config.epsilon_steps if config.epsilon_steps else 0.0
        return Exploration(random_share=max(decaying_epsilon, config.epsilon or 0))

    def _seeds(self) -> Iterator[int]:
        """Episode seeds, from a different stream than the evaluation's."""
        for _ in itertools.count():
            self.episodes += 1
            yield int(np.random.SeedSequence(self.seed, spawn_key=(self.episodes,)).generate_state(1)[0])

    def state_dict(self) -> dict[str, Any]:
        running = [(row, episode) for row, episode in self.player.running.items() if episode.actions]
        replays = {row: (episode.seed, torch.tensor(np.array(episode.actions))) for row, episode in running}
        counts = self.steps, self.episodes, self.returns
        return {"ring": self.ring.state_dict(), "counts": counts, "carry": self.player.carry, "games": replays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A simulator cannot be saved, so each is restored by replaying its episode's seed and actions."""
        self.ring.load_state_dict(state["ring"])
        (self.steps, self.episodes, self.returns), self.player.carry = state["counts"], state["carry"]
        running, lost, self.player.record = self.player.running, 0, True
        for row, (seed, actions) in state["games"].items():
            self.player.start({row: seed})
            for action in actions.numpy():
                if row in running:
                    self.player.take({row: action})
            episode = running.get(row)
            if not episode or not self.ring.ends_with(row, episode.observations, episode.rewards):
                running.pop(row, None)
                lost += 1
        self.player.record = False
        if lost:
            print_note(f"The simulator did not repeat itself, so {lost} running episodes end where they were saved.")
