"""Opens Parquet, NPZ and flat HDF5 files as tables."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from rrl.core import UserError, require
from rrl.data import require_memory
from rrl.data.readers.tables import files
from rrl.data.readers.tables.files import ColumnChunk, TableFile, as_column, flatten_structs
from rrl.registry import READERS

MAX_CHUNK_TEXT = 1 << 30  # bytes in one column of a chunk, once its repeated texts are written out


def open_parquet(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    meta = parquet.read_metadata(path)
    groups = [meta.row_group(group) for group in range(meta.num_row_groups)]
    pages = [group.column(column) for group in groups for column in range(meta.num_columns)]

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        # Repeated values take almost no room in the file, so its size does not show what they take in memory.
        own = [page for page in pages if f"{page.path_in_schema}.".startswith(tuple(f"{name}." for name in used))]
        require_memory(path, sum(4 * page.num_values for page in own))
        size = sum(max(page.total_uncompressed_size, 4 * page.num_values) for page in own)
        batch_rows = min(1 << 16, math.ceil(4 * files.BLOCK_BYTES * (meta.num_rows + 1) / (size + 1)))
        texts = list({page.path_in_schema for page in own if page.physical_type == "BYTE_ARRAY"} & set(used))
        with parquet.ParquetFile(path, read_dictionary=texts, buffer_size=files.BLOCK_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_rows, columns=used, use_threads=False):
                table = flatten_structs(pa.Table.from_batches([batch]))
                yield {name: _decoded(table[name].combine_chunks(), path, name, meta.num_rows) for name in used}

    return TableFile(flatten_structs(parquet.read_schema(path).empty_table()).column_names, meta.num_rows, 0, read)


def _decoded(cells: pa.Array, path: Path, name: str, rows: int) -> pa.Array:
    if not isinstance(cells, pa.DictionaryArray):
        return cells
    is_text = "string" in str(cells.type.value_type) or "binary" in str(cells.type.value_type)
    size = is_text and pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py()
    if size and size > MAX_CHUNK_TEXT:
        problem = f"{path} needs about {size * rows / len(cells) / 1e9:,.1f} GB of memory for the texts in {name}"
        raise UserError(f"{problem}. Shorten them, or leave that column out with env.columns.")
    return cells.dictionary_decode()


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


def open_hdf5(path: Path, mapping: Mapping[str, Any]) -> TableFile:
    """Each array is a column, as in an NPZ file. Those in groups have dotted names."""
    with h5py.File(path, "r") as file:
        found: list[str] = []
        file.visit(found.append)
        keys = {key.replace("/", "."): key for key in found if isinstance(file[key], h5py.Dataset) and file[key].shape}

    def read(used: list[str]) -> Iterator[ColumnChunk]:
        with h5py.File(path, "r") as file:
            entries = {name: file[keys[name]] for name in used}
            require_memory(path, sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in entries.values()))
            chunk = {name: as_column(read_array(entry)) for name, entry in entries.items()}
        yield chunk

    return TableFile(list(keys), 0, 0, read)


def read_array(entry: h5py.Dataset) -> np.ndarray:
    if h5py.check_string_dtype(entry.dtype):
        return entry.asstr("utf-8")[()].astype(str)
    array = entry[()]
    return array.astype(array.dtype.newbyteorder("="), copy=False)


for _open, _extensions in {open_parquet: "parquet pq", open_npz: "npz", open_hdf5: "h5 hdf5"}.items():
    for _extension in _extensions.split():
        READERS.add(_extension, _open, __name__)
