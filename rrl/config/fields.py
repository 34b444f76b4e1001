"""How a config key is declared: its default, its valid values, and whether the data may choose it."""

import math
import operator
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, TypeAlias

from rrl.core import UserError

Settings: TypeAlias = dict[str, Any]
"""A config as nested plain dicts, before it is checked."""

LARGEST = 1e9
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def setting(default: Any = MISSING, *, auto: bool = False, **rules: Any) -> Any:
    """A dataclass field with rules: `at_least`, `above`, `at_most`, `below` or `choices`.

    An `auto` key is None until the data is open. `if_absent` is the value for stored runs that predate the key.
    An `added` key is newer than its section, and at its default does not count in the name of a sweep's job.
    `bytes_each` is the memory that each unit of the value takes, and `head_rows_each` how often each unit makes a head
    run on every step of a batch. A value that would not fit in memory is refused.
    """
    if unknown := set(rules) - {*_BOUNDS, "choices", "if_absent", "added", "bytes_each", "head_rows_each"}:
        raise TypeError(f"setting() has no rule {unknown.pop()}")
    return field(default=None if auto and default is MISSING else default, metadata={"auto": auto, **rules})


@dataclass(frozen=True, kw_only=True)
class Section:
    """A group of keys, which checks its values when it is built."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for key in fields(self):
            if (value := getattr(self, key.name)) is not None and (wanted := _broken_rule(value, key.metadata)):
                raise UserError(f"{self.prefix}{key.name} must {wanted}, not {value!r}.")

    @classmethod
    def defaults(cls) -> Settings:
        made = {key.name: key.default_factory() for key in fields(cls) if key.default_factory is not MISSING}
        return {key.name: key.default for key in fields(cls) if key.default is not MISSING} | made


def _broken_rule(value: Any, rules: Mapping[str, Any]) -> str | None:
    if value not in rules.get("choices", [value]):
        *others, last = map(str, rules["choices"])
        return f"be {', '.join(others)} or {last}" if others else f"be {last}"
    bounds = {name: rules[name] for name in _BOUNDS if name in rules}
    if isinstance(value, int | float) and not all(_BOUNDS[name](value, bound) for name, bound in bounds.items()):
        if list(bounds) == ["at_least", "at_most"]:
            return f"lie between {bounds['at_least']} and {bounds['at_most']}"
        words = (f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
        return "be " + " and ".join("0 or more" if text == "at least 0" else text for text in words)
    if isinstance(value, float) and not math.isfinite(value):
        return "be a finite number"
    # Larger weights and rates overflow float32 once they are squared and summed.
    is_too_large = isinstance(value, float) and not {"at_most", "below"} & bounds.keys() and abs(value) > LARGEST
    return f"lie within ±{LARGEST:g}" if is_too_large else None


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by their keys on the command line."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
