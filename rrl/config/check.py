"""Checks plain settings against the schema, and names the key in every error."""

from collections.abc import Sequence
from dataclasses import MISSING, fields, make_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rrl.config import AlgoConfig, Config, Settings, as_list, dotted
from rrl.core import UserError, require, suggest
from rrl.registry import ACTORS, ALGORITHMS, MEMORIES, REGISTERED_GROUPS

_TYPE_NAMES = {
    int: "a whole number",
    int | str: "a whole number, or episode",
    float: "a number",
    bool: "true or false",
    str: "text",
    list[int]: "a list of whole numbers, such as [2,3]",
    list[str]: "a list of names",
    dict[str, Any]: "a mapping, such as {name: value}",
}


def check(settings: Settings, **known_schemas: type) -> Config:
    """The typed config, in which the keys that the data will choose are still None.

    The schemas of `algo` and `model` come from the registry, unless they are in `known_schemas`.
    """
    schemas = section_schemas()
    for name in schemas:
        require(isinstance(settings.get(name, {}), dict), f"{name} is a group of keys. Set one: {name}.KEY=VALUE.")
    for group, registry in REGISTERED_GROUPS.items():
        chosen, example = settings.get(group, {}).get("name"), "cql" if group == "algo" else "lstm"
        require(chosen, f"The {group} file names no {group}. Start it with the line `defaults: [{example}, _self_]`.")
        schemas[group] = known_schemas.get(group) or registry.get(str(chosen)).config
    _refuse_unknown_keys(settings, schemas)
    sections = {name: build_section(schema, settings.get(name, {})) for name, schema in schemas.items()}
    return build_section(Config, settings, sections)


def section_schemas() -> dict[str, Any]:
    return {key: kind for key, kind in _types(Config).items() if hasattr(kind, "__dataclass_fields__")}


def unknown_key_message(path: str, known: Sequence[str]) -> str:
    if same_ending := [full for full in known if full.endswith(f".{path.split('.')[-1]}")]:
        return f"There is no key {path}. Did you mean {same_ending[0]}?"
    return f"There is no key {path}. {suggest(path, set(known) - set(section_schemas()), 'rrl train --cfg job')}"


def _refuse_unknown_keys(settings: Settings, schemas: dict[str, Any]) -> None:
    known = [*_types(Config), *(f"{name}.{key.name}" for name, schema in schemas.items() for key in fields(schema))]
    for name, value in settings.items():
        for path, given in ((f"{name}.{k}", v) for k, v in value.items()) if name in schemas else [(name, value)]:
            if path in known or (path == "model.timescale" and given is None):  # see `Config.to_settings`
                continue
            key, message = path.split(".")[-1], unknown_key_message(path, known)
            if (registry := REGISTERED_GROUPS.get(name)) and not any(full.endswith(f".{key}") for full in known):
                owners = [f"{name}={it}" for it in registry.built_in if key in _types(registry.get(it).config)]
                require(not owners, f"{path} applies to {', '.join(owners)} only.")
            if name not in known and isinstance(value, dict):
                message += " A config file outside algo/, model/ and env/ must start with `# @package _global_`."
            raise UserError(message)


def build_section(schema: Any, values: Settings, built: Settings | None = None) -> Any:
    """An instance of the dataclass `schema`, from `values` and from the sections that are `built` already."""
    arguments, defaults = dict(built or {}), schema.defaults()
    for key in (key for key in fields(schema) if key.name not in arguments):
        path, kind = schema.prefix + key.name, _types(schema)[key.name]
        if hasattr(kind, "__dataclass_fields__"):
            arguments[key.name] = _inner_section(path, kind, values.get(key.name))
            continue
        given = values.get(key.name, key.metadata.get("if_absent", defaults.get(key.name, MISSING)))
        require(given is not MISSING, f"{path} is missing from the config.")
        arguments[key.name] = None if given is None and key.metadata.get("auto") else _convert(path, kind, given)
    return schema(**arguments)


def _inner_section(path: str, schema: Any, values: Any) -> Any:
    require(isinstance(values, dict | None), f"{path} is a group of keys. Set one: {path}.KEY=VALUE.")
    for key in values or ():
        require(key in _types(schema), f"There is no key {path}.{key}. {suggest(str(key), _types(schema))}")
    return build_section(schema, values or {})


def _convert(path: str, kind: Any, given: Any) -> Any:
    if type(given) in (get_args(kind) if isinstance(kind, UnionType) else (kind,)):
        return given
    if kind in (int, int | None, int | str) and isinstance(given, float) and given.is_integer():
        given = int(given)  # such as 1e6
    require(get_origin(kind) is not Literal, f"Declare {path} with setting(choices=), and not as a Literal.")
    node = OmegaConf.structured(_holder(kind))
    try:
        node.value = given
        return cast(dict, OmegaConf.to_container(node))["value"]
    except OmegaConfBaseException as error:
        wanted = next((name for known, name in _TYPE_NAMES.items() if kind in (known, cast(Any, known) | None)), kind)
        raise UserError(f"{path} must be {wanted}, not {given!r}.") from error


@cache
def _holder(kind: Any) -> type:
    """A dataclass with one field of this type, through which OmegaConf converts a value."""
    return make_dataclass("Holder", [("value", kind)])


@cache
def _types(schema: Any) -> dict[str, Any]:
    hints = get_type_hints(schema)
    return {key.name: hints[key.name] for key in fields(schema)}


def check_stored(settings: Settings, to_train: bool) -> Config:
    """`check`, with an error that names a missing plug-in. Only training needs the algorithm's."""
    flat, plugins = dotted(settings), as_list(settings.get("plugins"))
    MEMORIES.get(str(flat.get("model.name", "lstm")), plugins)
    ACTORS.get(str(flat.get("model.actor", "gaussian")), plugins)
    if (name := flat.get("algo.name")) and not to_train and name not in ALGORITHMS.names():
        shared = {key: value for key, value in settings["algo"].items() if key in ("name", *AlgoConfig.defaults())}
        return check(settings | {"algo": shared}, algo=AlgoConfig)
    ALGORITHMS.get(str(name or "cql"), plugins)
    return check(settings)
