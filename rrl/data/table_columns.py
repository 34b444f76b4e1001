"""What a policy keeps of the table that it learned from, so that it takes a raw reading as training did."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from rrl.core import MISSING_WORDS, category_key, format_names, normalize_name
from rrl.data.numbers import LEADING, has_decimal_commas, parse_numbers, why_no_number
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
    decimal_comma: bool = field(
        default=False, compare=False
    )  # whether the log had them, which settles a cell like 1,234

    def entries(self, observation_size: int, action_size: int) -> dict[str, list[Entry]]:
        """The names by which a formula reads a step's observation and action."""
        observation = step_entries("observation", observation_size, self.observation, self.categories)
        return observation | step_entries("action", action_size, self.action, self.action_categories)

    @cached_property
    def numeric_markers(self) -> list[float]:
        return [number for number in map(self._parse, self.markers) if number is not None and not math.isnan(number)]

    @cached_property
    def is_number(self) -> list[bool]:
        """By entry of the observation. Markers apply only to these, since a category's index may equal one."""
        return [entry not in self.categories for entry in range(len(self.observation))]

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
        return np.where(self.is_number, self.without_markers(numbers), numbers) if self.numeric_markers else numbers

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
        return np.reshape([self._parse(str(cell)) == 1 for cell in cells.ravel()], cells.shape)

    def with_action_texts(self, actions: np.ndarray) -> np.ndarray:
        """`[*batch, entries]` with each category as its text, in an object array if there is any."""
        if not self.action_categories:
            return actions
        named = actions.astype(object)
        for entry, labels in self.action_categories.items():
            named[..., entry] = np.array(labels, dtype=object)[actions[..., entry].astype(int)]
        return named

    def _number(self, cell: Any, entry: int, lenient: bool) -> float:
        labels, name = self.categories.get(entry), self.observation[entry]
        if not labels and isinstance(cell, Real):
            return float(cell)
        text = str(cell).strip().lower()
        if cell is None or text in (*MISSING_WORDS, "<na>") or (text in self.markers and isinstance(cell, str)):
            return math.nan
        if labels and category_key(text) in (keys := list(map(category_key, labels))):
            return keys.index(category_key(text))
        if labels and isinstance(cell, str) and lenient:
            return -1
        if labels and isinstance(cell, str):
            raise ValueError(f"{name} is {cell!r}, but training saw only {format_names(labels)}.")
        if (number := self._parse(text)) is None and not lenient:
            cause = why_no_number(text, self.decimal_comma) or "a number is needed. Pass None for no reading"
            raise ValueError(f"{name} is {cell!r}, but {cause}.")
        return math.nan if number is None else number

    def _parse(self, text: str) -> float | None:
        """As in training, where this cell alone shows its decimal mark, or the log's does."""
        cells = pa.array([text])
        has_point = "." in text and not re.match(LEADING + r"\.[0-9]{3}$", text)
        values, wrong = parse_numbers(cells, has_decimal_commas(cells) or (self.decimal_comma and not has_point))
        return None if wrong[0] else float(values[0])


def is_lost(age: Any, hold: int | None) -> Any:
    """The rule of `env.missing.hold`, for arrays in training and for tensors at deployment.

    An `age` is 1 for a fresh reading, 2 if it was held once, and 0 if the episode has had none.
    """
    return (age == 0) | (age > (hold or 0) + 1)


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
