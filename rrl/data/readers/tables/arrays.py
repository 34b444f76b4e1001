"""Opens NPZ, HDF5 and MATLAB files as tables with an array for each column, and knows their common layouts."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import h5py
import numpy as np
from scipy.io import loadmat, whosmat

from rrl.config import dotted
from rrl.core import UserError, first_line, require
from rrl.data import require_memory
from rrl.data.readers.tables.columns import conventional_roles
from rrl.data.readers.tables.files import ColumnChunk, TableFile, as_column
from rrl.registry import READERS

EPISODE_GROUP = r"((?:data/)?(?:demo|traj|episode)_([0-9]+))/"  # as in robomimic and ManiSkill


def array_table(path: Path, sizes: Mapping[str, int], load: Callable[[str], np.ndarray], mapping: Any) -> TableFile:
    """`sizes` has each array's bytes, by name. A layout's own ways to mark ends become the usual flags."""

    def checked(name: str) -> np.ndarray:
        require_memory(path, sizes[name])
        return np.atleast_1d(load(name))

    roles, flags, shift = conventional_roles(list(sizes)), dict[str, np.ndarray](), 0
    if "masks" in sizes and roles["terminated"] and not mapping.get("terminated"):  # OGBench: bootstrap where it is 1
        if (masks := checked("masks")).size == len(masks) and np.isin(masks, (0, 1)).all():
            flags = {"terminated": masks == 0, "episode_terminals": checked(roles["terminated"][0])}
    elif {"discount", "step_type"} & sizes.keys() and len(roles["action"]) == 1:  # dm_env starts with a dummy action
        actions, steps = checked(roles["action"][0]), checked("step_type").ravel() if "step_type" in sizes else None
        first = np.arange(len(actions)) == 0 if steps is None else steps == 0
        first |= checked(roles["start"][0]).ravel() != 0 if roles["start"] else False
        dummies = (
            it[first].astype(float) for it in (actions, *map(checked, roles["reward"])) if it.dtype.kind in "biuf"
        )
        if shift := int(
            (actions.dtype.kind == "f" or first.sum() > 8) and not any(np.nan_to_num(it).any() for it in dummies)
        ):
            ended = checked("discount").ravel() == 0 if "discount" in sizes else first & False
            flags = {"episode_start": first} | ({} if roles["terminated"] else {"terminated": ended & ~first})

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        require_memory(path, sum(sizes.get(name, 0) for name in used))
        yield {name: as_column(flags[name] if name in flags else load(name)) for name in used}

    hidden = roles["start"] * shift + roles["terminated"] * ("episode_terminals" in flags)
    return TableFile(list({it: 0 for it in sizes if it not in hidden} | flags), 0, 0, read, action_shift=shift)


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
    keys = {key.removeprefix(prefixes[0]): size for key, size in sizes.items() if key.startswith(prefixes[0])}
    names = {key.replace("/", "."): key for key in keys}

    def load(name: str) -> np.ndarray:
        with h5py.File(path, "r") as file:
            return read_array(file[names[name]])

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        require_memory(path, sum(sizes.get(it + names.get(name, ""), 0) for it in prefixes for name in used))
        with h5py.File(path, "r") as file:
            for number, prefix in enumerate(prefixes):
                chunk = {name: as_column(read_array(file[prefix + names[name]])) for name in used if name in names}
                yield chunk | {"episode": as_column(np.full(min(map(len, chunk.values()), default=0), number))}

    if prefixes[0]:
        return TableFile(list(names | {"episode": ""}), 0, 0, read)
    return array_table(path, {name: keys[key] for name, key in names.items()}, load, mapping)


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
    arrays = {name: it for name, it in variables.items() if isinstance(it, np.ndarray) and it.dtype.kind in "biufU"}
    if len(arrays) == 1 and (matrix := next(iter(arrays.values()))).ndim == 2:
        arrays = dict(zip(map(str, range(matrix.shape[1])), matrix.T, strict=True))
    return table_of(path, arrays, mapping)


for _extension, _open in {"npz": open_npz, "h5": open_hdf5, "hdf5": open_hdf5, "mat": open_matlab}.items():
    READERS.add(_extension, _open, __name__)
