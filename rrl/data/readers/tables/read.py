"""From the files of a table to a `Dataset`."""

import csv
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow as pa

from rrl.config import EnvConfig
from rrl.core import UserError, first_line, format_names, normalize_name, require, sha256, warn
from rrl.data import Dataset, TableColumns, require_memory
from rrl.data.prepare import FormulaColumn, RowTable, to_episodes, with_formulas
from rrl.data.prepare.ends import TableEpisodes
from rrl.data.readers.tables.columns import Roles, assign_roles, matching_columns
from rrl.data.readers.tables.files import TableFile, extension, table_files, without_pictures
from rrl.data.readers.tables.gather import ColumnReader
from rrl.data.readers.tables.long_form import LongTable
from rrl.data.readers.tables.times import with_date_column
from rrl.registry import READERS
from rrl.task.formulas import find_column

READ_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    KeyError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
    ParseError,
)
ALIASES = ("obs", "observation", "action", "reward")  # names that a formula may use, whatever the columns are called


def open_files(path: Path, mapping: Mapping[str, Any]) -> dict[Path, TableFile]:
    files, names = {}, table_files(path) or [path]
    readers = {name: READERS.get(extension(name) if extension(name) in READERS.names() else "h5") for name in names}
    if len(set(readers.values())) > 1:
        raise UserError(f"{path} holds files of several formats, which may be the same data. Keep them apart.")
    for name, reader in readers.items():
        with as_user_error(name):
            files[name] = without_pictures(reader(name, mapping), path)
    return files


def read_table(path: Path, env: EnvConfig, time_limit: int | None) -> Dataset:
    files, mapping = open_files(path, env.mapping), env.mapping
    digest = sha256(files)
    if mapping.get("tag"):
        files, mapping, env = as_wide(path, files, env)
    first = next(iter(files))
    roles = assign_roles(files[first].names, mapping, str(first))
    if mapping.get("time") is None and "time" in roles:
        with as_user_error(first):
            roles["time"] = with_date_column(roles["time"], files[first])
    named = _formula_columns(env, files[first].names)
    if env.reward is not None and not any(
        it.name == "reward" for formula in env.formulas.values() for it in formula.names
    ):
        roles.pop("reward", None)  # so that its empty cells do not matter
    reader = ColumnReader(path, sum(file.rows for file in files.values()), env)
    wanted = roles | {f"column {name}": [name] for name in named}
    for name, file in files.items():
        with as_user_error(name):
            reader.add(
                name,
                file,
                {role: [_same_column(it, file.names, name, first) for it in wanted[role]] for role in wanted},
            )
    table, categories = reader.result()
    found = to_episodes(table, env, time_limit)

    used = {*named, *(name for names in roles.values() for name in names)}
    columns = (
        roles
        | ({"formulas": named} if named else {})
        | {"ignored": [it for it in files[first].names if it not in used]}
    )
    notes = found.notes + ["Commas within numbers are taken as decimal marks."] * reader.decimal_comma
    dataset = Dataset(
        found.episodes, digest, notes=notes, columns=columns, has_rewards="reward" in roles, missing=found.missing
    )
    dataset = _with_table_columns(dataset, table, categories, found, env)
    dataset = _with_action_types(dataset, roles, reader)
    own = {
        name: FormulaColumn(_by_frame(table, name, found), categories[f"column {name}"].get(0, ())) for name in named
    }
    return with_formulas(dataset, env, own, lambda step: table.place(found.step_rows[step]))


def as_wide(path: Path, files: dict[Path, TableFile], env: EnvConfig) -> tuple[dict[Path, TableFile], Any, EnvConfig]:
    long = LongTable(path, env)
    for name, file in files.items():
        with as_user_error(name):
            long.add(name, file)
    with as_user_error(path):
        return {path: long.to_wide()}, long.wide_mapping(), replace(env, time_format=None)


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
    episodes, names = (
        dataset.episodes,
        {role: tuple(table.names.get(role, ())) for role in ("observation", "action", "mask")},
    )
    observations = np.asarray(episodes.observations)
    if observations.ndim != 2:
        require(
            env.missing.hold is None,
            f"env.missing.hold needs observations that are one vector, not {observations.shape[1:]}.",
        )
        names["observation"] = ()
    typical = (
        ()
        if env.missing.hold is None
        else tuple(np.quantile(observations[:: 1 + len(observations) // 10_000], 0.5, 0, method="lower").tolist())
    )
    columns = TableColumns(
        names["observation"], names["action"], names["mask"], categories["observation"], categories["action"]
    )
    columns = replace(columns, hold=env.missing.hold, markers=env.missing.texts, typical=typical, period=found.period)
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
        if suspect := _suspect_labels(labels.tolist()):
            warn(f"Each of these counts as a separate action: {format_names(suspect)}. Fix any typos.")
        require_memory(reader.source, labels.itemsize * len(episodes.actions))
        episodes, table = (
            replace(episodes, actions=labels[episodes.actions.astype(int)]),
            replace(table, action_categories={}),
        )
        if episodes.masks is not None:
            order = _mask_order(np.unique(episodes.actions).tolist(), table.mask)
            episodes, table = (
                replace(episodes, masks=episodes.masks[:, order]),
                replace(table, mask=tuple(table.mask[it] for it in order)),
            )
    elif all(integers):
        episodes = replace(episodes, actions=episodes.actions.astype(np.int64))
    return replace(dataset, episodes=episodes, table=table, integer_actions=integers)


def _mask_order(labels: list[str], columns: tuple[str, ...]) -> list[int]:
    """For each label, the mask's column whose name ends in it."""
    order = []
    for label in labels:
        found = [
            at for at, name in enumerate(columns) if f"_{normalize_name(name)}".endswith(f"_{normalize_name(label)}")
        ]
        require(found, f"The mask needs a column for the action {label}, with a name like action_mask_{label}.")
        order.append(min(found, key=lambda at: len(columns[at])))
    return order


def _suspect_labels(labels: list[str]) -> list[str]:
    """Likely typos: spreadsheet errors such as #REF!, and labels that differ only in case or punctuation."""
    counts = Counter(filter(None, map(normalize_name, labels)))
    return [label for label in labels if label[0] == "#" or counts[normalize_name(label)] > 1]


def _by_frame(table: RowTable, column: str, found: TableEpisodes) -> np.ndarray:
    """A column's `[S+E, size]` values, in the layout of the observations."""
    values, episodes = table.arrays.pop(f"column {column}"), found.episodes
    values = values.astype(np.float32 if values.dtype == np.float32 else np.float64, copy=False)
    entries = [entry for entry, name in enumerate(table.names["observation"]) if name == column]
    rows = found.frame_rows if entries else found.step_rows
    finals = np.where((found.final_rows > rows[episodes.last_steps])[:, None], values[found.final_rows], np.nan)
    observations = np.asarray(episodes.observations)
    if entries and observations.ndim == 2 and not (found.final_rows >= 0).any():  # they may come from next_observation
        finals[episodes.complete] = observations[episodes.first_frames + episodes.lengths][episodes.complete][
            :, entries
        ]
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
            raise UserError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from error
        cause = first_line(error)[:200]
        raise UserError(f"{path} cannot be read ({cause}). If it is truncated, copy it again.") from error
