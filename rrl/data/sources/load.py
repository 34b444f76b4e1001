"""Loads what `env.dataset` names: a path, a D4RL name or a Minari id."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from rrl.core import UserError, suggest
from rrl.data import Dataset
from rrl.data.readers.hdf5 import read_hdf5
from rrl.data.readers.minari_set import METADATA, data_folder, read_minari
from rrl.data.readers.tables import read_table, table_files
from rrl.data.sources import d4rl
from rrl.data.sources.minari_store import fetch_minari, is_stored

MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def absolute_name(name: str) -> str:
    """Make a path absolute, so that it works from any folder. A D4RL name or a Minari id is returned unchanged."""
    path = Path(name).expanduser()
    # A run folder may well be named after its data set, and must not be mistaken for it.
    is_name = name in d4rl.TASK_OF or MINARI_ID.fullmatch(name)
    return name if is_name and not (path.is_file() or data_folder(path)) else str(path.absolute())


def load_dataset(
    name: str, time_limit: int | None = None, columns: Mapping[str, Any] | None = None, ends: str | None = None
) -> Dataset:
    """`time_limit` is the simulator's, for files that mark no timeouts. `columns` and `ends` are the `env` keys."""
    name = absolute_name(name)
    if is_table(name):
        return read_table(Path(name), columns or {}, time_limit, ends)
    if ends is not None or any(value is not None for value in (columns or {}).values()):
        raise UserError(f"env.columns and env.ends are for CSV, Parquet and NPZ files, not {name}. Leave them out.")
    if Path(name).is_absolute():
        return _read_path(Path(name), time_limit)
    if name in d4rl.TASK_OF:
        dataset = read_hdf5(d4rl.fetch_d4rl(name), time_limit)
        return replace(dataset, score_scale=d4rl.SCALES[d4rl.TASK_OF[name]])
    if "/" not in name and not is_stored(name):
        raise UserError(f"{name} is no file, local Minari set or D4RL name. {suggest(name, d4rl.TASK_OF)}")
    return read_minari(fetch_minari(name))


def require_present(name: str) -> None:
    path = Path(absolute_name(name))
    if path.is_absolute() and not path.exists():
        raise UserError(f"{path} does not exist. env.dataset takes a path, a Minari id or a D4RL name.")


def is_table(name: str) -> bool:
    require_present(name)
    path = Path(absolute_name(name))
    return path.is_absolute() and not data_folder(path) and bool(table_files(path))


def _read_path(path: Path, time_limit: int | None) -> Dataset:
    if folder := data_folder(path):
        return read_minari(folder)
    if path.is_dir():
        inner = next(path.glob(f"**/data/{METADATA}"), None)
        hint = f"Did you mean {inner.parent.parent}?" if inner else "Name a Minari set's folder, or a file."
        raise UserError(f"{path} is a folder with no tables and no data/{METADATA}. {hint}")
    if path.suffix.lower() not in (".h5", ".hdf5") and not h5py.is_hdf5(path):
        problem = f"{path} is not HDF5, and its name does not end in .csv, .tsv, .parquet or .npz"
        raise UserError(f"{problem}. Save it as one of those, or load a plug-in that reads it: plugins=[MODULE].")
    return read_hdf5(path, time_limit)
