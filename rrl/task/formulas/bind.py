"""Ties a formula's names to the entries of arrays, and turns its comparisons of text into comparisons of numbers."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rrl.core import BOOLEAN_WORDS, format_names, normalize_name, warn
from rrl.task.formulas.syntax import BACKTICKS, COMPARISONS, Call, Chain, Formula, Name, Text, leaves


class Entry(NamedTuple):
    """One number of each step."""

    array: str  # `observation`, `action`, `reward`, or another name that the caller knows
    position: int  # in that array's flattened row
    labels: tuple[str, ...] = ()  # for a category, the text of each value from 0
    float32: bool = False


@dataclass(frozen=True)
class Read:
    entry: Entry
    shift: int


@dataclass(frozen=True)
class BoundFormula:
    key: str
    root: Any  # a float, `Read`, `Call` or `Chain`

    @property
    def reads(self) -> list[Read]:
        return list(dict.fromkeys(leaf for leaf in leaves(self.root) if isinstance(leaf, Read)))


def step_entries(
    array: str, size: int, columns: Sequence[str], categories: Mapping[int, tuple[str, ...]], float32: bool = True
) -> dict[str, list[Entry]]:
    """The `size` entries of the `observation` or the `action`, under that name and under their `columns`' names."""
    entries = [Entry(array, position, categories.get(position, ()), float32) for position in range(size)]
    named: dict[str, list[Entry]] = {}
    for column, entry in zip(columns, entries, strict=False):
        named.setdefault(column, []).append(entry)
    return dict.fromkeys(("obs", array) if array == "observation" else (array,), entries) | named


def find_column(formula: Formula, name: Name, columns: Collection[str]) -> str:
    """The column that `name` means. Letter case and separators may differ where that leaves only one."""
    if name.name in columns:
        return name.name
    alike = [column for column in columns if normalize_name(column) == normalize_name(name.name) != ""]
    if len(alike) == 1:
        return alike[0]
    lowered = {column.lower(): column for column in columns}
    nearest = alike or [lowered[it] for it in difflib.get_close_matches(name.name.lower(), lowered, 1, 0.5)]
    nearest = nearest or [column for column in columns if column.lower().startswith(name.name.lower())]
    if nearest:
        hint = f"Did you mean {nearest[0]}?" if nearest[0].isidentifier() else f"Did you mean `{nearest[0]}`?"
    else:
        hint = f"There are {format_names(list(columns))}. {BACKTICKS}"
    formula.refuse(f"there is no column {name.name[:80]}. {hint}", name.at)


def bind(formula: Formula, columns: Mapping[str, Sequence[Entry]]) -> BoundFormula:
    def read(name: Name) -> Read:
        entries = columns[find_column(formula, name, columns)]
        if not (len(entries) == 1 if name.index is None else name.index < len(entries)):
            choices = f"{name.name}[0] to {name.name}[{len(entries) - 1}]"
            formula.refuse(f"{name.name} has {len(entries):,} entries. Choose from {choices}.", name.at)
        return Read(entries[name.index or 0], name.shift)

    def is_text(node: Any) -> bool:
        return isinstance(node, Text) or (isinstance(node, Name) and bool(read(node).entry.labels))

    def number(node: Any) -> Any:
        if is_text(node):
            formula.refuse("this is text, which can only be compared with == or != to quoted text.", node.at)
        if isinstance(node, Name):
            return read(node)
        if isinstance(node, Call):
            return Call(node.function, tuple(map(number, node.arguments)))
        if isinstance(node, Chain) and node.operators[0] in COMPARISONS:
            return Chain(node.operators, compared(node))
        return Chain(node.operators, tuple(map(number, node.operands))) if isinstance(node, Chain) else node

    def compared(node: Chain) -> tuple[Any, ...]:
        if node.operators in (("==",), ("!=",)):
            column, text = sorted(node.operands, key=lambda side: isinstance(side, Text))
            if isinstance(column, Name) and isinstance(text, Text):
                return read(column), _code_of(text, read(column).entry, column.name, formula)
        sides = tuple(map(number, node.operands))
        if not any(isinstance(side, Read) and side.entry.float32 for side in sides):
            return sides
        with np.errstate(over="ignore"):  # numbers are rounded as the column was, so that a stored 0.1 equals 0.1
            return tuple(float(np.float32(side)) if isinstance(side, float) else side for side in sides)

    return BoundFormula(formula.key, number(formula.root))


def _code_of(text: Text, entry: Entry, column: str, formula: Formula) -> float:
    wanted, labels = text.value.strip().casefold(), [label.casefold() for label in entry.labels]
    if text.value in entry.labels:
        return float(entry.labels.index(text.value))
    if wanted in labels:
        return float(labels.index(wanted))
    if labels:
        warn(f"{formula.key}: {column} is never {text.value!r}. It holds {format_names(entry.labels)}.")
        return -1.0
    if wanted not in BOOLEAN_WORDS:
        formula.refuse(f"{column} holds numbers, so it cannot be compared with text.", text.at)
    return float(BOOLEAN_WORDS[wanted])
