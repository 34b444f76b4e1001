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
from rrl.data.readers.tables.columns import Roles, assign_roles, matching_columns
from rrl.data.readers.tables.gather import ColumnReader
from rrl.registry import READERS


def table_files(path: Path) -> list[Path]:
    """In a folder, part-2 comes before part-10, and hidden files and notes in .txt files do not count."""
    if not path.is_dir():
        return [path] if _extension(path) in READERS.names() else []
    extensions = set(READERS.names()) - {"txt"}
    found = (file for file in path.rglob("*") if _extension(file) in extensions and file.is_file())
    shown = [file for file in found if not any(part[0] in "._~" for part in file.relative_to(path).parts)]
    return sorted(shown, key=lambda file: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(file)))


def read_table(path: Path, mapping: Mapping[str, Any], time_limit: int | None, ends: str | None) -> Dataset:
    files = {}
    for name in table_files(path):
        with _explained(name):
            files[name] = READERS.get(_extension(name))(name, mapping)
    first = next(iter(files))
    kinds = {READERS.get(_extension(name)) for name in files}
    require(len(kinds) == 1, f"{path} holds files of several formats, which may be the same data. Keep them apart.")
    roles = assign_roles(files[first].names, mapping, str(first))
    gatherer = ColumnReader(path, sum(file.rows for file in files.values()))
    for name, file in files.items():
        with _explained(name):
            gatherer.add(name, file, _same_columns(roles, file.names, name, first))
    episodes, notes = to_episodes(gatherer.result(), time_limit, ends)
    notes += ["Commas within numbers are taken as decimal marks."] * gatherer.decimal_comma
    used = {name for names in roles.values() for name in names}
    columns = roles | {"ignored": [name for name in files[first].names if name not in used]}
    return Dataset(
        episodes, sha256(files), notes=notes, columns=columns, features=gatherer.features, has_rewards="reward" in roles
    )


def _extension(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _same_columns(roles: Roles, names: list[str], file: Path, first: Path) -> Roles:
    def find(name: str) -> str:
        found = matching_columns(name, names)
        require(
            len(found) == 1,
            f"{file} has {len(found) or 'no'} columns {name}, and {first.name} uses one. Mend or move it.",
        )
        return found[0]

    return {role: list(map(find, theirs)) for role, theirs in roles.items()}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (
        ValueError,
        OSError,
        EOFError,
        KeyError,
        csv.Error,
        zipfile.BadZipFile,
        zlib.error,
        pa.ArrowException,
    ) as error:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise UserError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from error
        raise UserError(f"{path} cannot be read ({first_line(error)[:200]}). If it is cut, copy it again.") from error
