"""`TableFile`, which is all that the rest of rrl knows of a table's format, and the files that a path names."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rrl.registry import READERS

BLOCK_BYTES = 1 << 22  # a row must fit in a block
# In a folder, each of these groups is read only if there is nothing else. A JSON file may hold settings.
LATER_FORMATS = ({"dat", "mat", "lvm"}, {"json", "jsonl", "ndjson", "xlsx", "xlsm", "h5", "hdf5"}, {"json"})
LEROBOT_INFO = "meta/info.json"
CLAIMS: dict[tuple[str, str], tuple[Callable[[Path], bool], Callable[..., "TableFile"]]] = {}  # by suffix and function

ColumnChunk = dict[str, Any]
"""Some rows of each column: an Arrow array, or a NumPy array with further axes."""


class TableFile(NamedTuple):
    names: list[str]
    rows: int  # an estimate
    first_row: int  # the row number that messages give to the first row of data
    read: Callable[[list[str]], Iterator[ColumnChunk]]
    typed_by_hand: bool = False  # so it may have empty rows, or a row of totals
    row_numbers: dict[str, np.ndarray] | None = None  # by column, if its cells stand in other rows of the file
    columns: Mapping[str, str] = {}  # the format's own defaults for `env.columns`
    action_shift: int = 0  # likewise


def extension(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def claiming_reader(path: Path) -> Callable[..., TableFile] | None:
    """A plug-in's reader that recognises the file's content."""
    if module := READERS.installed.get(extension(path)):
        import_module(module)
    own = (pair for (suffix, _), pair in CLAIMS.items() if suffix == extension(path) and path.is_file())
    return next((reader for claims, reader in own if claims(path)), None)


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path))) and not path.exists()


def table_files(path: Path) -> list[Path]:
    """The tables that a file, a folder or a pattern names, with part-2 before part-10. Hidden files are skipped."""
    known = set(READERS.names())
    if is_pattern(path):
        folder = next(parent for parent in path.parents if parent.is_dir())
        matches = folder.glob(re.sub(r"(?<=[^/])\*\*|\*\*(?=[^/])", "*", path.relative_to(folder).as_posix()))
        found = _visible([file for file in matches if extension(file) in known], folder)
    elif not path.is_dir():
        return [path] if extension(path) in known else []
    else:
        folder = path / "data" if (path / LEROBOT_INFO).is_file() else path
        found = _visible([file for file in folder.rglob("*") if extension(file) in known - {"txt"}], folder)
        for later in LATER_FORMATS:
            found = [file for file in found if extension(file) not in later] or found
    return sorted(found, key=lambda file: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(file)))


def _visible(files: list[Path], folder: Path) -> list[Path]:
    return [it for it in files if it.is_file() and not any(part[0] in "._~" for part in it.relative_to(folder).parts)]


def without_pictures(file: TableFile, folder: Path) -> TableFile:
    """In a LeRobot folder, leaves out the columns that hold encoded images or point into videos."""
    if not (folder / LEROBOT_INFO).is_file():
        return file
    features = json.loads((folder / LEROBOT_INFO).read_bytes()).get("features", {})
    pictures = tuple(f"{name}." for name, feature in features.items() if feature.get("dtype") in ("image", "video"))
    return file._replace(names=[name for name in file.names if not f"{name}.".startswith(pictures)])


def as_column(values: np.ndarray) -> Any:
    values = np.atleast_1d(values)
    values = values.astype(str if values.dtype.kind == "S" else values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind not in "biufUMm":  # refused if the column is used
        return values
    return pa.array(values.ravel()) if values.shape[1:] in ((), (1,)) else values
