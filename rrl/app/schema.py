"""The config's schema, and the check of plain settings against it."""

import math
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rrl.algos import ALGORITHMS
from rrl.analysis.valuation import READINGS
from rrl.app.settings import Settings
from rrl.data import d4rl
from rrl.data.tables.columns import check_mapping
from rrl.errors import UserError, require, suggest
from rrl.nn.encoder import ModelConfig
from rrl.runtime.collector import OnlineConfig
from rrl.runtime.rollout import EvalConfig
from rrl.runtime.trackers import LoggerConfig
from rrl.runtime.train_config import TrainConfig

Section = TypeVar("Section")
_TYPE_NAMES = {
    int: "a whole number",
    int | str: "a whole number, or episode",
    float: "a number",
    bool: "true or false",
    str: "text",
    list[int]: "a list of whole numbers, such as [2,3]",
}


@dataclass
class EnvConfig:
    id: str | None
    kwargs: dict[str, Any]
    dataset: str | None
    observe: Any
    observe_sets: dict[str, Any]
    action_type: str | None
    d4rl_scale: str | None
    num_envs: int = 4
    vectorization: str = "sync"
    columns: dict[str, Any] | None = None
    ends: str | None = None
    light: bool = False

    def __post_init__(self) -> None:
        check_mapping(self.columns or {})
        require(self.ends in (None, "terminated", "truncated"), "env.ends is terminated or truncated.")
        require(1 <= self.num_envs <= 4096, "env.num_envs must lie between 1 and 4096.")
        require(self.vectorization in ("sync", "async"), "env.vectorization is sync or async.")
        require(self.action_type in (None, "discrete", "continuous"), "env.action_type is discrete or continuous.")
        require(self.d4rl_scale in (None, *d4rl.SCALES), f"env.d4rl_scale is one of {', '.join(d4rl.SCALES)}.")
        if isinstance(self.observe, str) and self.observe not in self.observe_sets:
            hint = suggest(self.observe, self.observe_sets) if self.observe_sets else "Only presets define names."
            raise UserError(f"env.observe={self.observe} is not defined. {hint} A list always works: [0,1] or [image].")
        seen = self.observed
        require(
            seen is None or (isinstance(seen, list) and seen and all(type(entry) in (int, str) for entry in seen)),
            f"env.observe must be null, a name, or a list of indices or keys such as [0,1], not {seen}.",
        )

    @property
    def observed(self) -> list[int | str] | None:
        return self.observe_sets[self.observe] if isinstance(self.observe, str) else self.observe


@dataclass
class Config:
    algo: Any  # the schema that ALGORITHMS gives for its name
    model: ModelConfig
    env: EnvConfig
    train: TrainConfig
    online: OnlineConfig
    eval: EvalConfig
    logger: LoggerConfig
    device: str
    seed: int
    out: str | None

    def __post_init__(self) -> None:
        require(
            self.eval.updates is None or READINGS <= self.eval.updates < 1e12,
            f"eval.updates must be a whole number, {READINGS} or more, not {self.eval.updates}.",
        )
        require(0 <= self.seed < 2**63, "seed must be 0 or more, and below 2**63.")
        require(
            getattr(self.algo, "n_step", 1) <= (self.train.slice_steps or math.inf),
            f"algo.n_step cannot look beyond a slice: it must be at most train.seq_len, which is {self.train.seq_len}.",
        )


def check(settings: Settings) -> Config:
    """The typed config, or an error that names the key."""
    name = settings["algo"].get("name") if isinstance(settings.get("algo"), dict) else None
    require(name, "The algo file names no algorithm. Start it with the line `defaults: [cql, _self_]`.")
    require(str(name) in ALGORITHMS, f"There is no algorithm {name!r}. {suggest(str(name), ALGORITHMS)}")
    schemas = {field.name: field.type for field in fields(Config)} | {"algo": ALGORITHMS[str(name)].schema}
    sections = {key: schema for key, schema in schemas.items() if hasattr(schema, "__dataclass_fields__")}
    known = [
        *schemas,
        *(f"{key}.{field.name}" for key, schema in sections.items() for field in fields(cast(Any, schema))),
    ]
    for key, value in settings.items():
        for path in [f"{key}.{inner}" for inner in value] if key in sections and isinstance(value, dict) else [key]:
            if path not in known:
                by_ending = [full for full in known if full.endswith("." + path.split(".")[-1])]
                hint = (
                    f"Did you mean {by_ending[0]}?"
                    if by_ending
                    else suggest(path, set(known) - set(sections), "rrl train --cfg job")
                )
                if key not in schemas and isinstance(value, dict):
                    hint += " A config file outside algo/, model/ and env/ must start with `# @package _global_`."
                raise UserError(f"There is no key {path}. {hint}")
    built: dict[str, Any] = {
        key: _build(cast(type, schema), settings.get(key, {}), f"{key}.") for key, schema in sections.items()
    }
    return _build(Config, settings, "", built)


def _build(schema: type[Section], values: Any, prefix: str, built: dict[str, Any] | None = None) -> Section:
    require(isinstance(values, dict), f"{prefix[:-1]} is a group of keys. Set one of them: {prefix}KEY=VALUE.")
    node, arguments = OmegaConf.structured(schema), dict(built or {})
    plain = [field for field in fields(cast(Any, schema)) if field.name not in arguments]
    for field in plain:
        # A key with a default is one that the configs of earlier runs lack.
        given = values.get(field.name, field.default)
        require(given is not MISSING, f"{prefix}{field.name} is missing from the config.")
        try:
            whole = (
                field.type in (int, int | None, int | str) and isinstance(given, float) and given.is_integer()
            )  # such as 1e6
            node[field.name] = int(given) if whole else given
            value = node[field.name]
            arguments[field.name] = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            kinds = (name for kind, name in _TYPE_NAMES.items() if field.type in (kind, cast(Any, kind) | None))
            wanted = next(kinds, "a mapping, such as {name: value}")
            raise UserError(f"{prefix}{field.name} must be {wanted}, not {given!r}.") from error
    return schema(**arguments)
