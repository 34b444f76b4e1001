"""Users' own logs: a table file with one row a step, or a folder of them. docs/tables.md lists the rules."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from rrl.core import UserError, first_line, require, sha256
from rrl.data import Dataset
from rrl.data.prepare import to_episodes
from rrl.data.readers.tables.columns import assign_roles, matching_columns
from rrl.data.readers.tables.gather import ColumnReader
from rrl.registry import READERS

READ_ERRORS = (ValueError, OSError, EOFError, KeyError, csv.Error, zipfile.BadZipFile, zlib.error, pa.ArrowException)


def table_files(path: Path) -> list[Path]:
    """The table files at `path`, with part-2 before part-10. In a folder, hidden files and .txt files are skipped."""
    if not path.is_dir():
        return [path] if _extension(path) in READERS.names() else []
    extensions = set(READERS.names()) - {"txt"}
    found = (file for file in path.rglob("*") if _extension(file) in extensions and file.is_file())
    shown = [file for file in found if not any(part[0] in "._~" for part in file.relative_to(path).parts)]
    return sorted(shown, key=lambda file: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(file)))


def read_table(path: Path, mapping: Mapping[str, Any], time_limit: int | None, ends: str | None) -> Dataset:
    files = {}
    for name in table_files(path):
        with _as_user_error(name):
            files[name] = READERS.get(_extension(name))(name, mapping)
    first = next(iter(files))
    formats = {READERS.get(_extension(name)) for name in files}
    require(len(formats) == 1, f"{path} holds files of several formats, which may be the same data. Keep them apart.")
    roles = assign_roles(files[first].names, mapping, str(first))
    reader = ColumnReader(path, sum(file.rows for file in files.values()))
    for name, file in files.items():
        with _as_user_error(name):
            own_roles = {role: [_same_column(col, file.names, name, first) for col in roles[role]] for role in roles}
            reader.add(name, file, own_roles)
    episodes, notes = to_episodes(reader.result(), time_limit, ends)
    notes += ["Commas within numbers are taken as decimal marks."] * reader.decimal_comma
    used = {name for names in roles.values() for name in names}
    columns = roles | {"ignored": [name for name in files[first].names if name not in used]}
    digest, has_rewards = sha256(files), "reward" in roles
    return Dataset(episodes, digest, notes=notes, columns=columns, features=reader.features, has_rewards=has_rewards)


def _extension(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _same_column(name: str, names: list[str], file: Path, first: Path) -> str:
    """The one of `file`'s column `names` that matches the column `name` of the `first` file."""
    if len(found := matching_columns(name, names)) != 1:
        raise UserError(f"{file} has {len(found) or 'no'} columns {name}, and {first.name} uses one. Fix or move it.")
    return found[0]


@contextmanager
def _as_user_error(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except READ_ERRORS as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UserError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from error
        cause = first_line(error)[:200]
        raise UserError(f"{path} cannot be read ({cause}). If it is truncated, copy it again.") from error
