"""Opens NPZ, HDF5 and MATLAB files as tables with an array for each column, and knows their common layouts."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import h5py
import numpy as np
from scipy.io import loadmat, whosmat

from rrl.config import as_list, dotted
from rrl.core import UserError, first_line, require
from rrl.data import require_memory
from rrl.data.readers.tables.columns import Roles, conventional_roles, matching_columns
from rrl.data.readers.tables.files import ColumnChunk, TableFile, as_column
from rrl.registry import READERS

EPISODE_GROUP = r"((?:data/)?(?:demo|traj|episode)_([0-9]+))/"  # as in robomimic and ManiSkill


def array_table(path: Path, sizes: Mapping[str, int], load: Callable[[str], np.ndarray], mapping: Any) -> TableFile:
    """`sizes` has each array's bytes, by name. A layout's own ways to mark ends become the usual flags."""

    def checked(name: str) -> np.ndarray:
        require_memory(path, sizes[name])
        return np.atleast_1d(load(name))

    roles = conventional_roles(list(sizes))
    roles["action"] = [
        it for name in as_list(mapping.get("action")) for it in matching_columns(str(name), list(sizes))
    ] or roles["action"]
    ogbench = {} if mapping.get("terminated") else _ogbench_flags(sizes, roles, checked)
    dm_env = {} if mapping.get("action_shift") == 0 else _dm_env_flags(sizes, roles, checked)
    flags, hidden = ogbench | dm_env, roles["start"] * bool(dm_env) + roles["terminated"] * bool(ogbench)

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        require_memory(path, sum(sizes.get(name, 0) for name in used))
        yield {name: as_column(flags[name] if name in flags else load(name)) for name in used}

    return TableFile(
        list({it: 0 for it in sizes if it not in hidden} | flags), 0, 0, read, action_shift=int(bool(dm_env))
    )


def _ogbench_flags(names: Collection[str], roles: Roles, load: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    """Its mask is 0 at the goal, where the reward is 0 and the episode may go on. A padding mask is neither."""
    if not ("masks" in names and roles["terminated"] and roles["reward"]):
        return {}
    masks, ends, rewards = (load(name).ravel() for name in ("masks", roles["terminated"][0], roles["reward"][0]))
    if not (masks.shape == ends.shape == rewards.shape and np.isin(masks, (0, 1)).all()):
        return {}
    returns_to_1 = "next_observations" in names and ((masks[1:] > masks[:-1]) & (ends[:-1] == 0)).any()
    is_goal = np.array_equal(masks == 0, rewards == 0) and np.isin(rewards, range(-100, 1)).all()
    return {"terminated": masks == 0, "episode_terminals": ends} if is_goal or returns_to_1 else {}


def _dm_env_flags(names: Collection[str], roles: Roles, load: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    """Each of its episodes starts with a row whose action and reward are zeros."""
    own = {name: load(name).ravel() for name in ("discount", "step_type") if name in names}
    if not own or len(roles["action"]) != 1 or any(it.lower().startswith("next") for it in names):
        return {}
    arrays = [load(name) for name in (*roles["action"], *roles["reward"])]
    marks = {role: load(roles[role][0]).ravel() for role in ("start", "terminated", "done") if roles[role]}
    if any(
        len(it) != len(arrays[0]) or it.dtype.kind not in "biuf" for it in (*arrays, *own.values(), *marks.values())
    ):
        return {}
    first = (np.arange(len(arrays[0])) == 0) | (own.get("step_type", 1) == 0) | (marks.pop("start", 0) != 0)
    first |= np.roll(np.any([first & False, *marks.values()], 0), 1)
    discount = own.get("discount", np.ones(len(first)))
    if any(np.nan_to_num(it[first]).any() for it in arrays) or not 0.9 <= np.quantile(discount, 0.75) <= 1:
        return {}
    return {"episode_start": first} | ({} if roles["terminated"] else {"terminated": (discount == 0) & ~first})


def table_of(path: Path, arrays: Mapping[str, np.ndarray], mapping: Mapping[str, Any]) -> TableFile:
    return array_table(path, dict.fromkeys(arrays, 0), arrays.__getitem__, mapping)


def open_npz(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    with ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}

    def load(name: str) -> np.ndarray:
        try:
            with np.load(path, allow_pickle=False) as file:
                return file[name]
        except ValueError as error:
            require("pickle" not in str(error), f"{path}: {name} holds Python objects. Save it as numbers or text.")
            raise

    return array_table(path, sizes, load, mapping)


def open_hdf5(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Arrays in groups have dotted names. If there is a group for each episode, they are read one after another."""
    with h5py.File(path, "r") as file:
        found: list[str] = []
        file.visit(found.append)
        sizes = {key: file[key].nbytes for key in found if isinstance(file[key], h5py.Dataset) and file[key].shape}
    groups = sorted({(int(it[2]), it[0]) for key in sizes if (it := re.match(EPISODE_GROUP, key))})
    prefixes = [it for _, it in groups] if len(groups) > 1 or ("data" in found and groups) else [""]
    keys = [key.removeprefix(prefixes[0]) for key in sizes if key.startswith(prefixes[0])]
    names = {key.replace("/", "."): key for key in keys}

    def table(prefix: str) -> TableFile:
        def load(name: str) -> np.ndarray:
            with h5py.File(path, "r") as file:
                return read_array(file[prefix + names[name]])

        return array_table(path, {name: sizes.get(prefix + key, 0) for name, key in names.items()}, load, mapping)

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        require_memory(path, sum(sizes.get(it + names.get(name, ""), 0) for it in prefixes for name in used))
        for number, prefix in enumerate(prefixes):
            chunk = next(table(prefix).read([name for name in used if name != "episode"]))
            yield chunk | {"episode": as_column(np.full(min(map(len, chunk.values()), default=0), number))}

    if prefixes[0] and len({table(it).action_shift for it in prefixes}) > 1:
        mapping = {**mapping, "action_shift": 0}
    first = table(prefixes[0])
    return first._replace(names=list(dict.fromkeys([*first.names, "episode"])), read=read) if prefixes[0] else first


def read_array(entry: h5py.Dataset) -> np.ndarray:
    if h5py.check_string_dtype(entry.dtype):
        return entry.asstr("utf-8")[()].astype(str)
    array = entry[()]
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def open_matlab(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Each variable, or field of a struct, is a column. So is each column of a lone matrix, by its number from 0."""
    require(not h5py.is_hdf5(path), f"{path} is in MATLAB's format 7.3. Save it again with the option -v7.")
    try:
        require_memory(path, sum(8 * np.prod(shape, dtype=float) for _, shape, _ in whosmat(path)))
        variables = dotted(loadmat(path, simplify_cells=True))
    except Exception as error:  # SciPy raises many kinds for a damaged file
        raise UserError(f"{path} cannot be read ({first_line(error)}). If it is truncated, copy it again.") from error
    arrays = {name: it for name, it in variables.items() if isinstance(it, np.ndarray)}
    arrays |= {
        name: it.astype(str) for name, it in arrays.items() if it.dtype == object and {*map(type, it.flat)} == {str}
    }
    if len(arrays) == 1 and (matrix := next(iter(arrays.values()))).ndim == 2:  # Simulink writes the steps as columns
        arrays = {str(at): it for at, it in enumerate(matrix.T if len(matrix) > matrix.shape[1] else matrix)}
    return table_of(path, arrays, mapping)


for _extension, _open in {"npz": open_npz, "h5": open_hdf5, "hdf5": open_hdf5, "mat": open_matlab}.items():
    READERS.add(_extension, _open, __name__)
