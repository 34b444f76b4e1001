"""Online play: fills the ring as the learner improves."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rrl.config import OnlineConfig
from rrl.core import say
from rrl.data import Episodes
from rrl.data.replay import RingBuffer
from rrl.nn import Actor
from rrl.play.player import Player, RunningEpisode, to_logged_episodes
from rrl.policy import Exploration, Policy


class Collector:
    player: Player

    def __init__(
        self, ring: RingBuffer, envs: Sequence[gym.Env], config: OnlineConfig, seed: int, trained: bool
    ) -> None:
        """`trained` says that the first weights already know the task, and so need no random start."""
        self.ring, self.envs, self.config, self.seed, self.trained = ring, envs, config, seed, trained
        self.steps, self.episodes = 0, 0
        self.returns: list[float] = []  # of the episodes that ended since the last report

    def attach(self, explorer: Actor) -> None:
        """Play with this network from now on. Running episodes go on, with a memory that starts here."""
        games = self.player.games if self.steps else {}
        self.player = Player(Policy.of(explorer), self.envs, self._seeds(), keep=False)
        self.player.games = games

    def warm_up(self, on_step: Callable[[], object]) -> Episodes:
        """Play the steps that come before any learning, and return them."""
        games: dict[int, RunningEpisode] = {}
        self.player.keep = True
        while self.steps < max(1, self.config.warmup or 0):
            on_step()
            games |= {id(game): game for game in self._step()}
        self.player.keep = False
        return to_logged_episodes(list(games.values()))

    def play_until(self, steps: int, explorer: Actor) -> None:
        if self.steps < steps:
            self.player.policy.copy_weights_from(explorer)
        while self.steps < steps:
            self._step()

    def report(self) -> dict[str, float]:
        returns, self.returns = self.returns, []
        return {"env_steps": self.steps} | ({"collected_return": float(np.mean(returns))} if returns else {})

    def _step(self) -> list[RunningEpisode]:
        games = self.player.step(self._exploration())
        for lane, game in games.items():
            if len(game.rewards) == 1:
                self.ring.begin(lane, game.observations[0])
            self.ring.add(lane, game.actions[-1], game.rewards[-1], game.terminated, game.observations[-1])
            if game.over:
                self.returns.append(sum(game.rewards))
        self.steps += len(games)
        return list(games.values())

    def _exploration(self) -> Exploration:
        config = self.config
        since = self.steps - (config.warmup or 0)
        if since < 0 and not self.trained:
            return Exploration(random_share=1.0)
        if not self.ring.spec.discrete:
            return Exploration(sampled=True)
        falling = 1 - since / config.epsilon_steps if config.epsilon_steps else 0.0
        return Exploration(random_share=max(falling, config.epsilon or 0))

    def _seeds(self) -> Iterator[int]:
        """Hashed apart from those of evaluation."""
        for _ in itertools.count():
            self.episodes += 1
            yield int(np.random.SeedSequence(self.seed, spawn_key=(self.episodes,)).generate_state(1)[0])

    def state_dict(self) -> dict[str, Any]:
        games = self.player.games.items()
        return {
            "ring": self.ring.state_dict(),
            "counts": (self.steps, self.episodes, self.returns),
            "carry": self.player.carry,
            "games": {lane: (game.seed, torch.tensor(np.array(game.actions))) for lane, game in games},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A simulator cannot be saved, so each is led back to its state by the same seed and actions."""
        self.ring.load_state_dict(state["ring"])
        (self.steps, self.episodes, self.returns), self.player.carry = state["counts"], state["carry"]
        games, lost, self.player.keep = self.player.games, 0, True
        for lane, (seed, actions) in state["games"].items():
            self.player.start({lane: seed})
            for action in actions.numpy():
                if lane in games:
                    self.player.take({lane: action})
            if lane not in games or not self.ring.ends_with(lane, games[lane].observations, games[lane].rewards):
                games.pop(lane, None)
                lost += 1
        self.player.keep = False
        if lost:
            say(f"The simulator did not repeat itself, so {lost} running episodes end where they were saved.")
