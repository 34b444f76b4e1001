"""Printing notes and warnings, and the pieces that messages are made of."""

import difflib
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from rrl.core.errors import require

_COLLECTED: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def say(message: str) -> None:
    """Print to standard error without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    if (collected := _COLLECTED.get()) is None:
        say(f"warning: {message}")
    else:
        collected.append(message)


def refuse_or_warn(message: str) -> None:
    """For data that cannot be trained on but can be inspected: an error, unless warnings are being collected."""
    require(_COLLECTED.get() is not None, message)
    warn(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Inside this context, warnings go into the yielded list and are not printed."""
    token = _COLLECTED.set(collected := list[str]())
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def suggest(word: str, choices: Iterable[str], help_command: str | None = None) -> str:
    """A sentence that offers the nearest choice. If none is near, it lists all, or names the command that does."""
    options = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), options, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"`{help_command}` lists them." if help_command else f"Choose from: {', '.join(options)}."


def listing(names: Sequence[str], most: int = 12) -> str:
    shown = [name.strip()[:40] or "(no name)" for name in names[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def aligned_rows(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"{name:<{width}}  {text}" for name, text in rows.items())


def shell_argument(key: str, value: object) -> str:
    """`key=value`, quoted for a shell."""
    return f"{key}={shlex.quote(str(value))}"


def install_line(extra: str) -> str:
    # This interpreter's pip finds rrl already installed, so it fetches only the extra's packages.
    return f"{shlex.quote(sys.executable)} -m pip install 'rrl[{extra}]'"


def how_process_ended(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    )
