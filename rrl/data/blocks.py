"""Keeps large arrays within memory: they are handled a block of rows at a time, and refused if they cannot fit."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from rrl.core import UserError

BLOCK_VALUES = 1 << 20
BLUR = 0.005  # of a column's larger changes: the largest error that float32 may add
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Table(Protocol):
    """An array, or an array-like object that reads its rows from a file when it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


def row_blocks(table: Table) -> Iterator[slice]:
    count, rows = table.shape[0], max(1, BLOCK_VALUES // max(1, math.prod(table.shape[1:])))
    return (slice(start, min(start + rows, count)) for start in range(0, count, rows))


def convert_rows(array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply the row-wise function `convert` block by block. If it changes nothing, return `array` without a copy."""
    sample = convert(array[:1])
    same_type = (sample.shape[1:], sample.dtype) == (array.shape[1:], array.dtype)
    if same_type and all(np.array_equal(convert(array[rows]), array[rows]) for rows in row_blocks(array)):
        return np.require(array, requirements=["C", "W"])
    result = np.empty((len(array), *sample.shape[1:]), sample.dtype)
    for rows in row_blocks(array):
        result[rows] = convert(array[rows])
    return result


def storage_dtype(dtype: np.dtype) -> np.dtype:
    """Training uses float32 observations, so a wider float would only waste memory."""
    return np.dtype(np.float32) if dtype.kind == "f" else dtype.newbyteorder("=")


def narrowed(rows: np.ndarray) -> np.ndarray:
    """`rows` in their `storage_dtype`, unless it is `[N, D]` and float32 would blur some column's changes.

    That is so for a meter's count or an absolute pressure, whose changes are tiny beside its level.
    """
    small = rows.astype(storage_dtype(rows.dtype), copy=False)
    if rows.ndim != 2 or rows.dtype.kind != "f" or rows.itemsize <= 4:
        return small
    stride = 1 + len(rows) * rows.shape[1] // 50_000
    now, later = rows[:-1:stride], rows[1::stride]
    changes = np.abs(later - now)
    changes = np.sort(np.where(changes > 1e-12 * np.abs(now), changes, np.inf), axis=0)  # NaN and none come last
    counts = np.isfinite(changes).sum(0)
    large = changes[(0.95 * counts).astype(int), range(len(counts))] if len(now) else 0  # but no jump between episodes
    return rows.astype(np.float64, copy=False) if (np.abs(now - small[:-1:stride]) > BLUR * large).any() else small


class GrowingArray:
    """An array that rows are appended to. It is resized in place, which avoids copying a large array."""

    def __init__(self) -> None:
        self.array, self.count = np.empty(0), 0

    def add(self, rows: np.ndarray) -> None:
        if not self.count:
            self.array = np.empty((0, *rows.shape[1:]), rows.dtype)
        if rows.shape[1:] != self.array.shape[1:]:
            raise ValueError(f"rows of shape {rows.shape[1:]} follow rows of shape {self.array.shape[1:]}")
        self.array = self.array.astype(np.result_type(self.array, rows), copy=False)
        start, self.count = self.count, self.count + len(rows)
        if self.count > len(self.array):
            self.array.resize((self.count + self.count // 16, *rows.shape[1:]), refcheck=False)
        self.array[start : self.count] = rows

    def to_array(self) -> np.ndarray:
        self.array.resize((self.count, *self.array.shape[1:]), refcheck=False)
        return self.array


def free_bytes() -> int:
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    limits, process = [psutil.virtual_memory().available, *([int(limit)] if limit.isdigit() else [])], psutil.Process()
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:  # as by ulimit -v
        limits.append(max(0, address_space - process.memory_info().vms))
    return min(limits)


def require_memory(source: Path | str, needed: float) -> None:
    if needed > (free := free_bytes()):
        problem = f"{source} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free"
        raise UserError(f"{problem}. Use fewer episodes or columns, or a larger machine.")
