"""Tables that are already in memory: what a plug-in's reader returns, or what `data=` holds."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from rrl.core import UserError, atomic_write, first_line, require
from rrl.data.readers.tables.arrays import table_of
from rrl.data.readers.tables.files import CLAIMS, TableFile
from rrl.data.readers.tables.parquet_file import decoded, flatten_structs
from rrl.registry import READERS

SAVED_NAME = re.compile(r"data-[0-9a-f]{10}\.(npz|parquet)")  # of the files that `saved_data` writes


def register_reader(extension: str, read: Callable[[Path], Any], claims: Callable[[Path], bool] | None = None) -> None:
    """Make `env.dataset` accept files that end in `extension`, or those of them that `claims` is true of.

    `read` takes the path, and returns a dict of arrays or a data frame with one row for each step. rrl then finds
    the columns' roles and the episodes as it does for a CSV file. With `claims`, the suffix may be one that rrl knows.
    """

    def open_table(path: Path, mapping: Mapping[str, Any]) -> TableFile:
        require(not claims or claims(path), f"No plug-in claims {path}.")
        if isinstance(data := read(path), Mapping):
            return table_of(path, as_arrays(data, str(path)), mapping)
        table = flatten_structs(as_arrow_table(data, f"What the reader of {path} returned"))
        return TableFile(table.column_names, 0, 0, lambda used: iter([decoded(table.select(used), path, len(table))]))

    suffix = extension.lstrip(".").lower()
    if claims:
        CLAIMS[suffix, f"{read.__module__}.{getattr(read, '__name__', id(read))}"] = claims, open_table
    if not (claims and suffix in READERS.entries):
        READERS.add(suffix, open_table, read.__module__)


def as_arrays(data: Mapping[Any, Any], source: str) -> dict[str, np.ndarray]:
    arrays = {}
    for name, values in data.items():
        require(not np.ma.is_masked(values), f"{source}: {name} has masked entries. Fill them, or drop their rows.")
        try:
            array = np.asarray(values)
            array = np.array(array.tolist()) if array.dtype == object else array  # such as pandas' text and lists
        except ValueError as error:
            raise UserError(f"{source}: the rows of {name} differ in shape. Concatenate episodes.") from error
        if array.dtype == object:
            problem = f"{source}: {name} must be an array of numbers or text, with no None or dict in it"
            raise UserError(f"{problem}. Leave it out if it is unused. Dict observations need an HDF5 file.")
        arrays[str(name)] = array
    return arrays


def as_arrow_table(frame: Any, source: str) -> pa.Table:
    if not (hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "__dataframe__")):
        problem = f"{source} must be a dict of arrays or a data frame, not {type(frame).__name__}"
        raise UserError(f"{problem}." + " A path goes in env.dataset." * isinstance(frame, str | Path))
    try:
        return pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"{source} cannot be read as a table: {first_line(error)}.") from error


@contextmanager
def saved_data(data: Any, folder: Path) -> Iterator[Path]:
    """Save `data` in `folder` and yield its path. If the block fails having added nothing else, remove the file."""
    buffer, suffix = io.BytesIO(), "npz" if isinstance(data, Mapping) else "parquet"
    if suffix == "npz":
        with ZipFile(buffer, "w") as archive:  # np.savez would mistake a column named `file` for its own argument
            for name, array in as_arrays(data, "data").items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
    else:
        parquet.write_table(as_arrow_table(data, "data"), buffer)
    # The same data gets the same name, so a sweep that is run again finds its jobs, and no other file is replaced.
    path = folder / f"data-{hashlib.sha256(buffer.getbuffer()).hexdigest()[:10]}.{suffix}"
    new_folders = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    before = {*folder.iterdir()}
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())
    del buffer  # frees the memory before the block runs
    try:
        yield path
    except BaseException as error:
        if path not in before and {*folder.iterdir()} == {path, *before}:
            path.unlink()
            with suppress(OSError):  # another run may have started below the same parent
                for parent in new_folders:
                    parent.rmdir()
        if isinstance(error, UserError):
            error.args = (str(error).replace(str(path), "data"),)  # the caller never named the file
        raise
