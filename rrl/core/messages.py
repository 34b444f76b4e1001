"""Prints notes and warnings, and summarises exceptions in one line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from rrl.core.errors import require

_COLLECTED: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def print_note(message: str) -> None:
    """Print to standard error without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    if (collected := _COLLECTED.get()) is None:
        print_note(f"warning: {message}")
    else:
        collected.append(message)


def collecting_warnings() -> bool:
    return _COLLECTED.get() is not None


def refuse_or_warn(message: str) -> None:
    """Raise an error, or only warn inside `collect_warnings`. For data that can be inspected but not trained on."""
    require(collecting_warnings(), message)
    warn(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Inside this context, warnings go into the yielded list and are not printed."""
    token = _COLLECTED.set(collected := list[str]())
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of rrl's messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def cause_of(error: BaseException) -> str:
    """The error's type and first line, which is how `result.json` records a failure."""
    return f"{type(error).__name__}: {first_line(error)}"
