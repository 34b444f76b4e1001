"""Parses a column's cells, typed by hand or written by a program, into an array. An empty cell becomes NaN."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.core import (
    BOOLEAN_WORDS,
    MISSING_WORDS,
    UserError,
    category_key,
    collecting_warnings,
    format_names,
    require,
    warn,
)
from rrl.data.numbers import (
    DECIMAL_COMMA,
    LEADING,
    NUMBER,
    has_decimal_commas,
    matches,
    parse_numbers,
    tidied,
    why_no_number,
)

MISSING = [*MISSING_WORDS, "none"]
VECTOR = r"^\s*(array\(|tensor\(|\[|\((?![0-9]+,[0-9]+\)).*,)"  # (2.5) and (2,5) may be an accounting-style -2.5
AROUND_NUMBERS = r"array|tensor|dtype=[\w.]+|shape=\([^)]*\)|np\.\w+\(|[\[\]()]"
AMOUNT = r"^[-+$€£]?\s*[0-9]+[.,][0-9]|^[-+]?[0-9]+\s*[%°]"  # such as 21.5 °C
SAMPLE_CELLS = 100_000  # a column's kind is judged by this many of its first cells
MIN_LABEL_SHARE = 0.1  # a column holds labels if at least this share of its cells are not numbers


def is_text(cells: Any) -> bool:
    return isinstance(cells, pa.Array) and cells.type in (pa.string(), pa.large_string())


def uses_decimal_commas(*columns: Any) -> bool:
    return any(is_text(cells) and has_decimal_commas(cells[:10_000]) for cells in columns)


def trim_text(cells: pa.Array) -> pa.Array:
    """As text, with null for an empty cell."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def holds_labels(cells: Any) -> bool:
    """Whether it is a column of words, and not one of numbers with a few typos."""
    if not is_text(cells):
        return False
    values = tidied(trim_text(cells).drop_null())
    others = values.filter(
        pc.invert(matches(values, f"{NUMBER}|{DECIMAL_COMMA}|^#|" + r"^(array\(|tensor\(|\[|\(.*,)"))
    )
    words = without_markers(others, MISSING).drop_null()
    return len(others) >= MIN_LABEL_SHARE * len(values) and len(words) > 0 and not _are_amounts(words, words)


def holds_categories(cells: Any) -> bool:
    """Whether most of its cells are words, and not all of those are Booleans."""
    if not is_text(cells):
        return False
    values = tidied(without_markers(cells[:SAMPLE_CELLS], MISSING).drop_null())
    words = values.filter(pc.invert(matches(values, rf"{NUMBER}|{DECIMAL_COMMA}|^(array\(|tensor\(|[\[(#])|{AMOUNT}")))
    is_flag = set(pc.unique(words).to_pylist()) <= BOOLEAN_WORDS.keys()
    return 2 * len(words) > len(values) and not is_flag and not _are_amounts(values, words)


def _are_amounts(values: pa.Array, words: pa.Array) -> bool:
    """A mostly dead sensor has far more different `values` than status `words`, and so has one that adds its unit."""
    return len(pc.unique(values)) > 5 * len(
        pc.unique(pc.replace_substring_regex(pc.unique(words), r"^[-+]?[0-9.,]+", ""))
    )


def _has_thousands_dots(cells: pa.Array) -> bool:
    """As in 999 and 1.000: a program that writes 1.000 for one would also write 999.000."""
    text = trim_text(cells[:SAMPLE_CELLS]).drop_null()
    dotted = text.filter(pc.match_substring(text, "."))
    is_grouped = 2 < len(dotted) < len(text) and not matches(dotted, LEADING + r"\.[0-9]{3}$").false_count
    return bool(is_grouped and pc.ends_with(dotted, "0").true_count and matches(text, "^-?[0-9]{3}$").true_count)


def without_markers(cells: Any, markers: Sequence[str]) -> Any:
    """Text cells that are one of the lower-case `markers` become null."""
    if not (markers and is_text(cells)):
        return cells
    is_marked = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(markers, cells.type))
    return pc.if_else(is_marked, None, cells)


class Categories:
    """Numbers a column's texts as they appear, over all chunks and files."""

    def __init__(self, exact: bool) -> None:
        """Unless they are `exact`, texts that differ only in case are one category, and words like n/a are missing."""
        self.exact, self.codes, self.labels = exact, dict[str, int](), list[str]()

    def numbers(self, cells: Any) -> np.ndarray:
        """`[N]` codes, with NaN for a missing cell."""
        coded = trim_text(cells).dictionary_encode()
        codes = [self._code(label) for label in coded.dictionary.to_pylist()]
        return np.array([*codes, np.nan])[coded.indices.fill_null(len(codes)).to_numpy()]

    def in_order(self) -> tuple[tuple[str, ...], np.ndarray]:
        """The sorted labels, and the position among them of each code."""
        labels = tuple(sorted(self.labels, key=None if self.exact else str.lower))
        places = {label: place for place, label in enumerate(labels)}
        return labels, np.array([places[label] for label in self.labels])

    def _code(self, label: str) -> float:
        key = label if self.exact else category_key(label)
        if key in MISSING_WORDS and not self.exact:
            return np.nan
        if key not in self.codes:
            self.codes[key] = len(self.labels)
            self.labels.append(label)
        return self.codes[key]


@dataclass
class Column:
    """Parses one column, chunk by chunk. The first non-empty cell sets the shape for all the others."""

    file: str
    name: str
    decimal_comma: bool
    first_row: int = 0  # of the current chunk
    shape: tuple[int, ...] | None = None  # of a cell
    row_numbers: np.ndarray | None = None  # in the file, if its rows are not the table's
    not_numbers: set[str] = field(default_factory=set)  # the texts that `rrl inspect` has warned of

    def place(self, row: int) -> str:
        number = self.first_row + row if self.row_numbers is None else self.row_numbers[self.first_row + row]
        return f"{self.file}, row {number}, column {self.name},"

    def numbers(self, cells: Any) -> np.ndarray:
        """The cells as numbers `[N, *shape]`."""
        if isinstance(cells, np.ndarray):
            if cells.dtype.kind not in "biuf":
                self._refuse_type(cells.dtype)
            return cells
        if self.shape is None:
            self.shape = _shape(cells, self.place(0))
            has_dots = self.shape == () and is_text(cells) and _has_thousands_dots(cells)
            require(not has_dots, f"{self.file}: the dots in {self.name} may separate thousands. Leave them out.")
        if not self.shape:
            return self._scalars(cells, np.arange(len(cells)))
        lists, size = self._split(cells) if is_text(cells) else cells, int(np.prod(self.shape))
        entries, rows = lists, np.arange(len(cells))
        while entries.type.num_fields:
            entries, rows = pc.list_flatten(entries), rows[pc.list_parent_indices(entries).to_numpy()]
        values, counts = self._scalars(entries, rows, within_cell=True), np.bincount(rows, minlength=len(cells))
        if (uneven := (counts != size) & (counts != 0)).any():
            row = int(uneven.argmax())
            raise UserError(f"{self.place(row)} has {counts[row]} numbers, but the first row has {size}. Fix the cell.")
        if not counts.all():
            values, given = np.full((len(cells), size), np.nan), values
            values[counts > 0] = given.reshape(-1, size)
        return values.reshape(-1, *self.shape)

    def _split(self, cells: pa.Array) -> pa.Array:
        """Split each vector, written as JSON or as Python or NumPy prints it, into a list of strings."""
        text = pc.ascii_trim(cells, "[]() ")
        if len(self.shape or ()) > 1 or pc.any(pc.match_substring(text, "(")).as_py():
            text = pc.replace_substring_regex(cells, AROUND_NUMBERS, " ")
        return pc.ascii_split_whitespace(without_markers(trim_text(pc.replace_substring(text, ",", " ")), MISSING))

    def _scalars(self, cells: pa.Array, rows: np.ndarray, within_cell: bool = False) -> np.ndarray:
        """`rows` says which row each of the `cells` is from."""
        if not is_text(cells):
            if pa.types.is_temporal(cells.type) or "binary" in str(cells.type):
                self._refuse_type(cells.type)
            return cells.cast(pa.float32() if cells.type == pa.float32() else pa.float64(), safe=False).to_numpy(False)
        values, wrong = parse_numbers(cells, self.decimal_comma and not within_cell)
        if not wrong.any():
            return values
        first, remedy = cells[int(wrong.argmax())].as_py(), "list it in env.missing.markers and set env.missing.hold"
        cause = why_no_number(first, self.decimal_comma)
        is_marker = collecting_warnings() and not (cause and wrong.mean() > MIN_LABEL_SHARE)
        cause = cause or f"a number is needed. If it means no reading, {remedy}"
        require(is_marker, f"{self.place(int(rows[wrong.argmax()]))} has {first[:40]!r}, but {cause}.")
        if new := set(pc.unique(cells.filter(wrong)).to_pylist()) - self.not_numbers:
            self.not_numbers |= new
            warn(f"{self.name} has {format_names(sorted(new))}, where {cause}.")
        return values

    def _refuse_type(self, kind: object) -> NoReturn:
        raise UserError(f"{self.file}: {self.name} holds {kind}, and not numbers. Leave it out with env.columns.")


def _shape(cells: pa.Array, place: str) -> tuple[int, ...] | None:
    """The shape of the first non-empty cell, or None if all are empty."""
    filled = without_markers(cells, MISSING).drop_null()
    if not len(filled):
        return None
    first = filled[0].as_py()
    if not isinstance(first, str):
        return np.shape(first)
    if not re.match(VECTOR, first):
        return ()
    if re.search("[0-9],[0-9]", first) and re.search(r"[0-9][\s;]+[-0-9]", first):
        raise UserError(f"{place} has {first[:40]!r}, but a vector's numbers need decimal points.")
    depths = accumulate(1 if mark == "[" else -1 for mark in re.findall(r"[\[\]]", first))
    lists_per_depth = Counter(depth for before, depth in pairwise([0, *depths]) if depth > before)
    counts = [*(lists_per_depth.values() or [1]), len(re.sub(f"{AROUND_NUMBERS}|,", " ", first).split())]
    return tuple(max(1, inner // outer) for outer, inner in pairwise(counts))
