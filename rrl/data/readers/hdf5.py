"""D4RL's HDF5 layout, and d3rlpy's variant of it: flat arrays with one row a step."""

import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rrl.core import UserError, first_line, require, sha256
from rrl.core.observations import flatten, map_parts, named_parts
from rrl.data import BLOCK_VALUES, Dataset, require_memory, storage_dtype
from rrl.data.prepare import Rows, RowSources, episode_end_warnings, find_episodes
from rrl.data.readers import checks
from rrl.data.readers.tables.arrays import read_array
from rrl.data.readers.tables.read import as_user_error

REQUIRED = ("observations", "actions", "rewards", "terminals")
OPTIONAL = ("timeouts", "episode_terminals", "next_observations")


def is_complete_hdf5(path: Path) -> bool:
    """Whether the file exists and is complete. HDF5 records its own length, so a truncated file does not open."""
    try:
        h5py.File(path, "r").close()
    except BlockingIOError as error:
        raise UserError(f"{path} is locked by another process. Close it there, or wait until it is written.") from error
    except OSError:
        return False
    return True


def hdf5_layout(path: Path) -> str:
    """`d4rl`, `d3rlpy` for a dump of d3rlpy 2, or `table` for arrays under any other names."""
    is_complete_hdf5(path)  # names a lock
    with as_user_error(path), h5py.File(path, "r") as file:
        names = {key.strip().lower() for key in file}
        grouped = isinstance(file.get("observations"), h5py.Group)
    if "num_episodes" in names and "actions_0" in names:
        return "d3rlpy"
    return "d4rl" if grouped or (names >= set(REQUIRED) and not names & {"masks", "step_type"}) else "table"


def read_hdf5(path: Path, time_limit: int | None = None) -> Dataset:
    is_complete_hdf5(path)  # names a lock
    try:
        with h5py.File(path, "r") as file:
            entries, notes = _entries(path, file), list[str]()
            used = [name for name in entries if name != "discrete_action"]
            sizes = {name: sum(map(_bytes, named_parts(entries[name]).values())) for name in used}
            # Of the next observations, which are read in blocks, only each episode's last is kept.
            require_memory(path, max(sizes.pop("next_observations", 0), sum(sizes.values())))
            episodes = find_episodes(_rows(path, entries), time_limit, notes)
            columns: dict[str, list[str]] = {"used": [], "ignored": []}
            for key in file:
                columns["used" if key.strip().lower() in entries else "ignored"].append(key)
            declared = entries["discrete_action"][()] if "discrete_action" in entries else None
    except (OSError, KeyError, RuntimeError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). If it is truncated, copy it again.") from error
    action_type = None if declared is None else "discrete" if np.all(declared) else "continuous"
    notes += episode_end_warnings(episodes, time_limit)
    return Dataset(episodes, sha256([path]), action_type=action_type, notes=notes, columns=columns)


def _bytes(entry: h5py.Dataset) -> int:
    return math.prod(entry.shape) * storage_dtype(entry.dtype).itemsize


def _entries(path: Path, file: h5py.File) -> dict[str, Any]:
    """The arrays that rrl uses, by lower-case name. Checks that all have the same number of rows."""
    entries = {}
    for key in file:
        name = key.strip().lower()
        if name in (*REQUIRED, *OPTIONAL, "discrete_action"):
            require(name not in entries, f"{path} has two arrays named {name}, in different cases. Remove one.")
            grouped = isinstance(file[key], h5py.Group)
            require(not grouped or name.endswith("observations"), f"{path}: {key} is a group, but must be one array.")
            entries[name] = _parts(file[key]) if grouped else file[key]
            require(not grouped or entries[name], f"{path}: the group {key} holds no numbers.")
    if missing := ", ".join(name for name in REQUIRED if name not in entries):
        found = f"the file starts with {', '.join(list(file)[:8]) or 'nothing'}"
        raise UserError(f"{path} has no {missing}. D4RL's layout needs {', '.join(REQUIRED)}; {found}.")
    counts = {name: (entry.shape or (0,))[0] for name, entry in flatten(entries).items() if name != "discrete_action"}
    listed = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    require(len(set(counts.values())) == 1, f"{path} needs one row a step in every array, but has {listed}.")
    require(counts["rewards"], f"{path} has no rows.")
    return entries


def _parts(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """The arrays below a group, as the parts of a Dict observation. The agent never sees text."""
    names: list[str] = []
    group.visit(names.append)
    arrays = {name.replace("/", "."): group[name] for name in names if isinstance(group[name], h5py.Dataset)}
    return {name: array for name, array in arrays.items() if not h5py.check_string_dtype(array.dtype)}


class _LazyObservations:
    """Observations, which are read and checked as they are sliced."""

    def __init__(self, name: str, entry: h5py.Dataset, add_axis: bool = False) -> None:
        self.name, self.dtype = name, entry.dtype
        self.shape = (*entry.shape, 1) if add_axis and entry.ndim == 1 else entry.shape
        # A chunk that spans many blocks would be decompressed again for each, so such an array is read at once.
        too_tall = entry.chunks and entry.chunks[0] * math.prod(entry.shape[1:]) > 4 * BLOCK_VALUES
        self.source = entry[()] if too_tall else entry

    def __getitem__(self, rows: slice) -> np.ndarray:
        block = checks.numbers(self.name, self.source[rows], rows.start)
        return block.reshape(len(block), *self.shape[1:])


def _rows(path: Path, entries: dict[str, Any]) -> Rows:
    def flags(name: str) -> np.ndarray:
        return checks.flags(f"{path}: {name}", read_array(entries[name]))

    def frames(name: str) -> RowSources:
        if isinstance(entries[name], dict):
            return {key: _LazyObservations(f"{path}: {name}.{key}", part) for key, part in entries[name].items()}
        return _LazyObservations(f"{path}: {name}", entries[name], add_axis=True)

    observations, actions = frames("observations"), read_array(entries["actions"])
    successors = frames("next_observations") if "next_observations" in entries else None
    expected = map_parts(np.shape, observations)
    if successors is not None and (found := map_parts(np.shape, successors)) != expected:
        raise UserError(f"{path}: next_observations is {found}, but observations {expected}.")
    return Rows(
        observations=observations,
        actions=actions if actions.dtype.kind == "U" else checks.numbers(f"{path}: actions", actions),
        rewards=checks.scalars(f"{path}: rewards", read_array(entries["rewards"])),
        terminated=flags("terminals"),
        truncated=flags("timeouts") if "timeouts" in entries else None,
        episode_ends=flags("episode_terminals") if "episode_terminals" in entries else None,
        next_observations=successors,
    )
