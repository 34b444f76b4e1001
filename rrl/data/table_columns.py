"""What a policy keeps of the table that it learned from, so that it takes a raw reading as training did."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rrl.core import BOOLEAN_WORDS, MISSING_WORDS, format_names, normalize_name
from rrl.task.formulas import Entry, step_entries


@dataclass(frozen=True)
class TableColumns:
    """Empty for data that is no table. A column that holds a vector is named once for each of its entries."""

    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    mask: tuple[str, ...] = ()
    categories: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by entry; a value is its text's index
    action_categories: dict[int, tuple[str, ...]] = field(default_factory=dict)
    hold: int | None = None
    markers: tuple[str, ...] = ()  # in lower case
    typical: tuple[float, ...] = ()  # with `hold`: stands in for an entry that has had no reading yet
    period: float | None = None  # of a step, in seconds, if the log has dates or `env.period`

    def entries(self, observation_size: int, action_size: int) -> dict[str, list[Entry]]:
        """The names by which a formula reads a step's observation and action."""
        observation = step_entries("observation", observation_size, self.observation, self.categories)
        return observation | step_entries("action", action_size, self.action, self.action_categories)

    @cached_property
    def numeric_markers(self) -> list[float]:
        return [number for number in map(_as_number, self.markers) if number is not None]

    def from_names(self, reading: Any, needed: list[int], lenient: bool) -> np.ndarray:
        """`[*batch, D]` from a dict by column name. Entries that are not `needed` may be absent, and become 0."""
        used = {self.observation[entry] for entry in needed}
        columns = {
            name: _lookup(reading, name, size) for name, size in Counter(self.observation).items() if name in used
        }
        shapes = {name: values.shape[:-1] for name, values in columns.items()}
        if len(set(shapes.values())) > 1:
            raise ValueError(f"The observation's columns have different batch shapes: {shapes}.")
        cells = np.zeros((*next(iter(shapes.values())), len(self.observation)), dtype=object)
        for name, values in columns.items():
            cells[..., [entry for entry, own in enumerate(self.observation) if own == name]] = values
        return self.from_cells(cells, needed, lenient)

    def from_cells(self, cells: np.ndarray, needed: list[int], lenient: bool) -> np.ndarray:
        """`[*batch, D]` numbers from cells that may be text or None. A missing reading becomes NaN.

        If it is `lenient`, so does any other text in a column of numbers, and an unknown category becomes -1.
        """
        if cells.dtype.kind in "biuf":
            numbers = cells.astype(np.float64)
        else:
            numbers = np.zeros(cells.shape)
            for entry in needed:
                column = [self._number(cell, entry, lenient) for cell in cells[..., entry].ravel()]
                numbers[..., entry] = np.reshape(column, cells.shape[:-1])
        return self.without_markers(numbers)

    def without_markers(self, values: np.ndarray) -> np.ndarray:
        """Numeric markers become NaN. They are compared in float32, in which a file may have stored them."""
        if not self.numeric_markers:
            return values
        with np.errstate(over="ignore"):
            marked = np.isin(values.astype(np.float32), np.array(self.numeric_markers, np.float32))
        return np.where(marked, np.nan, values) if marked.any() else values

    def mask_in(self, reading: Any) -> np.ndarray | None:
        """`[*batch, mask_size]`, if a dict by column name has the mask's columns."""
        given = {normalize_name(str(key)) for key in reading.keys()}  # noqa: SIM118, as a pandas row iterates its values
        if not self.mask or given.isdisjoint(map(normalize_name, self.mask)):
            return None
        cells = np.concatenate([_lookup(reading, name, size) for name, size in Counter(self.mask).items()], -1)
        return np.reshape([_as_number(str(cell).strip().lower()) == 1 for cell in cells.ravel()], cells.shape)

    def with_action_texts(self, actions: np.ndarray) -> np.ndarray:
        """`[*batch, entries]` with each category as its text, in an object array if there is any."""
        if not self.action_categories:
            return actions
        named = actions.astype(object)
        for entry, labels in self.action_categories.items():
            named[..., entry] = np.array(labels, dtype=object)[actions[..., entry].astype(int)]
        return named

    def _number(self, cell: Any, entry: int, lenient: bool) -> float:
        text, labels = str(cell).strip().lower(), self.categories.get(entry)
        if cell is None or text in (*MISSING_WORDS, "<na>", *self.markers):
            return math.nan
        if labels and text in (lowered := [label.lower() for label in labels]):
            return lowered.index(text)
        if labels and isinstance(cell, str) and lenient:
            return -1
        if labels and isinstance(cell, str):
            raise ValueError(f"{self.observation[entry]} is {cell!r}, but training saw only {format_names(labels)}.")
        if (number := _as_number(text)) is None and text != "none" and not lenient:
            raise ValueError(
                f"{self.observation[entry]} is {cell!r}, where a number is needed. Pass None for no reading."
            )
        return math.nan if number is None else number


def _as_number(text: str) -> float | None:
    try:
        return float(BOOLEAN_WORDS.get(text, text).replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None


def _lookup(reading: Mapping[Any, Any], name: str, size: int) -> np.ndarray:
    """The cells `[*batch, size]` of one column."""
    keys = list(reading.keys())
    found = [name] if name in keys else [key for key in keys if normalize_name(str(key)) == normalize_name(name)]
    if len(found) != 1:
        raise ValueError(f"The observation needs one column {name}, but has {format_names(list(map(str, keys)))}.")
    cells = np.array(reading[found[0]], dtype=object)
    if size == 1:
        return cells[..., None]
    if cells.shape[-1:] != (size,):
        raise ValueError(f"The column {name} has shape {cells.shape}, which must end in {size}.")
    return cells
