"""Opens delimited text and JSON Lines as tables whose cells are all text."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import clevercsv
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions

from rrl.config import dotted
from rrl.core import UserError, require
from rrl.data.readers.tables import files
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.data.readers.tables.header import HEAD_ROWS, columns_and_start, find_header
from rrl.registry import READERS

DELIMITERS, ENCODINGS = ",;\t| ", {"utf_8": "utf_8_sig", "utf_16": "utf_16", "cp1252": "cp1252"}
HEADER_MARK = r"[#%](\s*(?=[^\W\d])|.*)"  # NumPy writes its header as a comment
JSON_HEAD_ROWS = 1000  # a key must be in one of these first lines
CHUNK_CELLS, SAMPLE_CHARACTERS = 1 << 17, 30_000


def as_chunks(rows: Iterable[Sequence[str | None]], used: list[str]) -> Iterator[ColumnChunk]:
    """`rows` hold the cells of the `used` columns."""
    rows = iter(rows)
    while block := list(islice(rows, 1 + CHUNK_CELLS // len(used))):
        yield {name: pa.array(cells, pa.string()) for name, cells in zip(used, zip(*block, strict=True), strict=True)}


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(files.BLOCK_BYTES) + file.readline(files.BLOCK_BYTES)
    found = charset_normalizer.from_bytes(
        head[: len(head) // 2 * 2 if len(head) > files.BLOCK_BYTES else None],
        cp_isolation=list(ENCODINGS),
        threshold=1e9,
        preemptive_behaviour=False,
    ).best()
    return ENCODINGS[found.encoding if found else "utf_8"]


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, newline="") as file:
        yield from iter(lambda: file.readline(files.BLOCK_BYTES), "")


def _cells(lines: Iterable[str], delimiter: str, comment: str = "[#%].*") -> Iterator[list[str]]:
    """Columns that are lined up with spaces may have any number of them between, and lines with a `comment`."""
    lines = (re.sub(f"^{comment}", "", line.strip()) for line in lines) if delimiter == " " else lines
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def open_csv(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    lines = list(islice(_lines(path, encoding := _encoding(path)), HEAD_ROWS))
    require(filled := [line.strip(" \r\n") for line in lines if line.strip(DELIMITERS + "\r\n")], f"{path} is empty.")
    # Within a vector's brackets or a run of spaces, no character separates columns.
    sample = re.sub(r"\[[^\[\]]*\]|\0|(?<= ) +", "", "\n".join(filled))[:SAMPLE_CHARACTERS]
    dialect = clevercsv.Sniffer().sniff(sample, list(DELIMITERS))
    delimiter = (dialect and dialect.delimiter) or ","
    rows = [
        [cell.strip() for cell in next(_cells([line[: csv.field_size_limit() - 1]], delimiter, HEADER_MARK))]
        for line in lines
    ]
    names, start = columns_and_start(path, rows, find_header(rows, mapping), mapping, lenient=False)
    body = [row for row in rows[start:] if any(row)]
    if not body and len(lines) < HEAD_ROWS:
        return TableFile(names, 0, start + 1, lambda used: iter(()))
    if body and all(len(row) == len(names) + 1 and not row[-1] for row in body):
        names = [*names, ""]  # rows that end in a delimiter, below a header that does not
    widths = [len(names), len(names) - (names[-1] in ("", "Comment"))]  # LabVIEW leaves an empty comment out

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        indices, done = [names.index(name) for name in used], 0
        # Arrow is fast, but stops at a row of another width, or that is not UTF-8. A Python callback for such rows
        # would run on Arrow's threads, which can abort the interpreter as it exits, so Python's reader takes over.
        if delimiter != " " and encoding != "utf_16":
            with suppress(pa.ArrowInvalid), _arrow_reader(path, delimiter, start, len(names), indices) as reader:
                for batch in reader:
                    done += len(batch)
                    yield dict(zip(used, batch.columns, strict=True))
                return
        rest = enumerate(_cells(islice(_lines(path, encoding), start, None), delimiter), start + 1)
        yield from as_chunks((picked(*it, indices) for it in islice(rest, done, None)), used)

    def picked(number: int, cells: list[str], indices: list[int]) -> list[str | None]:
        """An empty row may have any width."""
        if len(cells) not in widths and (text := delimiter.join(cells)).strip(DELIMITERS):
            problem = f"{path}, row {number}, has {len(cells)} cells, but the header has {len(names)}: {text[:60]!r}"
            raise UserError(f"{problem}. Fix or remove the row, and put quotes around any cell with a {delimiter!r}.")
        return [cells[index] or None if len(cells) in widths and index < len(cells) else None for index in indices]

    records = sum(1 for _ in csv.reader((line[:1000] for line in lines[start:]), delimiter=delimiter))
    return TableFile(
        names, path.stat().st_size * records // max(1, sum(map(len, lines[start:]))), start + 1, read, True
    )


def _arrow_reader(path: Path, delimiter: str, skipped: int, width: int, indices: list[int]) -> Any:
    numbered, used = list(map(str, range(width))), list(map(str, indices))
    reading = ReadOptions(use_threads=False, block_size=files.BLOCK_BYTES, skip_rows=skipped, column_names=numbered)
    parsing = ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False)
    as_text = ConvertOptions(include_columns=used, null_values=[""], strings_can_be_null=True)
    as_text.column_types = dict.fromkeys(used, pa.string())
    return pa.csv.open_csv(path, reading, parsing, as_text)


def open_json_lines(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """One object in each line. The keys of nested objects become columns with dotted names."""

    def objects() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(_lines(path, _encoding(path)), 1):
            try:
                yield dotted(json.loads(line) if line.strip() else {})
            except (json.JSONDecodeError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, row {number}, is not one JSON object, as JSON Lines needs.") from error

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        return as_chunks(([_json_text(row.get(name)) for name in used] for row in objects()), used)

    names = list(dict.fromkeys(name for row in islice(objects(), JSON_HEAD_ROWS) for name in row))
    require(names, f"{path} is empty.")
    return TableFile(names, 0, 1, read, True)


def _json_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value)


for _open, _extensions in {open_csv: "csv tsv txt dat lvm", open_json_lines: "jsonl ndjson json"}.items():
    for _extension in _extensions.split():
        READERS.add(_extension, _open, __name__)
