"""Records a policy's episodes as a Minari data set."""

from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer
from tqdm import tqdm

from rrl.core.observations import named_parts
from rrl.data.corrupt import Corruption
from rrl.data.sources import write_set
from rrl.deploy.policy import Exploration, Policy
from rrl.envs import as_action, unflatten
from rrl.training.play.player import Player, RunningEpisode, play, stack_observations


def record_episodes(
    folder: Path,
    dataset_id: str,
    policy: Policy,
    envs: Sequence[gym.Env],
    seeds: Sequence[int],
    how: Exploration,
    corruption: Corruption | None = None,
) -> list[float]:
    """Write the data set's `data` folder with one episode for each seed. Returns each episode's return."""
    returns: list[float] = []

    def to_minari(episode: RunningEpisode) -> EpisodeBuffer:
        returns.append(sum(episode.rewards))
        last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        parts = named_parts(stack_observations(episode.truths))
        parts |= {name: part.tolist() for name, part in parts.items() if part.dtype.kind == "U"}
        space = envs[0].action_space
        return EpisodeBuffer(
            seed=episode.seed,
            observations=unflatten(envs[0].observation_space, parts),
            actions=np.array([as_action(space, action) for action in episode.actions], space.dtype),
            rewards=np.array(episode.rewards),
            terminations=last & episode.terminated,
            truncations=last & episode.truncated,
        )

    options = ", ".join(f"{name}={value}" for name, value in how._asdict().items())
    with tqdm(total=len(seeds), desc=f"Recording {dataset_id}", unit="episode", leave=False, mininterval=1) as bar:
        episodes = play(Player(policy, envs, iter(seeds), corruption=corruption), how, bar.update)
        write_set(folder, dataset_id, envs[0], map(to_minari, episodes), f"Played by an rrl policy with {options}.")
    return returns
