"""How rrl speaks to its user: errors that end a command without a traceback, and remarks on stderr."""

import difflib
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_NOTED: ContextVar[list[str] | None] = ContextVar("noted", default=None)


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the remedy; exit status 2."""


class DivergedError(RuntimeError):
    """Training produced NaN or infinity; exit status 1."""


class SimulatorCrashed(RuntimeError):
    """A simulator's own process failed; exit status 1."""


class RankLost(RuntimeError):
    """Another of torchrun's processes has ended; exit status 1."""


class JobsFailed(RuntimeError):
    """A sweep has ended, and not all of its jobs finished; exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved; exit status 128 + the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def say(message: str) -> None:
    """Print to standard error without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    if (noted := _NOTED.get()) is None:
        say(f"warning: {message}")
    else:
        noted.append(message)


def fault(message: str) -> None:
    """A fault in the data that rules out learning from it, but not looking at it."""
    require(_NOTED.get() is not None, message)
    warn(message)


@contextmanager
def noting() -> Iterator[list[str]]:
    """Within it, warnings and faults only go into the list."""
    token = _NOTED.set(noted := list[str]())
    try:
        yield noted
    finally:
        _NOTED.reset(token)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def cause_of(error: BaseException) -> str:
    """As `result.json` records a failure."""
    return f"{type(error).__name__}: {first_line(error)}"


def suggest(word: str, choices: Iterable[str], lister: str | None = None) -> str:
    """A sentence that offers the nearest choice; failing that, all of them, or the command that lists them."""
    options = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), options, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"`{lister}` lists them." if lister else f"Choose from: {', '.join(options)}."


def pasteable(key: str, value: object) -> str:
    """`key=value`, quoted for a shell."""
    return f"{key}={shlex.quote(str(value))}"


def install_line(extra: str) -> str:
    # This interpreter's pip finds rrl installed, so it fetches the extra's packages only.
    return f"{shlex.quote(sys.executable)} -m pip install 'rrl[{extra}]'"
