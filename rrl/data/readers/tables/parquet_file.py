"""Opens Parquet files as tables."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from rrl.core import require
from rrl.data import require_memory
from rrl.data.readers.tables import files
from rrl.data.readers.tables.columns import conventional_roles
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.registry import READERS

MAX_CHUNK_TEXT = 1 << 30  # bytes in one column of a chunk, once its repeated texts are written out


def open_parquet(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    meta, schema = parquet.read_metadata(path), parquet.read_schema(path)
    pages = [meta.row_group(at).column(it) for at in range(meta.num_row_groups) for it in range(meta.num_columns)]

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        # Repeated values take almost no room in the file, so its size does not show what they take in memory.
        own = [page for page in pages if f"{page.path_in_schema}.".startswith(tuple(f"{name}." for name in used))]
        require_memory(path, sum(4 * page.num_values for page in own))
        size = sum(max(page.total_uncompressed_size, 4 * page.num_values) for page in own)
        batch_rows = min(1 << 16, math.ceil(4 * files.BLOCK_BYTES * (meta.num_rows + 1) / (size + 1)))
        texts = list({page.path_in_schema for page in own if page.physical_type == "BYTE_ARRAY"} & set(used))
        with parquet.ParquetFile(path, read_dictionary=texts, buffer_size=files.BLOCK_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_rows, columns=used, use_threads=False):
                yield decoded(flatten_structs(pa.Table.from_batches([batch])).select(used), path, meta.num_rows)

    names = flatten_structs(pa.Table.from_batches([], schema)).column_names
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    times = [it.name for it in schema if it.name in index and pa.types.is_temporal(it.type)]
    implied = {"time": times[0]} if times and conventional_roles(names)["time"] in ([], ["T"]) else {}
    return TableFile(names, meta.num_rows, 0, read, columns=implied)


def flatten_structs(table: pa.Table) -> pa.Table:
    """The fields of a struct become columns, with dotted names."""
    return flatten_structs(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def decoded(table: pa.Table, path: Path, rows: int) -> ColumnChunk:
    """With plain types. `rows` are those of the whole file."""
    chunk = {}
    for name, cells in zip(table.column_names, (column.combine_chunks() for column in table), strict=True):
        if isinstance(cells, pa.DictionaryArray):
            is_text = "string" in str(cells.type.value_type) or "binary" in str(cells.type.value_type)
            size = (is_text and pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py()) or 0
            problem = f"{path} needs about {size * rows / (len(cells) or 1) / 1e9:,.1f} GB for the texts in {name}"
            require(size < MAX_CHUNK_TEXT, f"{problem}. Shorten them, or leave that column out with env.columns.")
            cells = cells.dictionary_decode()
        elif isinstance(cells, pa.FixedShapeTensorArray):
            cells = cells.to_numpy_ndarray()
        elif pa.types.is_fixed_size_binary((cells := getattr(cells, "storage", cells)).type):  # such as a UUID
            coded = cells.dictionary_encode()
            cells = pa.array([f"id {it.hex()}" for it in coded.dictionary.to_pylist()], pa.string()).take(coded.indices)
        chunk[name] = cells
    return chunk


for _extension in ("parquet", "pq"):
    READERS.add(_extension, open_parquet, __name__)
