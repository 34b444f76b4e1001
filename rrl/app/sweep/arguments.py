"""Sorts a sweep's arguments into those that vary and those that do not."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from rrl.app import settings
from rrl.errors import require

MOST_JOBS = 10_000
PLACEMENT = ("device", "train.threads")  # a job may go on with other values of these


def key_of(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def is_hydras(argument: str) -> bool:
    return key_of(argument).lstrip("~").startswith(("hydra.", "hydra/"))


def split(arguments: Iterable[str], parser: OverridesParser) -> tuple[list[str], list[Override]]:
    """The fixed arguments as typed, and the swept ones. Of two with one key, the later stands."""
    fixed, swept = [], []
    for key, argument in {key_of(argument): argument.lstrip("+") for argument in arguments}.items():
        if override := _swept(key, argument.partition("=")[2], parser):
            require(key not in PLACEMENT, f"{key} says where jobs run, and is no setting to sweep. Give it one value.")
            swept.append(override)
        else:
            fixed.append(argument)
    return fixed, swept


def require_a_grid(swept: list[Override]) -> None:
    for override in swept:
        require(
            override.is_discrete_sweep(),
            f"{override.input_line} has no list of values. To search it, add hydra/sweeper=optuna.",
        )
    sizes = (len(list(islice(override.sweep_iterator(), MOST_JOBS + 1))) for override in swept)
    require((jobs := math.prod(sizes)) > 0, "The sweep has no jobs: one of its ranges is empty.")
    require(jobs <= MOST_JOBS, f"A sweep has at most {MOST_JOBS:,} jobs. Split this one.")


def _swept(key: str, text: str, parser: OverridesParser) -> Override | None:
    is_path = key in settings.PATH_KEYS
    if key == "out" or (is_path and _exists(text)):
        return None  # commas and all
    attempts = [text]
    if is_path:  # whose letters Hydra's grammar may lack
        attempts.append(",".join(map(settings.to_override, text.split(","))))
    for attempt in attempts:
        with suppress(HydraException):  # settings.parse explains it
            (override,) = parser.parse_overrides([f"{key}={attempt}"])  # the singular form cannot glob
            return override if override.is_sweep_override() else None
    return None


def _exists(text: str) -> bool:
    with suppress(OSError):  # many paths together are too long for one name
        return Path(text).expanduser().exists()
    return False
