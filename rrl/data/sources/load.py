"""Loads what `env.dataset` names: a path, a D4RL name or a Minari id."""

import re
from dataclasses import replace
from pathlib import Path

import h5py
from minari.storage import get_dataset_path

from rrl.config import EnvConfig
from rrl.core import UserError, require, suggest
from rrl.data import Dataset
from rrl.data.prepare import check_alignment, with_formulas
from rrl.data.readers.d3rlpy_dump import read_d3rlpy_dump
from rrl.data.readers.hdf5 import hdf5_layout, is_complete_hdf5, read_hdf5
from rrl.data.readers.minari_set import METADATA, data_folder, read_minari
from rrl.data.readers.tables.files import claiming_reader, is_pattern, table_files
from rrl.data.readers.tables.read import read_table
from rrl.data.sources import d4rl
from rrl.data.sources.generate import BUILDING_LOGS, building_log
from rrl.data.sources.minari_store import fetch_minari, is_stored

MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def absolute_name(name: str) -> str:
    """Make a path absolute, so that it works from any folder. A D4RL name or a Minari id is returned unchanged."""
    path = Path(name).expanduser()
    # A run folder may well be named after its data set, and must not be mistaken for it.
    is_name = name in d4rl.TASK_OF or MINARI_ID.fullmatch(name)
    return name if is_name and not (path.is_file() or data_folder(path)) else str(path.absolute())


def load_dataset(name: str, time_limit: int | None = None, env: EnvConfig | None = None) -> Dataset:
    """`time_limit` is the simulator's, for files that mark no timeouts. `env` holds the keys that describe the data."""
    name, env = absolute_name(name), env or EnvConfig()
    if name in BUILDING_LOGS:
        name = str(building_log(name))
    if is_table(name, env):
        return read_table(Path(name), env, time_limit)
    if env.table_keys:
        raise UserError(
            f"{env.table_keys[0]} is for CSV, Parquet and NPZ files and other tables, not {name}. Leave it out."
        )
    dataset = _read_episodes(name, time_limit)
    if Path(name).is_file():  # the published sets are aligned
        check_alignment(dataset, env)
    return with_formulas(dataset, env)


def require_present(name: str) -> None:
    path = Path(absolute_name(name))
    if is_pattern(path):
        require(table_files(path), f"No table matches {path}.")
    elif path.is_absolute() and not path.exists():
        raise UserError(f"{path} does not exist. env.dataset takes a path, a Minari id or a D4RL name.")


def needs_fetching(name: str) -> bool:
    """Whether loading would first download or generate the data."""
    if Path(absolute_name(name)).is_absolute():
        return False
    return not (is_complete_hdf5(d4rl.cached_path(name)) if name in d4rl.TASK_OF else is_stored(name))


def stored_bytes(name: str) -> int:
    """The size of the data's files on this machine, which is 0 before they are downloaded or generated."""
    path = Path(absolute_name(name))
    if not path.is_absolute():
        path = d4rl.cached_path(name) if name in d4rl.TASK_OF else get_dataset_path(name)
    files = table_files(path) if is_pattern(path) else [path, *path.rglob("*")]
    return sum(file.stat().st_size for file in files if file.is_file())


def is_table(name: str, env: EnvConfig | None = None) -> bool:
    """A flat HDF5 file in D4RL's layout is read as a table only if `env` has keys for tables."""
    require_present(name)
    path = Path(absolute_name(name))
    if not path.is_absolute() or data_folder(path):
        return name in BUILDING_LOGS
    if _is_hdf5(path) and not claiming_reader(path):
        return hdf5_layout(path) in ("table", "d4rl" if env and env.table_keys else "table")
    return bool(table_files(path)) and not (path.is_dir() and _inner_minari_set(path))


def _is_hdf5(path: Path) -> bool:
    return path.is_file() and (
        path.suffix.lower() in (".h5", ".hdf5") or (not table_files(path) and h5py.is_hdf5(path))
    )


def _inner_minari_set(folder: Path) -> Path | None:
    return next((file.parent.parent for file in folder.glob(f"**/data/{METADATA}")), None)


def _read_episodes(name: str, time_limit: int | None) -> Dataset:
    if name in d4rl.TASK_OF:
        return replace(read_hdf5(d4rl.fetch_d4rl(name), time_limit), score_scale=d4rl.SCALES[d4rl.TASK_OF[name]])
    if not (path := Path(name)).is_absolute():
        if "/" not in name and not is_stored(name):
            raise UserError(f"{name} is no file, local Minari set or D4RL name. {suggest(name, d4rl.TASK_OF)}")
        return read_minari(fetch_minari(name))
    if folder := data_folder(path):
        return read_minari(folder)
    if path.is_dir():
        hint = (
            f"Did you mean {inner}?" if (inner := _inner_minari_set(path)) else "Name a Minari set's folder, or a file."
        )
        raise UserError(f"{path} is a folder with no tables and no data/{METADATA}. {hint}")
    if not _is_hdf5(path):
        problem = f"{path} is not HDF5, and its name does not end in .csv, .xlsx, .jsonl, .parquet, .mat or .npz"
        raise UserError(f"{problem}. Save it as one of those, or load a plug-in that reads it: plugins=[MODULE].")
    return read_d3rlpy_dump(path) if hdf5_layout(path) == "d3rlpy" else read_hdf5(path, time_limit)
