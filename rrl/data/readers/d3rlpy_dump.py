"""What `ReplayBuffer.dump` of d3rlpy 2 writes: HDF5 with the arrays `observations_0`, `actions_0` and so on."""

import math
import re
from pathlib import Path

import h5py
import numpy as np

from rrl.core import require, sha256
from rrl.core.observations import map_parts
from rrl.data import Dataset, Episodes, GrowingArray, require_memory, storage_dtype
from rrl.data.readers import checks
from rrl.data.readers.tables.arrays import read_array
from rrl.data.readers.tables.read import as_user_error


def read_d3rlpy_dump(path: Path) -> Dataset:
    """An episode has as many observations as actions, so its final observation is unknown."""
    with as_user_error(path), h5py.File(path, "r") as file:
        arrays = [entry for entry in file.values() if isinstance(entry, h5py.Dataset)]
        require_memory(path, sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in arrays))
        # A tuple observation has an array for each part: observations_0_0, observations_0_1.
        parts = sorted(int(match[1]) for key in file if (match := re.fullmatch(r"observations_0_([0-9]+)", key)))
        observed = {name: GrowingArray() for name in list(map(str, parts)) or [""]}
        actions, rewards, lengths, ended = GrowingArray(), GrowingArray(), [], []
        for episode in range(int(file["num_episodes"][()])):
            steps = checks.scalars(f"{path}: rewards_{episode}", read_array(file[f"rewards_{episode}"]))
            keys = {name: f"observations_{episode}_{name}".rstrip("_") for name in observed}
            found = {
                key: checks.numbers(f"{path}: {key}", read_array(file[key]))
                for key in (*keys.values(), f"actions_{episode}")
            }
            require(
                {*map(len, found.values())} == {len(steps)},
                f"{path}: episode {episode} has arrays of different lengths.",
            )
            for name, key in keys.items():
                frames = found[key].astype(storage_dtype(found[key].dtype))
                observed[name].add(
                    np.concatenate([frames, frames[-1:]]).reshape(len(steps) + 1, *(frames.shape[1:] or [1]))
                )
            actions.add(found[f"actions_{episode}"])
            rewards.add(steps)
            lengths.append(len(steps))
            ended.append(bool(file[f"terminated_{episode}"][()]))
    require(lengths, f"{path} holds no episodes.")
    terminated = np.zeros(sum(lengths), dtype=bool)
    terminated[np.cumsum(lengths) - 1] = ended
    observations = map_parts(GrowingArray.to_array, observed.get("", observed))
    columns = actions.to_array(), rewards.to_array(), terminated, np.array(lengths), np.zeros(len(lengths), dtype=bool)
    return Dataset(Episodes(observations, *columns), sha256([path]))
