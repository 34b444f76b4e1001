"""Opens each format as named columns that are read in chunks of rows."""

import csv
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions

from rrl.core import UserError, require
from rrl.data import require_memory
from rrl.data.readers.tables.columns import count_known
from rrl.registry import READERS

DELIMITERS = ",;\t|"
HEAD_ROWS, BLOCK_BYTES = 100, 1 << 22  # the header must be within HEAD_ROWS rows; a row must fit in BLOCK_BYTES

ColumnChunk = dict[str, Any]
"""Some rows of each column: an Arrow array, or a NumPy array with further axes."""


class TableFile(NamedTuple):
    names: list[str]
    rows: int  # an estimate
    first_row: int  # the row number that messages give to the first row of data
    read: Callable[[list[str]], Iterator[ColumnChunk]]
    typed_by_hand: bool = False  # so it may have empty rows


def open_csv(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Tries each delimiter on each of the first rows, and takes the one with the most known names as the header."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(iter(lambda: file.readline(BLOCK_BYTES), ""), HEAD_ROWS))
    candidates = []
    for delimiter in DELIMITERS:
        for number, line in enumerate(lines):
            cells = next(csv.reader([line[: csv.field_size_limit() - 1]], delimiter=delimiter, skipinitialspace=True))
            words = [cell for cell in cells if cell.strip("# ")[:1].isalpha()]
            candidates.append(((count_known(words, mapping), len(words), len(cells)), number, delimiter, cells))
    require(any(line.strip() for line in lines), f"{path} is empty.")
    _, header, delimiter, cells = max(candidates, key=lambda candidate: candidate[0])
    names, body = [cell.strip() for cell in cells], [line for line in lines[header + 1 :] if line.strip()]
    if not body and len(lines) < HEAD_ROWS:
        return TableFile(names, 0, header + 2, lambda used: iter(()))
    if body and all(line.rstrip("\r\n").endswith(delimiter) and line.count(delimiter) == len(names) for line in body):
        names.append("")  # rows that end in a delimiter, below a header that does not

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        indices, uneven = [str(names.index(name)) for name in used], []

        def skip_if_empty(row: Any) -> str:
            uneven.extend([row] if row.text.strip(f"{DELIMITERS} ") else [])
            return "error" if uneven else "skip"

        numbered = list(map(str, range(len(names))))
        reading = ReadOptions(use_threads=False, block_size=BLOCK_BYTES, skip_rows=header + 1, column_names=numbered)
        parsing = ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False)
        parsing.invalid_row_handler = skip_if_empty
        as_text = ConvertOptions(include_columns=indices, null_values=[""], strings_can_be_null=True)
        as_text.column_types = dict.fromkeys(indices, pa.string())
        try:
            for batch in pa.csv.open_csv(path, reading, parsing, as_text):
                yield dict(zip(used, batch.columns, strict=True))
        except pa.ArrowInvalid as error:
            if not uneven:
                raise
            row = uneven[0]
            problem = f"{path}, row {row.number}, has {row.actual_columns} cells, but the header has {len(names)}"
            remedy = f"Fix or remove the row, and put quotes around any cell with a {delimiter!r}."
            raise UserError(f"{problem}: {row.text[:60]!r}.\n{remedy}") from error

    records = sum(1 for _ in csv.reader((line[:1000] for line in body), delimiter=delimiter))
    return TableFile(names, path.stat().st_size * records // max(1, sum(map(len, body))), header + 2, read, True)


def open_parquet(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    def read(used: list[str]) -> Iterator[ColumnChunk]:
        with parquet.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_rows, columns=used, use_threads=False):
                table = flatten_structs(pa.Table.from_batches([batch]))
                yield {name: table[name].combine_chunks() for name in used}

    meta = parquet.read_metadata(path)
    size = sum(meta.row_group(group).total_byte_size for group in range(meta.num_row_groups))
    batch_rows = min(1 << 16, math.ceil(4 * BLOCK_BYTES * (meta.num_rows + 1) / (size + 1)))
    return TableFile(flatten_structs(parquet.read_schema(path).empty_table()).column_names, meta.num_rows, 0, read)


def open_npz(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    with ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        require_memory(path, sum(sizes[name] for name in used))
        yield {name: _npz_array(path, name) for name in used}

    return TableFile(list(sizes), 0, 0, read)


def _npz_array(path: Path, name: str) -> Any:
    try:
        with np.load(path, allow_pickle=False) as file:
            return as_column(file[name])
    except ValueError as error:
        require("pickle" not in str(error), f"{path}: {name} holds Python objects. Save it as numbers or text.")
        raise


def as_column(values: np.ndarray) -> Any:
    values = np.atleast_1d(values)
    values = values.astype(str if values.dtype.kind == "S" else values.dtype.newbyteorder("="), copy=False)
    return pa.array(values.ravel()) if values.shape[1:] in ((), (1,)) else values


def flatten_structs(table: pa.Table) -> pa.Table:
    """The fields of a struct become columns, with dotted names."""
    return flatten_structs(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


for _open, _extensions in {open_csv: "csv tsv txt", open_parquet: "parquet pq", open_npz: "npz"}.items():
    for _extension in _extensions.split():
        READERS.add(_extension, _open, __name__)
