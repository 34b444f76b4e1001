"""From the files of a table to a `Dataset`."""

import csv
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa

from rrl.config import EnvConfig
from rrl.core import UserError, first_line, format_names, normalize_name, require, sha256, warn
from rrl.data import Dataset, TableColumns, require_memory
from rrl.data.prepare import FormulaColumn, RowTable, check_alignment, to_episodes, with_formulas
from rrl.data.prepare.ends import TableEpisodes
from rrl.data.readers.tables.cells import Column
from rrl.data.readers.tables.columns import Roles, assign_roles, matching_columns
from rrl.data.readers.tables.files import TableFile, claiming_reader, extension, table_files, without_pictures
from rrl.data.readers.tables.gather import ColumnReader
from rrl.data.readers.tables.long_form import LongTable, as_sensors
from rrl.data.readers.tables.times import with_date_column
from rrl.registry import READERS
from rrl.task.formulas import find_column

READ_ERRORS = ValueError, OSError, EOFError, KeyError, csv.Error, BadZipFile, zlib.error, pa.ArrowException, ParseError
ALIASES = ("obs", "observation", "action", "reward")  # names that a formula may use, whatever the columns are called


def open_files(path: Path, env: EnvConfig) -> tuple[dict[Path, TableFile], EnvConfig]:
    """Also `env`, with what the format implies."""
    files, names, known = {}, table_files(path) or [path], READERS.names()
    readers = {
        it: claiming_reader(it) or READERS.get(extension(it) if extension(it) in known else "h5") for it in names
    }
    if len(set(readers.values())) > 1:
        raise UserError(f"{path} holds files of several formats, which may be the same data. Keep them apart.")
    for name, reader in readers.items():
        with as_user_error(name):
            files[name] = without_pictures(reader(name, env.mapping | {"action_shift": env.action_shift}), path)
    if len({file.action_shift for file in files.values()}) > 1:  # so some began with an action of zero by chance
        return open_files(path, replace(env, action_shift=0))
    first = (files := as_sensors(files) or files)[names[0]]
    given = {role: it for role, it in env.mapping.items() if it is not None}
    shift = first.action_shift or None if env.action_shift is None else env.action_shift
    return files, replace(env, columns={**first.columns, **given}, action_shift=shift)


def read_table(path: Path, env: EnvConfig, time_limit: int | None) -> Dataset:
    files, env = open_files(path, env)
    digest, mapping = sha256(files), env.mapping
    if mapping.get("tag"):
        files, mapping, env = as_wide(path, files, env)
    first = next(iter(files))
    roles = assign_roles(files[first].names, mapping, str(first))
    if mapping.get("time") is None and "time" in roles:
        with as_user_error(first):
            roles["time"] = with_date_column(roles["time"], files[first])
    named = _formula_columns(env, files[first].names)
    reads_reward = any(it.name == "reward" for formula in env.formulas.values() for it in formula.names)
    if env.reward is not None and not reads_reward:
        roles.pop("reward", None)  # so that its empty cells do not matter
    reader = ColumnReader(path, sum(file.rows for file in files.values()), env)
    wanted = roles | {f"column {name}": [name] for name in named}
    for name, file in files.items():
        same = {role: [_same_column(it, file.names, name, first) for it in wanted[role]] for role in wanted}
        with as_user_error(name):
            reader.add(name, file, same)
    table, categories = reader.result()
    found = to_episodes(table, env, time_limit)

    used = {*named, *(name for names in roles.values() for name in names)}
    ignored = [it for it in files[first].names if it not in used]
    columns = roles | ({"formulas": named} if named else {}) | {"ignored": ignored}
    notes = found.notes + ["Commas within numbers are taken as decimal marks."] * reader.decimal_comma
    dataset = Dataset(found.episodes, digest, notes=notes, columns=columns, missing=found.missing)
    dataset = _with_table_columns(replace(dataset, has_rewards="reward" in roles), table, categories, found, env)
    dataset = _with_action_types(dataset, roles, reader)
    dataset = replace(dataset, table=replace(dataset.table, decimal_comma=reader.decimal_comma))
    with suppress(*READ_ERRORS, IndexError):  # the column is no part of the task, so its faults must not stop a run
        dataset = dataset if mapping.get("tag") else replace(dataset, success_rate=_success_rate(files, table, found))
    check_alignment(dataset, env)
    for labels in categories["observation"].values():
        _warn_of_typos(labels, "category")
    own = {it: FormulaColumn(_by_frame(table, it, found), categories[f"column {it}"].get(0, ())) for it in named}
    return with_formulas(dataset, env, own, lambda step: table.place(found.step_rows[step]))


def as_wide(path: Path, files: dict[Path, TableFile], env: EnvConfig) -> tuple[dict[Path, TableFile], Any, EnvConfig]:
    long = LongTable(path, env)
    for name, file in files.items():
        with as_user_error(name):
            long.add(name, file)
    with as_user_error(path):
        wide, period = long.to_wide(), env.period_seconds  # its times are in seconds now
        return {path: wide}, long.wide_mapping(), replace(env, time_format=None, period=period and f"{period:.15f}")


def _formula_columns(env: EnvConfig, names: list[str]) -> list[str]:
    """The table's columns that the formulas name. A wrong name is refused before any row is read."""
    choices = [*names, *(alias for alias in ALIASES if not matching_columns(alias, names))]
    found = []
    for formula in env.formulas.values():
        for name in formula.names:
            if name.index is None or name.name not in ALIASES:
                found.append(find_column(formula, name, choices))
    return [name for name in dict.fromkeys(found) if name in names]


def _with_table_columns(
    dataset: Dataset, table: RowTable, categories: Mapping[str, Any], found: TableEpisodes, env: EnvConfig
) -> Dataset:
    """Adds the masks, and all that a policy needs to prepare a raw reading."""
    episodes, frames, typical = dataset.episodes, dataset.episodes.observations, ()
    names = {role: tuple(table.names.get(role, ())) for role in ("observation", "action", "mask")}
    if isinstance(frames, dict) or frames.ndim != 2:
        problem = "need observations that are one vector, with no image or matrix"
        require(
            env.missing.hold is None and not categories["observation"], f"Categories and env.missing.hold {problem}."
        )
        names["observation"] = ()
    elif env.missing.hold is not None:
        typical = tuple(np.quantile(frames[:: 1 + len(frames) // 10_000], 0.5, 0, method="lower").tolist())
    columns = TableColumns(names["observation"], names["action"], names["mask"], hold=env.missing.hold, typical=typical)
    columns = replace(columns, categories=categories["observation"], action_categories=categories["action"])
    columns = replace(columns, markers=env.missing.texts, period=found.period)
    if "mask" in table.arrays:
        masks, last = table.arrays["mask"], found.frame_rows[episodes.last_steps]
        finals = masks[found.final_rows]  # where the log has none, the last step's mask stands in
        finals = np.where((found.final_rows >= 0)[:, None] & finals.any(1, keepdims=True), finals, masks[last])
        episodes = replace(episodes, masks=np.insert(masks[found.frame_rows], episodes.last_steps + 1, finals, 0))
    return replace(dataset, episodes=episodes, table=columns)


def _with_action_types(dataset: Dataset, roles: Roles, reader: ColumnReader) -> Dataset:
    """One column of words becomes text again, and columns of integers become integers."""
    episodes, table = dataset.episodes, dataset.table
    integers = tuple(reader.integers.get(roles["action"].index(name), False) for name in table.action)
    if len(table.action) == 1 and table.action_categories:
        labels = np.array(table.action_categories[0])
        _warn_of_typos(labels.tolist(), "action")
        require_memory(reader.source, labels.itemsize * len(episodes.actions))
        episodes = replace(episodes, actions=labels[episodes.actions.astype(int)])
        table = replace(table, action_categories={})
        if episodes.masks is not None:
            order = _mask_order(np.unique(episodes.actions).tolist(), table.mask)
            episodes = replace(episodes, masks=episodes.masks[:, order])
            table = replace(table, mask=tuple(table.mask[it] for it in order))
    elif all(integers):
        episodes = replace(episodes, actions=episodes.actions.astype(np.int64))
    return replace(dataset, episodes=episodes, table=table, integer_actions=integers)


def _mask_order(labels: list[str], columns: tuple[str, ...]) -> list[int]:
    """For each label, the mask's column whose name ends in it."""
    order = []
    for label in labels:
        ending = f"_{normalize_name(label)}"
        found = [at for at, name in enumerate(columns) if f"_{normalize_name(name)}".endswith(ending)]
        require(found, f"The mask needs a column for the action {label}, with a name like action_mask_{label}.")
        order.append(min(found, key=lambda at: len(columns[at])))
    return order


def _warn_of_typos(labels: Sequence[str], kind: str) -> None:
    """Spreadsheet errors such as #REF!, and labels that differ only in case or punctuation."""
    counts = Counter(filter(None, map(normalize_name, labels)))
    if suspect := [label for label in labels if label.startswith("#") or counts[normalize_name(label)] > 1]:
        warn(f"Each of these counts as a separate {kind}: {format_names(suspect)}. Fix any typos.")


def _success_rate(files: dict[Path, TableFile], table: RowTable, found: TableEpisodes) -> float | None:
    """The share of the episodes in which a column named like `success` is ever true."""
    flags = np.zeros(len(table), bool)
    for number, file in enumerate(files.values()):
        if not (
            names := [it for it in file.names if re.fullmatch(r"(infos?_|next_)?(is_)?success", normalize_name(it))]
        ):
            return None
        cells = np.concatenate([Column("", "", False).numbers(it[names[0]]) for it in file.read(names[:1])])
        own = table.arrays["file"] == number
        flags[own] = cells[table.arrays["row"][own] - file.first_row] == 1
    return float(np.logical_or.reduceat(flags[found.step_rows], found.episodes.first_steps).mean())


def _by_frame(table: RowTable, column: str, found: TableEpisodes) -> np.ndarray:
    """A column's `[S+E, size]` values, in the layout of the observations."""
    values, episodes = table.arrays.pop(f"column {column}"), found.episodes
    values = values.astype(np.float32 if values.dtype == np.float32 else np.float64, copy=False)
    entries = [entry for entry, name in enumerate(table.names["observation"]) if name == column]
    rows = found.frame_rows if entries else found.step_rows
    finals = np.where((found.final_rows > rows[episodes.last_steps])[:, None], values[found.final_rows], np.nan)
    frames, complete = episodes.observations, episodes.complete
    if entries and not isinstance(frames, dict) and frames.ndim == 2 and not (found.final_rows >= 0).any():
        finals[complete] = frames[episodes.first_frames + episodes.lengths][complete][:, entries]  # next_observation's
    return np.insert(values[rows], episodes.last_steps + 1, finals, 0)


def _same_column(name: str, names: list[str], file: Path, first: Path) -> str:
    """The one of `file`'s column `names` that matches the column `name` of the `first` file."""
    if len(found := matching_columns(name, names)) != 1:
        raise UserError(f"{file} has {len(found) or 'no'} columns {name}, and {first.name} uses one. Fix or move it.")
    return found[0]


@contextmanager
def as_user_error(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except READ_ERRORS as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UserError(f"{path} is not text in one encoding throughout. Save it again as CSV UTF-8.") from error
        cause = first_line(error)[:200]
        raise UserError(f"{path} cannot be read ({cause}). If it is truncated, copy it again.") from error
