"""Opens each format as named columns that are read some rows at a time."""

import csv
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from rrl.core import UserError, require
from rrl.data import require_memory
from rrl.data.readers.tables.columns import count_known
from rrl.registry import READERS

DELIMITERS = ",;\t|"
HEAD_ROWS, BLOCK_BYTES = 100, 1 << 22  # the header lies within the first, and no row is longer than the second

ColumnChunk = dict[str, Any]
"""Some rows of each column: an Arrow array, or a NumPy array with further axes."""


class TableFile(NamedTuple):
    names: list[str]
    rows: int  # about
    first_row: int  # the number by which its user knows the first row of data
    read: Callable[[list[str]], Iterator[ColumnChunk]]
    typed_by_hand: bool = False  # so it may have empty rows


def open_csv(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """The header is the early row, under any delimiter, with the most names that mean something."""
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
        places, uneven = [str(names.index(name)) for name in used], []

        def skip_if_empty(row: Any) -> str:
            uneven.extend([row] if row.text.strip(f"{DELIMITERS} ") else [])
            return "error" if uneven else "skip"

        numbered = list(map(str, range(len(names))))
        try:
            for batch in arrow_csv.open_csv(
                path,
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=BLOCK_BYTES, skip_rows=header + 1, column_names=numbered
                ),
                arrow_csv.ParseOptions(
                    delimiter=delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=skip_if_empty,
                ),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(places, pa.string()),
                    include_columns=places,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ):
                yield dict(zip(used, batch.columns, strict=True))
        except pa.ArrowInvalid as error:
            if not uneven:
                raise
            row = uneven[0]
            raise UserError(
                f"{path}, row {row.number}, has {row.actual_columns} cells, but the header has {len(names)}: "
                f"{row.text[:60]!r}.\nMend or remove the row, and put quotes around any cell with a {delimiter!r}."
            ) from error

    records = sum(1 for _ in csv.reader((line[:1000] for line in body), delimiter=delimiter))
    return TableFile(names, path.stat().st_size * records // max(1, sum(map(len, body))), header + 2, read, True)


def open_parquet(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    def read(used: list[str]) -> Iterator[ColumnChunk]:
        with parquet.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(at_once, columns=used, use_threads=False):
                table = flatten_structs(pa.Table.from_batches([batch]))
                yield {name: table[name].combine_chunks() for name in used}

    about = parquet.read_metadata(path)
    size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    at_once = min(1 << 16, math.ceil(4 * BLOCK_BYTES * (about.num_rows + 1) / (size + 1)))
    return TableFile(flatten_structs(parquet.read_schema(path).empty_table()).column_names, about.num_rows, 0, read)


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
