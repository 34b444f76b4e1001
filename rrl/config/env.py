"""The `env.*` keys, which describe a task. A default here is the value for a stored run that predates the key."""

import math
import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from rrl.config.fields import Section, as_list, setting
from rrl.core import UserError, first_line, require, suggest
from rrl.task.formulas import Formula, parse_comparison, parse_formula

# In the order in which they may claim a column that several `prefix*` patterns match.
COLUMN_ROLES: tuple[str, ...] = ("reward", "episode", "time", "terminated", "truncated", "start", "mask")
COLUMN_ROLES += ("action", "next_observation", "observation")
LONG_TABLE_ROLES = ("tag", "value")
UNITS = {"ms|msec|millisecond": 1e-3, "s|sec|second": 1.0, "m|min|minute": 60.0, "h|hr|hour": 3600.0, "d|day": 86400.0}


@dataclass(frozen=True, kw_only=True)
class LimitsConfig(Section):
    """Each is a number, or a list with a number or null for each entry of the action."""

    prefix = "env.limits."
    low: Any = None
    high: Any = None
    rate: Any = None

    def __post_init__(self) -> None:
        for key, given in vars(self).items():
            numbers = [it for it in as_list(given) if it is not None]
            if not all(type(it) in (int, float) and abs(it) < 1e30 for it in numbers):
                wanted = "a finite number, or a list with one for each entry of the action"
                raise UserError(f"env.limits.{key} must be {wanted}, not {given!r}.")
            require(key != "rate" or all(it > 0 for it in numbers), f"env.limits.rate must be above 0, not {given}.")

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())


@dataclass(frozen=True, kw_only=True)
class MissingConfig(Section):
    prefix = "env.missing."
    markers: Any = None
    hold: int | None = setting(None, at_least=0, at_most=10_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(type(marker) in (str, int, float) for marker in as_list(self.markers)):
            raise UserError(f"env.missing.markers must list texts or numbers, not {self.markers}. Put each in quotes.")

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(str(marker).strip().lower() for marker in as_list(self.markers))


@dataclass(frozen=True, kw_only=True)
class CorruptConfig(Section):
    prefix = "env.corrupt."
    noise: float = setting(0.0, at_least=0, at_most=1000)
    flicker: float = setting(0.0, at_least=0, at_most=1)
    dropout: float = setting(0.0, at_least=0, at_most=1)
    delay: int = setting(0, at_least=0, at_most=10_000)

    @property
    def given(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Section):
    prefix = "env."
    id: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    observe: Any = None
    observe_sets: dict[str, Any] = field(default_factory=dict)
    privileged: bool = False
    corrupt: CorruptConfig = field(default_factory=CorruptConfig)
    action_type: str | None = setting(None, choices=("discrete", "continuous"))
    d4rl_scale: str | None = setting(None, choices=("halfcheetah", "hopper", "walker2d"))
    num_envs: int = setting(4, at_least=1, at_most=4096)
    vectorization: str = setting("sync", choices=("sync", "async"))
    columns: dict[str, Any] | None = None
    ends: str | None = setting(None, choices=("terminated", "truncated"))
    light: bool = False
    reward: str | None = None
    baseline: str | None = None
    constraints: dict[str, Any] | None = None
    exogenous: Any = None
    setpoints: Any = None
    actuator: Any = None
    terminal_cost: float | None = setting(None)
    min_gain: float | None = setting(None, at_least=0)
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    missing: MissingConfig = field(default_factory=MissingConfig)
    period: Any = None
    time_format: str | None = None
    action_shift: int | None = setting(None, at_least=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        roles = COLUMN_ROLES + LONG_TABLE_ROLES
        for role, names in self.mapping.items():
            require(role in roles, f"There is no key env.columns.{role}. {suggest(str(role), roles)}")
            if not _are_names(names):
                raise UserError(f"env.columns.{role} must be a name, a prefix* or a list of them, not {names}.")
        if len({bool(self.mapping.get(role)) for role in LONG_TABLE_ROLES}) > 1:
            raise UserError("A long table needs both env.columns.tag and env.columns.value.")
        if isinstance(self.observe, str) and self.observe not in self.observe_sets:
            hint = suggest(self.observe, self.observe_sets) if self.observe_sets else "Only presets define names."
            raise UserError(f"env.observe={self.observe} is not defined. {hint} A list always works: [0,1] or [image].")
        seen, allowed = self.observed, "null, a name, or a list of indices or keys like [0,1]"
        is_list = isinstance(seen, list) and seen and _are_names(seen)
        require(seen is None or is_list, f"env.observe must be {allowed}, not {seen}.")
        for key in ("exogenous", "setpoints", "actuator"):
            require(
                _are_names(names := getattr(self, key)),
                f"env.{key} must list observations by name or index, not {names}.",
            )
        _require_time_format(self.time_format)
        _ = self.formulas, self.period_seconds  # their mistakes show before any data is read

    @property
    def observed(self) -> list[int | str] | None:
        return self.observe_sets[self.observe] if isinstance(self.observe, str) else self.observe

    @property
    def mapping(self) -> dict[str, Any]:
        return self.columns or {}

    @property
    def table_keys(self) -> list[str]:
        """The keys that are set and that apply to tables only."""
        values = {f"columns.{role}": names for role, names in self.mapping.items()}
        values |= {"ends": self.ends, "period": self.period, "time_format": self.time_format}
        values["action_shift"] = self.action_shift or None
        values |= {f"missing.{key}": value for key, value in vars(self.missing).items()}
        return [f"env.{key}" for key, value in values.items() if value is not None]

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        """By key: `env.reward`, `env.baseline` and each `env.constraints.NAME` that is set."""
        texts = {"env.reward": self.reward, "env.baseline": self.baseline}
        parsed = {key: parse_formula(key, text) for key, text in texts.items() if text is not None}
        for name, text in (self.constraints or {}).items():
            require(
                not isinstance(text, dict),
                f"The name of a constraint may not hold a dot, as env.constraints.{name}... does.",
            )
        constraints = {f"env.constraints.{name}": text for name, text in (self.constraints or {}).items()}
        return parsed | {key: parse_comparison(key, str(text)) for key, text in constraints.items() if text is not None}

    @property
    def period_seconds(self) -> float | None:
        """A plain number is in the time column's own units, which are seconds for dates."""
        if self.period is None:
            return None
        match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)\s*([a-z]*)", str(self.period).strip().lower())
        units = [size for names, size in UNITS.items() if match and re.fullmatch(f"({names})s?", match[2] or "s")]
        if not (match and units and 0 < float(match[1]) * units[0] < math.inf):
            raise UserError(f"env.period must be a length of time, such as 500ms, 30s, 10min or 1h, not {self.period}.")
        return float(match[1]) * units[0]


def _are_names(names: Any) -> bool:
    return all(type(name) in (str, int) for name in as_list(names))


def _require_time_format(pattern: str | None) -> None:
    if pattern is None:
        return
    require("%" in pattern, f"env.time_format must be a strptime pattern, such as '%d/%m/%Y %H:%M', not {pattern}.")
    try:
        datetime.strptime(datetime(2026, 1, 31).astimezone().strftime(pattern), pattern)
    except (ValueError, re.error) as error:
        raise UserError(f"env.time_format={pattern} is not a strptime pattern: {first_line(error)}.") from error
