"""From command-line arguments, or a Python dict, to values by dotted key."""

import argparse
import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rrl.config.task_file import is_task_file
from rrl.core import UserError, first_line, require

Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]
PATH_KEYS = ("out", "run", "runs", "video", "dataset", "env.dataset", "train.init_from", "env", "world.path")
TEXT_KEYS = ("env.reward", "env.baseline", "env.constraints.", "env.time_format")  # matched by their start
NAME_KEYS: tuple[str, ...] = ("env.columns.", "env.observe", "env.exogenous", "env.setpoints", "env.actuator")
NAME_KEYS += ("env.missing.markers", "env.period")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See rrl --help.")


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """The `--flags` may stand anywhere among the `key=value` arguments, which end up in `overrides`."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--config-dir", "-cd")
    return parser.parse_intermixed_args(list(arguments))


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Values by dotted key, in Hydra's grammar. A path or a formula is taken as typed, commas and all."""
    values: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        require(equals and key, f"{argument!r} is not key=value. See rrl --help.")
        require(text, f"{key}= has no value. Write {key}=null for none.")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if _is_as_typed(key) and text != "null":
            values[key] = text[1:-1] if quoted and (key in PATH_KEYS or text[0] not in text[1:-1]) else text
            continue
        try:
            (override,) = OverridesParser.create().parse_overrides([f"{key}={text}"])
        except HydraException as error:
            if key.startswith(NAME_KEYS) and (names := _column_names(text)):
                values[key] = names
                continue
            hint = "Check its brackets and quotes."
            raise UserError(f"{argument!r} cannot be read: {first_line(error)}. {hint}") from error
        if override.is_sweep_override():
            raise UserError(f"{argument} gives several values. A list is [{text}], and a sweep needs rrl train -m.")
        values[key] = override.value()
    return values


def _is_as_typed(key: str) -> bool:
    return key in PATH_KEYS or key.startswith(TEXT_KEYS)


def _column_names(text: str) -> str | list[str] | None:
    """A name or a list of names with characters that Hydra's grammar lacks, such as `Heater 1 (%)`."""
    if not text.startswith("["):
        return None if text[0] in "'\"{" else text
    if text.endswith("]") and text.count("[") == text.count("]"):
        return [name.strip().strip("'\"") for name in next(csv.reader([text[1:-1]], skipinitialspace=True))]
    return None


def to_arguments(overrides: Overrides) -> list[str]:
    """What a Python caller passed, as command-line arguments. A dict's keys may be dotted, or nested by section."""
    if isinstance(overrides, Sequence) and not isinstance(overrides, str):
        return list(map(str, overrides))
    usage = "Pass the settings as a dict, such as {'seed': 1}, or as a list of arguments, such as ['seed=1']"
    require(isinstance(overrides, Mapping), f"{usage}. Arrays and data frames go in data=.")
    arguments = []
    for key, value in cast(Mapping, overrides).items():
        require(getattr(value, "ndim", 0) < 2, f"{key} is not a setting. Arrays and data frames go in data=.")
        key = key.removesuffix(".name") if key in ("algo.name", "model.name", "logger.name") else key
        if isinstance(value, Mapping) and value:
            arguments += to_arguments({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            arguments.append(f"{key}={value if _is_as_typed(key) and value is not None else to_override(value)}")
    return arguments


def to_override(value: Any) -> str:
    """A value in the grammar that `parse` reads."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{to_override(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(to_override, value))}]"
    if isinstance(value, str | Path):
        return QuotedString(str(value), Quote.double).with_quotes()
    if not isinstance(value, int | float | None):
        raise UserError(f"A setting must be a number, text, a list or a dict, not {value!r}.")
    return repr(value) if isinstance(value, float) else json.dumps(value)


def require_only(values: dict[str, Any], allowed: Sequence[str], command: str) -> None:
    """A task file stands for all of a task's keys, of which a command uses those that it needs."""
    for key, value in values.items():
        is_task = key == "env" and is_task_file(value) and any(name.startswith("env.") for name in allowed)
        if not is_task and not any(key == name or key.startswith(f"{name}.") for name in allowed):
            raise UserError(f"rrl {command} does not take {key}. It takes {', '.join(allowed)}.")


def pop_json(values: dict[str, Any]) -> bool:
    as_json = values.pop("json", False)
    require(isinstance(as_json, bool), f"json is true or false, not {as_json!r}.")
    return bool(as_json)
