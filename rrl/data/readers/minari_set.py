"""Minari data sets, read through the minari library."""

import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np

from rrl.config import as_list
from rrl.core import UserError, first_line, require, sha256
from rrl.core.observations import flatten, map_parts, named_parts
from rrl.data import Dataset, Episodes, GrowingArray, ScoreScale, require_memory, storage_dtype
from rrl.data.prepare import choices_of
from rrl.data.readers import checks
from rrl.data.readers.hdf5 import is_complete_hdf5
from rrl.envs import leaf_spaces, zero_observation
from rrl.envs.workers import SUCCESS_KEYS

METADATA = "metadata.json"


def data_folder(path: Path) -> Path | None:
    """The `data` folder of a Minari set, given that folder, its parent or one of its files. Otherwise None."""
    if path.is_file():
        candidates = [path.parent] if path.name in (METADATA, "main_data.hdf5") else []
    else:
        candidates = [path / "data", path]
    return next((folder for folder in candidates if (folder / METADATA).is_file()), None)


def read_minari(folder: Path) -> Dataset:
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
        # For a missing space, Minari would call whatever entry point the metadata names.
        if "observation_space" not in metadata or "action_space" not in metadata:
            problem = "lacks observation_space or action_space, and rrl will not run the code it names to find them"
            raise UserError(f"{folder / METADATA} {problem}. Save the set again with Minari 0.5 or later.")
        is_complete_hdf5(folder / "main_data.hdf5")  # names a lock
        source = minari.MinariDataset(folder)
        choices_of(source.action_space)  # raises an error for an unsupported action space
        frame = named_parts(zero_observation(source.observation_space)).values()
        frame_bytes = sum(part.size * storage_dtype(part.dtype).itemsize for part in frame)
        require_memory(folder, source.total_steps * frame_bytes)
        episodes, scale = _episodes(folder, source, successes := list[bool]()), _score_scale(metadata)
    except UserError:
        raise
    except Exception as error:  # Minari raises assertions and many other error types for a damaged set
        raise UserError(f"{folder} cannot be read ({first_line(error)}). If it is truncated, copy it again.") from error
    if metadata["data_format"] != "hdf5" and len(episodes.rewards) != source.total_steps:
        cause = "its Arrow reader splits episodes longer than 32,767 steps. Store the set with data_format='hdf5'."
        raise UserError(f"Minari read {len(episodes.rewards):,} of {source.total_steps:,} steps in {folder}: {cause}")
    files = [file for pattern in ("*.hdf5", "*/part-*") for file in sorted(folder.glob(pattern))]
    env_id = source.env_spec.id if source.env_spec else None
    requirements = tuple(map(str, as_list(metadata.get("requirements"))))
    spaces = {"action_space": source.action_space, "observation_space": source.observation_space}
    spaces["success_rate"] = float(np.mean(successes)) if successes else None
    return Dataset(episodes, sha256(files), env_id=env_id, requirements=requirements, score_scale=scale, **spaces)


def _episodes(folder: Path, source: minari.MinariDataset, successes: list[bool]) -> Episodes:
    """Adds to `successes` whether each episode succeeded, if its infos say."""
    space, lengths = source.observation_space, []
    observed = {key: GrowingArray() for key in named_parts(zero_observation(space))}
    actions, rewards, terminated = GrowingArray(), GrowingArray(), GrowingArray()
    for episode in source.iterate_episodes():
        name, steps = f"{folder}: episode {episode.id},", len(episode.rewards)
        given = flatten(episode.observations, leaves=leaf_spaces(space))
        for key in observed:
            if len(given[key]) != steps + 1 or not len(episode.actions) == len(episode.terminations) == steps:
                found = f"{name} has {len(given[key])} observations, {len(episode.actions)} actions and {steps} rewards"
                raise UserError(f"{found}, but T steps need T+1 observations and T of the rest. Record the set again.")
        if steps:
            for key, frames in observed.items():
                part = checks.numbers(f"{name} observations {key}".rstrip(), given[key])
                frames.add(part.astype(storage_dtype(part.dtype), copy=False))
            actions.add(checks.numbers(f"{name} actions", episode.actions))
            rewards.add(checks.scalars(f"{name} rewards", episode.rewards))
            terminated.add(checks.flags(f"{name} terminations", episode.terminations))
            lengths.append(steps)
            successes += [
                bool(np.any(np.nan_to_num(episode.infos[key]))) for key in SUCCESS_KEYS if key in (episode.infos or ())
            ][:1]
    require(lengths, f"{folder} holds no steps.")
    observations = map_parts(GrowingArray.to_array, observed.get("", observed))
    if isinstance(space, gym.spaces.Box) and observations.ndim == 1:
        observations = observations[:, None]
    columns = actions.to_array(), rewards.to_array(), terminated.to_array()
    return Episodes(observations, *columns, np.array(lengths), np.ones(len(lengths), dtype=bool))


def _score_scale(metadata: dict[str, Any]) -> ScoreScale | None:
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    if low is None or high is None or not float(low) < float(high):
        return None
    return ScoreScale(f"the references of {metadata['dataset_id']}", float(low), float(high))
