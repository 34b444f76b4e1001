"""`RowTable`, a table's numbers on their way from a file to episodes."""

from dataclasses import dataclass

import numpy as np

from rrl.data import row_blocks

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

    def any_of(self, *names: str) -> np.ndarray:
        """`[N]`: whether any of these flags is set, of those that the table has."""
        return np.logical_or.reduce(
            [np.zeros(len(self), bool), *(self.arrays[it] for it in names if it in self.arrays)]
        )

    def last_rows(self) -> np.ndarray:
        """`[N]`: the rows after which the next row may belong to another episode."""
        last = self.any_of(*END_FLAGS, "break", "cut") | np.roll(self.any_of("start"), -1)
        last[-1] = True
        if (successors := self.arrays.get("next_observation")) is not None:
            for rows in row_blocks(successors[:-1]):
                following = self.arrays["observation"][1:][rows].astype(float)
                differs = np.abs(successors[:-1][rows] - following) > 2e-7 * np.abs(following)  # false for NaN
                last[rows] |= differs.reshape(len(differs), -1).any(1)
        return last

    def is_empty(self, name: str) -> np.ndarray:
        """`[N]`: the rows in which all of this array's entries are missing."""
        array = self.arrays[name]
        return np.isnan(array).reshape(len(array), -1).all(1) if has_nan(array) else np.zeros(len(array), dtype=bool)


def has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array.min()))


def usual_step(gaps: np.ndarray) -> float | None:
    """The median of the positive `gaps` between times, if there are any."""
    sample = gaps[:: 1 + len(gaps) // 100_000]
    positive = sample[sample > 0] if (sample > 0).any() else gaps[gaps > 0]
    return float(np.median(positive)) if len(positive) else None
