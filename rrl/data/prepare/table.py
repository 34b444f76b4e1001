"""`RowTable`, a table's numbers on their way from a file to episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rrl.data import narrowed, row_blocks

END_FLAGS = ("terminated", "truncated", "done", "end")
FLAGS = (*END_FLAGS, "start")
LONG_GAP = 5  # a hole in the time column of more than this many usual steps cuts the episode


@dataclass
class RowTable:
    """Each array has N rows. A missing reading is NaN, and a category is its number.

    There is an array for each role that has columns, and one named `column NAME` for each column that a formula reads.
    `file` and `row` say where each row came from. Ordering the rows adds `cut`, which marks the rows that a gap
    follows, and `break`, which marks the episode ends that ids, times or files show, if they show any.
    """

    arrays: dict[str, np.ndarray]
    names: dict[str, list[str]]  # by array, the column of each entry of a row
    files: list[str]
    dated: bool = False  # whether `time` holds seconds since 1970

    def __len__(self) -> int:
        return len(self.arrays["row"])

    @property
    def readings(self) -> list[str]:
        """The arrays in which an earlier value may stand in for a missing one."""
        return [name for name in self.arrays if name in ("observation", "action") or name.startswith("column ")]

    def place(self, index: int) -> str:
        return f"{self.files[self.arrays['file'][index]]}, row {self.arrays['row'][index]}"

    def take(self, rows: np.ndarray) -> None:
        """Keep these rows, one array at a time, so that only one is held twice."""
        for name in self.arrays:
            self.arrays[name] = self.arrays[name][rows]

    def pop_frames(self, role: str) -> Any:
        """The `role`'s array, or None. If images lie beside it, as `ROLE:NUMBER`, it is a dict by column name."""
        joined, names = self.arrays.pop(role, None), self.names["observation"]
        images = [key for key in self.arrays if key.startswith(f"{role}:")]
        if joined is None or not images:
            return joined
        parts = {self.names[key.removeprefix("next_")][0]: self.arrays.pop(key) for key in images}
        return parts | {it: joined[:, names.index(it) :][:, : names.count(it)] for it in dict.fromkeys(names)}

    def any_of(self, *names: str) -> np.ndarray:
        """`[N]`: whether any of these flags is set, of those that the table has."""
        flags = (self.arrays[it] for it in names if it in self.arrays)
        return np.logical_or.reduce([np.zeros(len(self), bool), *flags])

    def last_rows(self) -> np.ndarray:
        """`[N]`: the rows after which the next row may belong to another episode."""
        last = self.any_of(*END_FLAGS, "break", "cut") | np.roll(self.any_of("start"), -1)
        last[-1] = True
        if (successors := self.arrays.get("next_observation")) is not None:
            for rows in row_blocks(successors[:-1]):
                last[rows] |= differ(successors[:-1][rows], self.arrays["observation"][1:][rows])
        return last

    def is_empty(self, name: str) -> np.ndarray:
        """`[N]`: the rows in which all of this array's entries are missing."""
        array = self.arrays[name]
        return np.isnan(array).reshape(len(array), -1).all(1) if has_nan(array) else np.zeros(len(array), dtype=bool)


def differ(successors: np.ndarray, following: np.ndarray) -> np.ndarray:
    """`[N]`, and false for NaN. One of the two may have been rounded to float32, unless that would blur them."""
    tolerance = 1e-12 if narrowed(following).dtype == np.float64 else 2e-7
    differs = np.abs(successors - following.astype(float)) > tolerance * np.abs(following, dtype=float)
    return differs.reshape(len(differs), -1).any(1)


def has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array.min()))


def usual_step(gaps: np.ndarray) -> float | None:
    """The median of the positive `gaps` between times, if there are any."""
    sample = gaps[:: 1 + len(gaps) // 100_000]
    positive = sample[sample > 0] if (sample > 0).any() else gaps[gaps > 0]
    return float(np.median(positive)) if len(positive) else None
