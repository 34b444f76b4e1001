"""Reads the columns that have a role into one array for each role."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.core import UserError, format_names, require, warn
from rrl.data import GrowingArray, require_memory, row_blocks, storage_dtype
from rrl.data.readers import checks
from rrl.data.readers.tables.cells import Column, has_decimal_commas, holds_labels, is_text, trim_text
from rrl.data.readers.tables.columns import Roles, normalize_name
from rrl.data.readers.tables.files import ColumnChunk, TableFile

FRAMES = ("observation", "next_observation")
FLAGS = ("terminated", "truncated", "done", "start", "end")
PEAK = 2  # peak memory while the rows are turned into episodes, as a multiple of the arrays' size


class ColumnReader:
    """Builds an array for each role, plus `file` (each row's file) and `blank` (rows with only an observation)."""

    def __init__(self, source: Path, expected_rows: int) -> None:
        self.source, self.expected_rows, self.files = source, expected_rows, 0
        self.arrays: dict[str, GrowingArray] = defaultdict(GrowingArray)
        self.texts: dict[str, list[pa.Array]] = defaultdict(list)  # dictionary-encoded, because they repeat
        self.features: list[str] = []  # the column of each entry of an observation
        self.decimal_comma = False  # whether any file has decimal commas
        self.labelled: bool | None = None  # whether the actions are words
        self.integer_actions = True  # whether all actions are written as integers

    def add(self, path: Path, file: TableFile, roles: Roles) -> None:
        used = list(dict.fromkeys(name for names in roles.values() for name in names))
        columns, row = dict[str, Column](), file.first_row
        for chunk in file.read(used):
            chunk = {name: _decoded(cells) for name, cells in chunk.items()}
            if not (count := len(chunk[roles["action"][0]])):
                continue
            if not columns:
                comma = any(has_decimal_commas(cells[:10_000]) for cells in chunk.values())
                self.decimal_comma |= comma
                columns = {name: Column(str(path), name, comma) for name in used}
            by_role = _align(path, chunk, roles, columns)
            width = sum(cells[0].size if isinstance(cells, np.ndarray) else 1 for cells in chunk.values())
            for rows in row_blocks(np.broadcast_to(0, (count, width))):
                for column in chain(*by_role.values()):
                    column.first_row = row + rows.start
                self._add_rows(path, {name: cells[rows] for name, cells in chunk.items()}, by_role, file.typed_by_hand)
            row += count
        self.files += 1

    def result(self) -> dict[str, np.ndarray]:
        """The finished arrays. In `episode`, the ids are replaced by numbers in order of first appearance."""
        arrays = {role: growing.to_array() for role, growing in self.arrays.items()}
        require("blank" in arrays and not arrays["blank"].all(), f"{self.source} has no row with an action.")
        for role, chunks in self.texts.items():
            coded = pa.chunked_array(chunks).unify_dictionaries().combine_chunks()
            arrays[role] = coded.indices.fill_null(0).to_numpy()
            if role == "action":
                labels = np.array(coded.dictionary.to_pylist())
                if suspect := _suspect_labels(labels.tolist()):
                    warn(f"Each of these counts as a separate action: {format_names(suspect)}. Fix any typos.")
                require_memory(self.source, labels.itemsize * len(coded))
                arrays[role] = labels[arrays[role]]
        if not self.labelled and self.integer_actions:
            arrays["action"] = arrays["action"].astype(np.int64)
        if "time" in arrays and np.array_equal(small := arrays["time"].astype(np.float32), arrays["time"]):
            arrays["time"] = small  # sorting holds several copies
        self.arrays.clear()
        self.texts.clear()
        pa.default_memory_pool().release_unused()
        return arrays

    def _add_rows(self, path: Path, chunk: ColumnChunk, roles: dict[str, list[Column]], may_be_empty: bool) -> None:
        actions = [chunk[column.name] for column in roles["action"]]
        if self.labelled is None:
            self.labelled = len(actions) == 1 and holds_labels(actions[0])
        texts = {"action": trim_text(actions[0])} if self.labelled else {}
        if "episode" in roles:
            ids = [chunk[column.name] for column in roles["episode"]]
            if not all(isinstance(cells, pa.Array) and not cells.type.num_fields for cells in ids):
                raise UserError(f"{path} needs one episode id a row.")
            texts["episode"] = pc.binary_join_element_wise(*map(trim_text, ids), "\n")
        parsers = {role: Column.times if role == "time" else Column.numbers for role in roles if role not in texts}
        values = {role: [parsers[role](column, chunk[column.name]) for column in roles[role]] for role in parsers}
        missing = {role: text.is_null().to_numpy(False) for role, text in texts.items()}
        for role, parts in values.items():
            missing[role] = np.logical_and.reduce([np.isnan(part).reshape(len(part), -1).all(1) for part in parts])
        kept = ~np.logical_and.reduce(list(missing.values())) | (not may_be_empty)
        if not kept.any():
            return
        blank = missing["action"] & ~missing["observation"]
        if "reward" in values:
            blank &= ~np.nan_to_num(values["reward"][0]).reshape(len(blank), -1).any(1)

        for role, text in texts.items():
            if (lacking := missing[role] & kept & ~(blank & (role == "action"))).any():
                place = roles[role][0].place(int(lacking.argmax()))
                raise UserError(f"{place} is empty. Fill it, or remove its episode.")
            self.texts[role].append(text.filter(kept).dictionary_encode())
        rows = {"blank": blank, "file": np.full(len(blank), self.files, np.min_scalar_type(self.files))}
        for role, parts in values.items():
            needed = kept if role == "observation" else kept & ~blank
            if role == "next_observation":  # may be empty after a termination
                ended = [values[flag][0].reshape(-1) == 1 for flag in ("terminated", "done") if flag in values]
                optional = np.logical_or.reduce([blank, *(flag for flag in ended if len(flag) == len(blank))])
                needed &= ~(missing[role] & optional)
            rows[role] = _joined(role, [_checked(role, *pair, needed) for pair in zip(roles[role], parts, strict=True)])
        self.integer_actions = self.integer_actions and not self.labelled and all(map(_is_integer, actions))
        if not self.features:
            sizes = zip(roles["observation"], values["observation"], strict=True)
            self.features = [column.name for column, part in sizes for _ in range(part[0].size)]
            require_memory(self.source, PEAK * self.expected_rows * sum(array[:1].nbytes for array in rows.values()))
        if self.arrays and self.arrays.keys() != rows.keys():
            raise UserError(f"{path} has other arrays than the files before it.")
        for role, array in rows.items():
            self.arrays[role].add(array if kept.all() else array[kept])


def _suspect_labels(labels: list[str]) -> list[str]:
    """Likely typos: spreadsheet errors such as #REF!, and labels that differ only in case or punctuation."""
    counts = Counter(filter(None, map(normalize_name, labels)))
    return [label for label in labels if label[0] == "#" or counts[normalize_name(label)] > 1]


def _decoded(cells: Any) -> Any:
    return cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells


def _align(path: Path, chunk: ColumnChunk, roles: Roles, columns: dict[str, Column]) -> dict[str, list[Column]]:
    """Makes NPZ arrays T rows long in place: T+1 observations become current and next, and end offsets become flags."""
    count = len(chunk[roles["action"][0]])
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


def _checked(role: str, column: Column, values: np.ndarray, needed: np.ndarray) -> np.ndarray:
    if role not in (*FRAMES, "action"):
        if values.size != len(values):
            problem = f"{column.file}: {column.name} has shape {values.shape}, but needs one value a step"
            raise UserError(f"{problem}. Concatenate the episodes, with an episode_id for each row.")
        values = values.reshape(len(values))
    if role in FLAGS:  # an empty cell is false, because people often mark only the true rows
        if (other := np.nan_to_num(values) != (values == 1)).any():
            row = int(other.argmax())
            raise UserError(f"{column.place(row)} is {values[row]:g}, but a flag must be 0 or 1, or true or false.")
        return values == 1
    unneeded = ~needed.reshape(-1, *[1] * (values.ndim - 1))
    checked = checks.finite(np.where(unneeded, 0, values) if unneeded.any() else values, lambda at: column.place(at[0]))
    return np.where(needed, checked, values) if role == "time" else checked


def _joined(role: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join several columns into `[N, D]`. Also flattens the `[N, 1, D]` that a vector env with one simulator logs."""
    if len(parts) == 1 and (role not in FRAMES or parts[0].ndim > 1) and parts[0].shape[1:-1] != (1,):
        return parts[0].astype(storage_dtype(parts[0].dtype), copy=False) if parts[0].ndim > 1 else parts[0]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32)


def _is_integer(cells: Any) -> bool:
    if is_text(cells):
        return not pc.any(pc.match_substring_regex(cells, r"[.,]|[0-9][eE]|[\[(]|[0-9]{16}")).as_py()
    return cells.dtype.kind in "biu" if isinstance(cells, np.ndarray) else pa.types.is_integer(cells.type)
