"""Atomic file writes, tensor files that record their kind and format version, and checksums."""

import errno
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from rrl.core.errors import UserError, require

PARTIAL = ".*.partial"  # the pattern of the temporary files
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A failed write has no file name, and torch hides it behind an error of its own. This raises it with `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not (isinstance(cause, OSError) and cause.errno):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once complete, so that a killed process leaves the old file intact."""
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with naming(path):
            with partial.open("xb") as file:  # exclusive, so that it never follows a link
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def open_to_append(path: Path) -> IO[str]:
    """Refuses a link, which someone else's run folder could aim at any file."""
    return open(path, "a", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NOFOLLOW", 0), 0o666))


def require_room(path: Path, more: int) -> None:
    """Raises the disk's own error unless `path` can grow by `more` bytes. HDF5 crashes if a write fails."""
    with naming(path), tempfile.TemporaryFile(dir=path.parent) as trial:
        trial.seek(path.stat().st_size if path.exists() else 0)
        trial.write(bytes(more))
        trial.flush()


def save_tensors(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    import torch  # imported late because it is slow to load, and reading results does not need it

    callers_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with atomic_write(path) as file:
            torch.save({"format": kind, "format_version": version, **content}, file)
    finally:
        torch.serialization.set_crc32_options(callers_choice)


def load_tensors(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `save_tensors` wrote onto the CPU. Nothing in the file is executed."""
    import torch

    require(path.is_file(), f"There is no {kind} at {path}. Check the path.")
    with path.open("rb") as file, as_damaged(path, kind):
        with ZipFile(file) as archive:  # torch does not check the archive's checksums
            # Nothing in rrl's files is compressed, so what they hold is no larger than they are.
            is_bounded = sum(entry.file_size for entry in archive.infolist()) <= path.stat().st_size
            # torch would read an entry that is marked as a folder as if it were empty.
            if not is_bounded or any(entry.external_attr & 0x10 for entry in archive.infolist()) or archive.testzip():
                raise ValueError("a checksum or a size is wrong")
        file.seek(0)
        content = torch.load(file, map_location="cpu", weights_only=True)
        require(isinstance(content, dict) and content.get("format") == kind, f"{path} is not an {kind} file.")
        require_version(path, content["format_version"], version)
    return content


@contextmanager
def as_damaged(path: Path, kind: str) -> Iterator[None]:
    """Reports any failure to make sense of a file's content in one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # neither torch nor zipfile has a single error for a damaged file
        raise UserError(f"{path} is truncated, damaged or not an {kind} file. Copy it again.") from error


def require_version(path: Path, found: int, newest: int) -> None:
    require(found <= newest, f"{path} has format version {found}; this rrl reads up to {newest}. Upgrade rrl.")


def sha256(paths: Iterable[Path]) -> str:
    """The digest of the files' concatenated bytes."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
