"""Digests of the code that a run uses, so that the results of two versions of a plug-in are not pooled."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from rrl.core import sha256


def code_digest(modules: Iterable[str]) -> str | None:
    """Of all Python files in the packages of these imported `modules`. It is None if they have no files."""
    packages = sorted({name.partition(".")[0] for name in modules} - {"__main__"})
    digests = [_digest(sys.modules[name]) for name in packages if name in sys.modules]
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:12] if any(digests) else None


@cache  # by the module object, since a later edit does not change the code that is running
def _digest(package: object) -> str:
    files = [file for folder in getattr(package, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    files = files or [Path(it) for it in [getattr(package, "__file__", None)] if it and Path(it).is_file()]
    return sha256(files) if files else ""
