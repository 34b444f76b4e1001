"""Helpers that compare names, and that format parts of messages."""

import difflib
import re
import shlex
import signal
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

BOOLEAN_WORDS = {"true": "1", "yes": "1", "y": "1", "t": "1", "false": "0", "no": "0", "n": "0", "f": "0"}
MISSING_WORDS = ("", "-", "na", "n/a", "#n/a", "nan", "null")  # besides `env.missing.markers`


def normalize_name(name: str) -> str:
    """`Next Obs[0]` is `next_obs_0`. A leading minus sign stays, so that `-cost` never names the column `cost`."""
    sign = "-" if name.lstrip()[:1] in tuple("-~!\u2212\u2013") else ""
    return sign + re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def category_key(label: str) -> str:
    """Texts that differ only in letter case, or in how Unicode spells a letter, are one category."""
    return unicodedata.normalize("NFKC", label).lower()


def suggest(word: str, choices: Iterable[str], help_command: str | None = None) -> str:
    """A sentence that suggests the closest choice. If none is close, it lists them all or names `help_command`."""
    options = sorted(choices)
    lowered = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f"Did you mean {lowered[nearest[0]]}?"
    return f"`{help_command}` lists them." if help_command else f"Choose from: {', '.join(options)}."


def format_names(names: Sequence[str], most: int = 12) -> str:
    shown = [name.strip()[:40] or "(no name)" for name in names[:most]]
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * bool(count != 1)}"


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
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"
