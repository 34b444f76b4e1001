"""Writes episodes as an ordinary Minari set."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import minari
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from rrl.core import require
from rrl.envs import is_text_space, leaf_spaces, unflatten

LONGEST_TEXT = 1_000


def write_set(folder: Path, dataset_id: str, env: gym.Env, episodes: Iterable[EpisodeBuffer], description: str) -> None:
    """`folder` becomes the set's `data` folder. Episodes are written as they come, and images without loss."""
    folder.mkdir(parents=True)
    storage = MinariStorage.new(
        folder, _storable(env.observation_space), env.action_space, _portable(env.spec), jpeg_encoding=False
    )
    storage.update_episodes(episodes)
    metadata = {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
    storage.update_metadata(metadata)


def _storable(space: gym.Space) -> gym.Space:
    """Minari knows text only as Gymnasium's `Text`."""
    text = gym.spaces.Text(LONGEST_TEXT, min_length=0, charset="".join(map(chr, range(32, 127))))
    parts = {name: text if is_text_space(part) else part for name, part in leaf_spaces(space).items()}
    return unflatten(space, parts, _named_parts, gym.spaces.Tuple)


def _named_parts(parts: list[tuple[str, gym.Space]]) -> gym.spaces.Dict:
    for key, _ in parts:
        require(
            isinstance(key, str) and "/" not in key,
            f"Minari cannot store the observation's key {key!r}. Rename it to text with no slash.",
        )
    return gym.spaces.Dict(parts)


def _portable(spec: EnvSpec | None) -> EnvSpec | None:
    """A simulator that was registered by a function, or with objects for arguments, is recorded by its id alone."""
    try:
        spec and spec.to_json()
    except (TypeError, ValueError):
        return spec and replace(EnvSpec(spec.id), max_episode_steps=spec.max_episode_steps)
    return spec
