"""Records a policy's episodes as a Minari set."""

from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer
from tqdm import tqdm

from rrl.core.observations import named_parts
from rrl.data.sources import write_set
from rrl.envs import as_action, unflatten
from rrl.play.player import Player, RunningEpisode, play, stack_observations
from rrl.policy import Exploration, Policy


def record_episodes(
    folder: Path, dataset_id: str, policy: Policy, envs: Sequence[gym.Env], seeds: Sequence[int], how: Exploration
) -> list[float]:
    """Write the set's `data` folder with one episode for each seed, and return their returns."""
    returns: list[float] = []

    def buffer(game: RunningEpisode) -> EpisodeBuffer:
        returns.append(sum(game.rewards))
        last = np.arange(len(game.rewards)) == len(game.rewards) - 1
        parts = named_parts(stack_observations(game.observations))
        parts |= {name: part.tolist() for name, part in parts.items() if part.dtype.kind == "U"}
        space = envs[0].action_space
        return EpisodeBuffer(
            seed=game.seed,
            observations=unflatten(envs[0].observation_space, parts),
            actions=np.array([as_action(space, action) for action in game.actions], space.dtype),
            rewards=np.array(game.rewards),
            terminations=last & game.terminated,
            truncations=last & game.truncated,
        )

    manner = ", ".join(f"{name}={value}" for name, value in how._asdict().items())
    title = f"Recording {dataset_id}"
    with tqdm(total=len(seeds), desc=title, unit="episode", leave=False, mininterval=1) as bar:
        games = play(Player(policy, envs, iter(seeds)), how, bar.update)
        write_set(folder, dataset_id, envs[0], map(buffer, games), f"Played by an rrl policy with {manner}.")
    return returns
