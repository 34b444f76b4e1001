"""From command-line arguments, or a Python dict, to values by dotted key."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rrl.core import UserError, first_line, require

Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]
PATH_KEYS = ("out", "run", "runs", "video", "dataset", "env.dataset", "train.init_from")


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
    """Values by dotted key, in Hydra's grammar. A path is taken as typed, commas and all."""
    values: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        require(equals and key, f"{argument!r} is not key=value. See rrl --help.")
        require(text, f"{key}= has no value. Write {key}=null for none.")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if key in PATH_KEYS and text != "null":
            values[key] = text[1:-1] if quoted else text
            continue
        try:
            (override,) = OverridesParser.create().parse_overrides([f"{key}={text}"])
        except HydraException as error:
            hint = "Check its brackets and quotes."
            raise UserError(f"{argument!r} cannot be read: {first_line(error)}. {hint}") from error
        if override.is_sweep_override():
            raise UserError(f"{argument} gives several values. A list is [{text}], and a sweep needs rrl train -m.")
        values[key] = override.value()
    return values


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
            arguments.append(f"{key}={value if key in PATH_KEYS and value is not None else to_override(value)}")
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
    for key in values:
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            raise UserError(f"rrl {command} does not take {key}. It takes {', '.join(allowed)}.")


def pop_json(values: dict[str, Any]) -> bool:
    as_json = values.pop("json", False)
    require(isinstance(as_json, bool), f"json is true or false, not {as_json!r}.")
    return bool(as_json)
