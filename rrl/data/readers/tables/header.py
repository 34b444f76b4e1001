"""Finds the header among the first rows of a text file or a sheet, and the row at which the data begins."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice, product, takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from rrl.config import as_list
from rrl.core import format_names, require, warn
from rrl.data.numbers import DECIMAL_COMMA, NUMBER, WORDS
from rrl.data.readers.tables.columns import count_known

HEAD_ROWS, UNIT_ROWS = 100, 3  # a header must be among the first; so many rows of units may follow it
LONGEST_UNIT = 20  # characters
VALUE = re.compile(rf"{NUMBER}|{DECIMAL_COMMA}|[0-9]+[-/.:][0-9a-z]+[-/.: ]+[0-9]", re.I)


class Header(NamedTuple):
    score: tuple[int, ...]  # starts with the count of mapped or conventional names
    row: int
    names: list[str]


def find_header(rows: Sequence[list[str]], mapping: Mapping[str, Any]) -> Header:
    """The row with the most known names. A title has words too, but it is not as wide as the rows of data."""
    width, found = len(next((row for row in reversed(rows) if any(row)), ())), []
    for number, cells in enumerate(rows):
        words = [cell for cell in cells if re.search(r"[^\W\d_]", cell) and not VALUE.match(cell)]
        score = count_known(words, mapping), len(cells) >= width, min(len(words), width), -abs(len(cells) - width)
        found.append(Header((*score, any(cells)), number, cells))
    return max(found, key=lambda it: it.score)


def columns_and_start(
    path: object, rows: Sequence[list[str]], header: Header, mapping: Mapping[str, Any], lenient: bool
) -> tuple[list[str], int]:
    """With no header the columns go by letter or by number. Unless it is `lenient`, `mapping` must show that."""
    filled, after = [cell for cell in header.names if cell], rows[header.row + 1 :]
    if 2 * sum(bool(VALUE.match(it)) for it in filled) <= len(filled) or filled == list(map(str, range(len(filled)))):
        numeric = [
            at for at, cell in enumerate(next(filter(any, after[UNIT_ROWS:] or after[::-1]), ())) if VALUE.match(cell)
        ]
        is_units = (_holds_units([row[at] for at in numeric if at < len(row)]) for row in after[:UNIT_ROWS])
        return header.names, header.row + 1 + len(list(takewhile(bool, is_units)))
    letters = chain.from_iterable(product(ascii_uppercase, repeat=size) for size in (1, 2, 3))
    by_letter, by_number = (
        list(map("".join, islice(letters, len(header.names)))),
        list(map(str, range(len(header.names)))),
    )
    action = set(map(str, as_list(mapping.get("tag") or mapping.get("action"))))
    if not (names := next((it for it in (by_letter, by_number) if action and action <= set(it)), None)):
        problem = f"{path} has no header: row {header.row + 1} holds values ({format_names(filled, 3)})"
        require(
            lenient,
            message := f"{problem}. Add a row of names, or map the columns by letter, as in env.columns.action=B.",
        )
        warn(message)
    return names or by_letter, 0


def _holds_units(cells: list[str]) -> bool:
    """Of the `cells` that stand above numbers. A quantity with no unit may have a 1 there."""
    words = [cell for cell in cells if cell.lower() not in (*WORDS, "1") and len(cell) < LONGEST_UNIT]
    return any(re.match(r"[\[(]?[^\W\d]|[\[(]?[°%]", it) for it in words) and not any(map(VALUE.match, words))
