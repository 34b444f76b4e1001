"""Opens CSV files, JSON Lines and Excel workbooks as tables whose cells are all text."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any
from zipfile import ZipFile

import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions

from rrl.config import as_list, dotted
from rrl.core import UserError, format_names, require, warn
from rrl.data import require_memory
from rrl.data.readers.tables import files
from rrl.data.readers.tables.cells import DECIMAL_COMMA, NUMBER
from rrl.data.readers.tables.columns import count_known
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.registry import READERS

DELIMITERS = ",;\t|"
HEAD_ROWS = 100  # a header must be among these first rows
JSON_HEAD_ROWS = 1000  # a key must be in one of these first lines
CHUNK_CELLS = 1 << 17


def _header_score(cells: Sequence[str], mapping: Mapping[str, Any]) -> tuple[int, int, int]:
    """The header is the row with the most known names, and failing that with the most cells that start like a name."""
    named = [cell for cell in cells if re.search(r"[^\W\d_]", cell) and not _is_value(cell)]
    return count_known(named, mapping), len(named), len(cells)


def _is_value(cell: str) -> bool:
    return any(re.match(form, cell.strip()) for form in (NUMBER, DECIMAL_COMMA, r"[0-9]+[-/.:][0-9A-Za-z]+[-/.:][0-9]"))


def _names_without_header(
    path: Path, cells: Sequence[str], row: int, mapping: Mapping[str, Any], always: bool
) -> list[str]:
    """Nothing if `cells` are a header. Otherwise the columns go by letter, or by number if `mapping` does so.

    Unless that is `always` so, `mapping` must show that the user knows of it.
    """
    filled = [cell for cell in cells if cell]
    if 2 * sum(map(_is_value, filled)) <= len(filled) or filled == list(map(str, range(len(filled)))):
        return []
    letters = chain.from_iterable(product(ascii_uppercase, repeat=size) for size in (1, 2, 3))
    by_letter, by_number = list(map("".join, islice(letters, len(cells)))), list(map(str, range(len(cells))))
    for names in (by_letter, by_number):
        if (action := set(map(str, as_list(mapping.get("tag") or mapping.get("action"))))) and action <= set(names):
            return names
    problem = f"{path} has no header: row {row} holds values ({format_names(filled, 3)}), and no row holds names"
    remedy = "Add a row of names, or map the columns by letter, as in env.columns.action=B."
    require(always, f"{problem}. {remedy}")
    warn(f"{problem}. {remedy}")
    return by_letter


def _chunks(rows: Iterable[Sequence[str | None]], used: list[str]) -> Iterator[ColumnChunk]:
    """`rows` hold the cells of the `used` columns."""
    rows = iter(rows)
    while block := list(islice(rows, 1 + CHUNK_CELLS // len(used))):
        yield {name: pa.array(cells, pa.string()) for name, cells in zip(used, zip(*block, strict=True), strict=True)}


def open_csv(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Tries each delimiter on each of the first rows, and takes the one that is most like a header."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(iter(lambda: file.readline(files.BLOCK_BYTES), ""), HEAD_ROWS))
    require(any(line.strip() for line in lines), f"{path} is empty.")
    candidates = []
    for delimiter in DELIMITERS:
        split = [line[: csv.field_size_limit() - 1] for line in lines]
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in split]
        # A title has words too, but it is not as wide as the rows of data.
        scores = [(*_header_score(cells, mapping), number, cells) for number, cells in enumerate(rows)]
        width = len(next(filter(None, reversed(rows))) or ())
        candidates += [
            ((known, size >= width > 1, words, size), at, delimiter, it) for known, words, size, at, it in scores
        ]
    _, header, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    names = [cell.strip() for cell in cells]
    if by_place := _names_without_header(path, names, header + 1, mapping, always=False):
        names, header = by_place, -1
    body = [line for line in lines[header + 1 :] if line.strip()]
    if not body and len(lines) < HEAD_ROWS:
        return TableFile(names, 0, header + 2, lambda used: iter(()))
    if body and all(line.rstrip("\r\n").endswith(delimiter) and line.count(delimiter) == len(names) for line in body):
        names.append("")  # rows that end in a delimiter, below a header that does not

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        indices, done = [names.index(name) for name in used], 0
        # Arrow is fast, but stops at a row of another width. A Python callback for such rows would run on Arrow's
        # threads, which can abort the interpreter as it exits, so Python's own reader takes over from there.
        with suppress(pa.ArrowInvalid), _arrow_reader(path, delimiter, header + 1, len(names), indices) as reader:
            for batch in reader:
                done += len(batch)
                yield dict(zip(used, batch.columns, strict=True))
            return
        yield from _chunks(_uneven_rows(path, delimiter, header + 1, done, len(names), indices), used)

    records = sum(1 for _ in csv.reader((line[:1000] for line in body), delimiter=delimiter))
    return TableFile(names, path.stat().st_size * records // max(1, sum(map(len, body))), header + 2, read, True)


def _arrow_reader(path: Path, delimiter: str, skipped: int, width: int, indices: list[int]) -> Any:
    numbered, used = list(map(str, range(width))), list(map(str, indices))
    reading = ReadOptions(use_threads=False, block_size=files.BLOCK_BYTES, skip_rows=skipped, column_names=numbered)
    parsing = ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False)
    as_text = ConvertOptions(include_columns=used, null_values=[""], strings_can_be_null=True)
    as_text.column_types = dict.fromkeys(used, pa.string())
    return pa.csv.open_csv(path, reading, parsing, as_text)


def _uneven_rows(
    path: Path, delimiter: str, skipped: int, done: int, width: int, indices: list[int]
) -> Iterator[list[str | None]]:
    """The rows after the first `done`. An empty row may have any width."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = islice(csv.reader(islice(file, skipped, None), delimiter=delimiter), done, None)
        for number, cells in enumerate(rows, skipped + done + 1):
            if len(cells) != width and (text := delimiter.join(cells)).strip(f"{DELIMITERS} "):
                problem = f"{path}, row {number}, has {len(cells)} cells, but the header has {width}"
                remedy = f"Fix or remove the row, and put quotes around any cell with a {delimiter!r}."
                raise UserError(f"{problem}: {text[:60]!r}.\n{remedy}")
            yield [cells[index] or None if len(cells) == width else None for index in indices]


def open_json_lines(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """One object in each line. The keys of nested objects become columns with dotted names."""

    def objects() -> Iterator[dict[str, Any]]:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(files.BLOCK_BYTES), ""), 1):
                try:
                    yield dotted(json.loads(line) if line.strip() else {})
                except (json.JSONDecodeError, AttributeError, RecursionError) as error:
                    raise UserError(
                        f"{path}, row {number}, is not one JSON object. JSON Lines has one in each line."
                    ) from error

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        return _chunks(([_json_text(row.get(name)) for name in used] for row in objects()), used)

    names = list(dict.fromkeys(name for row in islice(objects(), JSON_HEAD_ROWS) for name in row))
    require(names, f"{path} is empty.")
    return TableFile(names, 0, 1, read, True)


def _json_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value)


def open_workbook(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Reads the sheet whose header has the most known names. A formula's cell gives the value that Excel saved."""
    with ZipFile(path) as archive:
        require_memory(path, sum(entry.file_size for entry in archive.infolist()))
    headers = {}
    with closing(_load_workbook(path)) as book:
        for sheet in book.worksheets:
            rows = [[(cell or "").strip() for cell in row] for row in islice(_sheet_rows(sheet), HEAD_ROWS)]
            scores = [_header_score([cell for cell in row if cell], mapping) for row in rows]
            if any(size for *_, size in scores):
                header = scores.index(max(scores))
                headers[sheet.title] = scores[header], header, rows[header]
    require(headers, f"{path} is empty.")
    title = max(headers, key=lambda title: headers[title][0])
    (known, *_), header, names = headers[title]
    if known and len(alike := [name for name, (score, *_) in headers.items() if score[0] == known]) > 1:
        raise UserError(
            f"{path} has several sheets with these columns: {format_names(alike)}. Save each as its own file."
        )
    if by_place := _names_without_header(path, names, header + 1, mapping, always=True):
        names, header = by_place, -1

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        indices = [names.index(name) for name in used]
        with closing(_load_workbook(path)) as book:
            rows = islice(_sheet_rows(book[title]), header + 1, None)
            yield from _chunks(([row[at] if at < len(row) else None for at in indices] for row in rows), used)

    return TableFile(names, 0, header + 2, read, True)


def _load_workbook(path: Path) -> Any:
    import openpyxl  # imported late because it is slow to load

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
        return openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)


def _sheet_rows(sheet: Any) -> Iterator[list[str | None]]:
    sheet.reset_dimensions()  # other programs often write a wrong size
    return ([None if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True))


for _open, _extensions in {
    open_csv: "csv tsv txt",
    open_json_lines: "jsonl ndjson json",
    open_workbook: "xlsx xlsm",
}.items():
    for _extension in _extensions.split():
        READERS.add(_extension, _open, __name__)
