"""Reads the columns that have a role into one array for each role."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.core import UserError, listing, require, warn
from rrl.data import GrowingArray, require_memory, row_blocks, storage_dtype
from rrl.data.readers import checks
from rrl.data.readers.tables.cells import Column, has_decimal_commas, holds_labels, is_text, trim_text
from rrl.data.readers.tables.columns import Roles, normalize_name
from rrl.data.readers.tables.files import ColumnChunk, TableFile

FRAMES = ("observation", "next_observation")
FLAGS = ("terminated", "truncated", "done", "start", "end")
PEAK = 2  # times the arrays, while the rows become episodes


class ColumnReader:
    """Beside the roles it keeps `file`, each row's file, and `blank`, the rows that hold an observation alone."""

    def __init__(self, source: Path, expected_rows: int) -> None:
        self.source, self.expected_rows, self.files = source, expected_rows, 0
        self.arrays: dict[str, GrowingArray] = defaultdict(GrowingArray)
        self.texts: dict[str, list[pa.Array]] = defaultdict(list)  # dictionary-coded, as they repeat
        self.features: list[str] = []  # the column of each entry of an observation
        self.decimal_comma = False  # in some file
        self.labelled: bool | None = None  # whether the actions are words
        self.whole = True  # whether they are written with no decimal mark

    def add(self, path: Path, file: TableFile, roles: Roles) -> None:
        used = list(dict.fromkeys(name for names in roles.values() for name in names))
        columns, row = dict[str, Column](), file.first_row
        for piece in file.read(used):
            piece = {name: _decoded(cells) for name, cells in piece.items()}
            if not (count := len(piece[roles["action"][0]])):
                continue
            if not columns:
                comma = any(has_decimal_commas(cells[:10_000]) for cells in piece.values())
                self.decimal_comma |= comma
                columns = {name: Column(str(path), name, comma) for name in used}
            piece, by_role = _aligned(path, piece, roles, columns)
            width = sum(cells[0].size if isinstance(cells, np.ndarray) else 1 for cells in piece.values())
            for rows in row_blocks(np.broadcast_to(0, (count, width))):
                for column in chain(*by_role.values()):
                    column.first_row = row + rows.start
                self._add_rows(path, {name: cells[rows] for name, cells in piece.items()}, by_role, file.typed_by_hand)
            row += count
        self.files += 1

    def result(self) -> dict[str, np.ndarray]:
        """`episode` numbers the ids as they first appear."""
        arrays = {role: growing.whole() for role, growing in self.arrays.items()}
        require("blank" in arrays and not arrays["blank"].all(), f"{self.source} has no row with an action.")
        for role, pieces in self.texts.items():
            coded = pa.chunked_array(pieces).unify_dictionaries().combine_chunks()
            arrays[role] = coded.indices.fill_null(0).to_numpy()
            if role == "action":
                labels = np.array(coded.dictionary.to_pylist())
                if odd := _odd_labels(labels.tolist()):
                    warn(f"Each of these counts as an action of its own: {listing(odd)}. Mend any that is a slip.")
                require_memory(self.source, labels.itemsize * len(coded))
                arrays[role] = labels[arrays[role]]
        if not self.labelled and self.whole:
            arrays["action"] = arrays["action"].astype(np.int64)
        if "time" in arrays and np.array_equal(small := arrays["time"].astype(np.float32), arrays["time"]):
            arrays["time"] = small  # sorting holds several copies
        self.arrays.clear()
        self.texts.clear()
        pa.default_memory_pool().release_unused()
        return arrays

    def _add_rows(self, path: Path, piece: ColumnChunk, roles: dict[str, list[Column]], may_be_empty: bool) -> None:
        actions = [piece[column.name] for column in roles["action"]]
        if self.labelled is None:
            self.labelled = len(actions) == 1 and holds_labels(actions[0])
        texts = {"action": trim_text(actions[0])} if self.labelled else {}
        if "episode" in roles:
            ids = [piece[column.name] for column in roles["episode"]]
            require(
                all(isinstance(it, pa.Array) and not it.type.num_fields for it in ids),
                f"{path} needs one episode id a row.",
            )
            texts["episode"] = pc.binary_join_element_wise(*map(trim_text, ids), "\n")
        values = {
            role: [(column.times if role == "time" else column.numbers)(piece[column.name]) for column in columns]
            for role, columns in roles.items()
            if role not in texts
        }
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
                raise UserError(
                    f"{roles[role][0].place(int(lacking.argmax()))} is empty. Fill it, or remove its episode."
                )
            self.texts[role].append(text.filter(kept).dictionary_encode())
        rows = {"blank": blank, "file": np.full(len(blank), self.files, np.min_scalar_type(self.files))}
        for role, parts in values.items():
            needed = kept if role == "observation" else kept & ~blank
            if role == "next_observation":  # nothing follows a true end
                ended = [values[flag][0].reshape(-1) == 1 for flag in ("terminated", "done") if flag in values]
                needed &= ~(
                    missing[role] & np.logical_or.reduce([blank, *(it for it in ended if len(it) == len(blank))])
                )
            rows[role] = _joined(role, [_checked(role, *pair, needed) for pair in zip(roles[role], parts, strict=True)])
        self.whole = self.whole and not self.labelled and all(map(_written_whole, actions))
        if not self.features:
            sizes = zip(roles["observation"], values["observation"], strict=True)
            self.features = [column.name for column, part in sizes for _ in range(part[0].size)]
            require_memory(self.source, PEAK * self.expected_rows * sum(array[:1].nbytes for array in rows.values()))
        require(
            not self.arrays or self.arrays.keys() == rows.keys(), f"{path} has other arrays than the files before it."
        )
        for role, array in rows.items():
            self.arrays[role].add(array if kept.all() else array[kept])


def _odd_labels(labels: list[str]) -> list[str]:
    """A spreadsheet's errors, and labels that differ only in case or punctuation."""
    alike = Counter(map(normalize_name, labels))
    return [
        label for label in labels if label[0] == "#" or (normalize_name(label) and alike[normalize_name(label)] > 1)
    ]


def _decoded(cells: Any) -> Any:
    return cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells


def _aligned(
    path: Path, piece: ColumnChunk, roles: Roles, columns: dict[str, Column]
) -> tuple[ColumnChunk, dict[str, list[Column]]]:
    """In an NPZ file, T+1 observations become T and their successors, and the rows after the ends become flags."""
    count = len(piece[roles["action"][0]])
    by_role = {role: [columns[name] for name in names] for role, names in roles.items()}
    for name in roles.get("end", ()):
        if len(piece[name]) < count and np.array_equal(np.asarray(piece[name])[-1:], [count]):
            piece[name] = pa.array(np.isin(np.arange(1, count + 1), piece[name]))
    if "next_observation" not in roles and all(len(piece[name]) == count + 1 for name in roles["observation"]):
        by_role["next_observation"] = [Column(str(path), f"{name}[1:]", False) for name in roles["observation"]]
        for name in roles["observation"]:
            piece[name], piece[f"{name}[1:]"] = piece[name][:-1], piece[name][1:]
    counts = [f"{name} {len(cells):,}" for name, cells in piece.items()]
    require(
        all(len(cells) == count for cells in piece.values()),
        f"{path} needs one row a step in every array that is used, but has {listing(counts)}.",
    )
    return piece, by_role


def _checked(role: str, column: Column, values: np.ndarray, needed: np.ndarray) -> np.ndarray:
    if role not in (*FRAMES, "action"):
        require(
            values.size == len(values),
            f"{column.file}: {column.name} has shape {values.shape}, but needs one value a step. "
            "Lay the episodes end to end, with an episode_id for each row.",
        )
        values = values.reshape(len(values))
    if role in FLAGS:  # people mark only the rows where it is so
        if (other := np.nan_to_num(values) != (values == 1)).any():
            row = int(other.argmax())
            raise UserError(f"{column.place(row)} is {values[row]:g}, but a flag must be 0 or 1, or true or false.")
        return values == 1
    unneeded = ~needed.reshape(-1, *[1] * (values.ndim - 1))
    checked = checks.finite(np.where(unneeded, 0, values) if unneeded.any() else values, lambda at: column.place(at[0]))
    return np.where(needed, checked, values) if role == "time" else checked


def _joined(role: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Several columns make one vector, and so does `[N, 1, D]` from a vector of one simulator."""
    if len(parts) == 1 and (role not in FRAMES or parts[0].ndim > 1) and parts[0].shape[1:-1] != (1,):
        return parts[0].astype(storage_dtype(parts[0].dtype), copy=False) if parts[0].ndim > 1 else parts[0]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], 1, dtype=np.float32)


def _written_whole(cells: Any) -> bool:
    if is_text(cells):
        return not pc.any(pc.match_substring_regex(cells, r"[.,]|[0-9][eE]|[\[(]|[0-9]{16}")).as_py()
    return cells.dtype.kind in "biu" if isinstance(cells, np.ndarray) else pa.types.is_integer(cells.type)
