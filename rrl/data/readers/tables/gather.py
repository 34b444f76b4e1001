"""Reads the columns that have a role into one array for each role."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.config import EnvConfig
from rrl.core import UserError, format_names, require
from rrl.core.observations import image_layout
from rrl.data import GrowingArray, TableColumns, narrowed, require_memory, row_blocks
from rrl.data.prepare import FLAGS, RowTable
from rrl.data.readers import checks
from rrl.data.readers.tables.cells import (
    Categories,
    Column,
    holds_categories,
    holds_labels,
    is_text,
    trim_text,
    uses_decimal_commas,
    without_markers,
)
from rrl.data.readers.tables.columns import Roles
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.data.readers.tables.times import TimeReader

FRAMES = ("observation", "next_observation")
PEAK = 2  # peak memory while the rows are turned into episodes, as a multiple of the arrays' size
MAX_CATEGORIES = 256  # in a column of the observation
TOTALS = re.compile(r"(grand |sub)?totals?|sums?|summe|gesamt|averages?|avg|mean", re.I)


class ColumnReader:
    def __init__(self, source: Path, expected_rows: int, env: EnvConfig) -> None:
        self.source, self.expected_rows, self.files = source, expected_rows, list[str]()
        self.markers, self.times = TableColumns(markers=env.missing.texts), TimeReader(env.time_format)
        self.arrays: dict[str, GrowingArray] = defaultdict(GrowingArray)
        self.ids: list[pa.Array] = []  # dictionary-encoded, because they repeat
        self.names: dict[str, list[str]] = {}  # by array, the column of each entry
        self.first_entries: dict[tuple[str, int], int] = {}  # by array and column number, the column's first entry
        self.kinds: dict[tuple[str, int], Categories | None] = {}  # likewise, and None for a column of numbers
        self.decimal_comma = False  # whether any file has decimal commas
        self.integers: dict[int, bool] = {}  # whether each of the action's columns is written as integers

    def add(self, path: Path, file: TableFile, roles: Roles) -> None:
        used = list(dict.fromkeys([*chain(*roles.values()), *file.names[: file.typed_by_hand]]))
        columns, row = dict[str, Column](), file.first_row
        for chunk in file.read(used):
            if not (count := len(chunk[roles["action"][0]])):
                continue
            if file.typed_by_hand:
                refuse_totals(path, chunk, row)
            if not columns:
                comma, numbers = uses_decimal_commas(*chunk.values()), file.row_numbers or {}
                self.decimal_comma |= comma
                columns = {name: Column(str(path), name, comma, row_numbers=numbers.get(name)) for name in used}
            by_role = _align(path, chunk, roles, columns)
            width = sum(cells[0].size if isinstance(cells, np.ndarray) else 1 for cells in chunk.values())
            for rows in row_blocks(np.broadcast_to(0, (count, width))):
                for column in chain(*by_role.values()):
                    column.first_row = row + rows.start
                self._add_rows(path, {name: cells[rows] for name, cells in chunk.items()}, by_role, file.typed_by_hand)
            row += count
        self.files.append(str(path))

    def result(self) -> tuple[RowTable, dict[str, dict[int, tuple[str, ...]]]]:
        """The table, and by array and entry the sorted texts of each category. Ids are numbered as they appear."""
        arrays = {role: growing.to_array() for role, growing in self.arrays.items()}
        require(arrays, f"{self.source} has no row with an action.")
        if self.ids:
            arrays["episode"] = pa.chunked_array(self.ids).unify_dictionaries().combine_chunks().indices.to_numpy()
        if "time" in arrays:
            time = self.times.finish(arrays["time"])
            is_exact = np.array_equal(small := time.astype(np.float32), time)  # sorting copies it
            arrays["time"] = small if is_exact else time
        categories: dict[str, dict[int, tuple[str, ...]]] = defaultdict(dict)
        for (role, number), kind in self.kinds.items():
            if kind:
                entry = self.first_entries[role, number]
                categories[role][entry], places = kind.in_order()
                for name in {role, "next_observation" if role == "observation" else role} & arrays.keys():
                    codes = arrays[name].reshape(len(arrays[name]), -1)[:, entry]
                    codes[:] = np.append(places, np.nan)[np.nan_to_num(codes, nan=len(places)).astype(int)]
        self.arrays.clear()
        self.ids.clear()
        pa.default_memory_pool().release_unused()
        return RowTable(arrays, self.names, self.files, self.times.dated), categories

    def _add_rows(self, path: Path, chunk: ColumnChunk, roles: dict[str, list[Column]], may_be_empty: bool) -> None:
        cells = {role: [chunk[column.name] for column in columns] for role, columns in roles.items()}
        ids = episode_ids(path, cells.pop("episode")) if "episode" in cells else None
        time = self.times.read(roles["time"], cells.pop("time")) if "time" in cells else None
        values = {role: self._numbers(role, roles[role], parts) for role, parts in cells.items()}
        empty = {role: np.logical_and.reduce(list(map(_is_empty, parts))) for role, parts in values.items()}
        empty |= {} if ids is None else {"episode": ids.is_null().to_numpy(False)}
        empty |= {} if time is None else {"time": _is_empty(time)}
        kept = ~np.logical_and.reduce(list(empty.values())) | (not may_be_empty)
        if not kept.any():
            return
        for role in {"episode", "time"} & empty.keys():
            if (lacking := empty[role] & kept & ~(empty["action"] & (role == "time"))).any():
                remedy = "Fill it in, or remove the row if it is no step, as a row of totals is not."
                raise UserError(f"{roles[role][0].place(int(lacking.argmax()))} is empty. {remedy}")
        first = roles["action"][0]
        numbers = first.first_row + np.arange(len(kept))
        rows = {"row": (numbers if first.row_numbers is None else first.row_numbers[numbers]).astype(np.uint32)}
        rows["file"] = np.full(len(kept), len(self.files), np.min_scalar_type(len(self.files)))
        if ids is not None:
            self.ids.append(ids.filter(kept).dictionary_encode())
        if time is not None:
            require(time.ndim == 1 or self.times.codes, f"{path}: {roles['time'][0].name} needs one time a step.")
            rows["time"] = checks.finite(time, lambda at: roles["time"][0].place(at[0]), allow_nan=True)
        for role, parts in values.items():
            checked = [_checked(role, *pair) for pair in zip(roles[role], parts, strict=True)]
            images = {f"{role}:{at}": checked[at] for at in _images(role, parts)}
            others = [it for at, it in enumerate(checked) if f"{role}:{at}" not in images] or [np.zeros(len(kept))]
            rows |= {role: _joined(role, others)} | {name: narrowed(image) for name, image in images.items()}
        if "next_observation" in rows and (ended := [rows[flag] for flag in ("terminated", "done") if flag in rows]):
            unused = empty["next_observation"] & np.logical_or.reduce(ended)  # it may be empty after a termination
            rows["next_observation"] = np.where(unused, 0, rows["next_observation"].T).T
        if not self.names:
            self._name_entries(roles, values)
            require_memory(self.source, PEAK * self.expected_rows * sum(array[:1].nbytes for array in rows.values()))
        if self.arrays and self.arrays.keys() != rows.keys():
            raise UserError(f"{path} has other arrays than the files before it.")
        for role, array in rows.items():
            self.arrays[role].add(array if kept.all() else array[kept])

    def _name_entries(self, roles: dict[str, list[Column]], values: dict[str, list[np.ndarray]]) -> None:
        self.names = {role: [columns[0].name] for role, columns in roles.items()}
        for role, parts in values.items():
            self.names[role] = []
            for number, (column, part) in enumerate(zip(roles[role], parts, strict=True)):
                self.first_entries[role, number] = len(self.names[role])
                if number in _images(role, parts):
                    self.names[f"{role}:{number}"] = [column.name]
                else:
                    self.names[role] += [column.name] * part[0].size

    def _numbers(self, role: str, columns: list[Column], parts: list[Any]) -> list[np.ndarray]:
        """Each column's `[N, *shape]` numbers, with NaN for no reading."""
        if role in (*FLAGS, "mask"):
            return list(map(Column.numbers, columns, parts))
        found = []
        for number, (column, cells) in enumerate(zip(columns, parts, strict=True)):
            cells = without_markers(cells, self.markers.markers)
            key = "observation" if role in FRAMES else role, number
            if key not in self.kinds and not (is_text(cells) and cells.null_count == len(cells)):
                is_label = role == "action" and len(parts) == 1
                is_category = role != "reward" and (holds_labels if is_label else holds_categories)(cells)
                self.kinds[key] = Categories(exact=is_label) if is_category else None
            if kind := self.kinds.get(key):
                found.append(kind.numbers(cells))
                if role in FRAMES and len(kind.labels) > MAX_CATEGORIES:
                    problem = f"{column.file}: {column.name} holds more than {MAX_CATEGORIES} different texts"
                    raise UserError(f"{problem}, too many for a category. Leave it out with env.columns.observation.")
                continue
            values = self.markers.without_markers(column.numbers(cells))
            if role == "action":
                self.integers[number] = self.integers.get(number, True) and _is_integer(cells)
            found.append(values)
        return found


def episode_ids(path: Path, parts: Sequence[Any]) -> pa.Array:
    """One text for each row, which is null if a part is empty. A program may write the id 1 as 1.0 in some rows."""
    is_flat = all(isinstance(it, pa.Array) and not it.type.num_fields for it in parts)
    require(is_flat, f"{path} needs one episode id a row.")
    texts = [pc.replace_substring_regex(trim_text(it), r"^([0-9]+)[.,]0+$", r"\1") for it in parts]
    return pc.binary_join_element_wise(*texts, "\n")


def refuse_totals(path: Path, chunk: ColumnChunk, first_row: int) -> None:
    """A spreadsheet's row of totals would otherwise be read as a step, or be blamed on a column's format."""
    for cells in chunk.values():
        for row in range(max(0, len(cells) - 10), len(cells)):
            cell = cells[row].as_py() or ""
            if TOTALS.fullmatch(cell.strip(" :")) and pc.equal(cells, cell).true_count == 1:
                raise UserError(f"{path}, row {first_row + row}, says {cell!r}, so it is a row of totals. Remove it.")


def _images(role: str, parts: list[np.ndarray]) -> list[int]:
    """Which of an observation's several columns must keep their shape."""
    is_mixed = role in FRAMES and len(parts) > 1 and any(it.ndim > 2 for it in parts)
    return [at for at, it in enumerate(parts) if image_layout(it.shape[1:], it.dtype)] if is_mixed else []


def _is_empty(values: np.ndarray) -> np.ndarray:
    return np.isnan(values).reshape(len(values), -1).all(1)


def _align(path: Path, chunk: ColumnChunk, roles: Roles, columns: dict[str, Column]) -> dict[str, list[Column]]:
    """Makes NPZ arrays T rows long in place: T+1 observations become current and next, and end offsets become flags."""
    count = len(chunk[roles["action"][0]])
    shapes = [np.shape(it) if isinstance(it, np.ndarray) else (len(it),) for it in chunk.values()]
    if all(len(it) > 1 and it[1] > 1 for it in shapes) and len({it[:2] for it in shapes}) == 1:
        shape, remedy = (
            chunk[roles["action"][0]].shape,
            "Put the steps along the first axis, with an episode_id for each",
        )
        require(
            len(shape) == 2 and shape[1] <= shape[0],
            f"{path} has actions of shape {shape}, so a row seems to hold many steps. {remedy}.",
        )
    by_role = {role: [columns[name] for name in names] for role, names in roles.items()}
    for name in roles.get("end", ()):
        if len(chunk[name]) < count and np.array_equal(np.asarray(chunk[name])[-1:], [count]):
            chunk[name] = pa.array(np.isin(np.arange(1, count + 1), chunk[name]))
    if "next_observation" not in roles and all(len(chunk[name]) == count + 1 for name in roles["observation"]):
        by_role["next_observation"] = [Column(str(path), f"{name}[1:]", False) for name in roles["observation"]]
        for name in roles["observation"]:
            chunk[name], chunk[f"{name}[1:]"] = chunk[name][:-1], chunk[name][1:]
    if any(len(cells) != count for cells in chunk.values()):
        counts = [f"{name} {len(cells):,}" for name, cells in chunk.items()]
        raise UserError(f"{path} needs one row a step in every array that is used, but has {format_names(counts)}.")
    return by_role


def _checked(role: str, column: Column, values: np.ndarray) -> np.ndarray:
    if role in (*FLAGS, "reward"):
        if values.size != len(values):
            problem = f"{column.file}: {column.name} has shape {values.shape}, but needs one value a step"
            raise UserError(f"{problem}. Concatenate the episodes, with an episode_id for each row.")
        values = values.reshape(len(values))
    if role not in (*FLAGS, "mask"):
        return checks.finite(values, lambda at: column.place(at[0]), allow_nan=True)
    # An empty cell is false, because people often mark only the true rows.
    if (other := np.nan_to_num(values) != (values == 1)).any():
        place = column.place(int(other.nonzero()[0][0]))
        hint = " If it is no mask of allowed actions, add 'env.columns.mask=[]'." * (role == "mask")
        raise UserError(f"{place} is {values[other][0]:g}, but a flag must be 0 or 1, or true or false.{hint}")
    return values == 1


def _joined(role: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join several columns into `[N, D]`. Also flattens the `[N, 1, D]` that a vector env with one simulator logs."""
    if role == "mask" or role.startswith("column "):  # a formula may need all of a meter's digits
        return np.concatenate([part.reshape(len(part), -1) for part in parts], 1)
    if len(parts) == 1 and (role not in FRAMES or parts[0].ndim > 1) and parts[0].shape[1:-1] != (1,):
        return narrowed(parts[0]) if parts[0].ndim > 1 else parts[0]
    return narrowed(np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float64))


def _is_integer(cells: Any) -> bool:
    if is_text(cells):
        return not pc.any(pc.match_substring_regex(cells, r"[.,]|[0-9][eE]|[\[(]|[0-9]{16}")).as_py()
    return cells.dtype.kind in "biu" if isinstance(cells, np.ndarray) else pa.types.is_integer(cells.type)
