"""Atomic file writes, tensor files that record their kind and format version, and checksums."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rrl.core.errors import UserError, require


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once complete, so that a killed process leaves the old file intact."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def save_tensors(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    import torch  # imported late because it is slow to load, and reading results does not need it

    with atomic_write(path) as file:
        torch.save({"format": kind, "format_version": version, **content}, file)


def load_tensors(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `save_tensors` wrote onto the CPU. Nothing in the file is executed."""
    import torch

    require(path.is_file(), f"There is no {kind} at {path}. Check the path.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch has no single error for a damaged file
        raise UserError(f"{path} is truncated, damaged or not an {kind} file. Copy it again.") from error
    require(isinstance(content, dict) and content.get("format") == kind, f"{path} is not an {kind} file.")
    require_version(path, content["format_version"], version)
    return content


def require_version(path: Path, found: int, newest: int) -> None:
    require(found <= newest, f"{path} has format version {found}; this rrl reads up to {newest}. Upgrade rrl.")


def sha256(paths: Iterable[Path]) -> str:
    """The digest of the files' concatenated bytes."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
