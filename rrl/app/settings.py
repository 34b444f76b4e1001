"""From `key=value` arguments and YAML files to plain settings, through Hydra."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rrl.app.catalog import CONFIG_DIR
from rrl.errors import UserError, first_line, install_line, require, suggest

Settings = dict[str, Any]
"""A config as nested plain dicts: not yet checked, and with nulls that the data has yet to fill."""
Composed = dict[tuple[str, ...], DictConfig]

PATH_KEYS = ("out", "run", "runs", "video", "dataset", "env.dataset", "train.init_from")
NAME_KEYS = ("algo.name", "model.name", "logger.name")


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
            raise UserError(
                f"{argument!r} cannot be read: {first_line(error)}. Check its brackets and quotes."
            ) from error
        require(
            not override.is_sweep_override(),
            f"{argument} gives several values. A list needs brackets: [{text}]. A sweep needs rrl train -m.",
        )
        values[key] = override.value()
    return values


def compose(values: dict[str, Any], config_dir: str | None = None, composed: Composed | None = None) -> Settings:
    """The built-in configs, then the user's, then `values`. A key that names a group picks a file of it.

    Calls that share `composed` read the same files once.
    """
    composed = {} if composed is None else composed
    loader = config_loader(config_dir)
    picks, rest = _picks(values, loader)
    with explained():
        if (key := tuple(picks)) not in composed:
            config = loader.load_configuration("rrl", picks, RunMode.RUN)
            OmegaConf.set_struct(config, False)
            del config["hydra"]
            composed[key] = config
        return _apply(copy.deepcopy(composed[key]), rest)


def compose_hydra(values: dict[str, Any], overrides: list[str], config_dir: str | None) -> DictConfig:
    """The config that Hydra's plugins take, with rrl's defaults for them. Of `values`, only file picks count."""
    loader = config_loader(config_dir)
    with explained():
        setup_globals()
        overrides = [*_picks(values, loader)[0], *overrides]
        chosen = loader.load_configuration("rrl", overrides, RunMode.MULTIRUN).hydra.runtime.choices
        ours = [f"plugins/{kind}@hydra.{kind}={chosen[f'hydra/{kind}']}" for kind in ("launcher", "sweeper")]
        return loader.load_configuration("rrl", [*ours, *overrides], RunMode.MULTIRUN)


def config_loader(config_dir: str | None) -> ConfigLoaderImpl:
    """Hydra's public entry points keep global state that belongs to the caller, so its loader is used directly."""
    search_path = create_config_search_path(f"file://{CONFIG_DIR}")
    if config_dir is not None:
        folder = Path(config_dir).expanduser().absolute()
        require(folder.is_dir(), f"--config-dir {folder} is not a folder.")
        search_path.prepend("user", f"file://{folder}")  # first, so that a user's file wins over a built-in
    return ConfigLoaderImpl(search_path)


def _picks(values: dict[str, Any], loader: ConfigLoaderImpl) -> tuple[list[str], dict[str, Any]]:
    """Hydra's overrides for the values that pick files, and the other values."""
    picks, rest = [], {}
    for key, value in values.items():
        require(key not in NAME_KEYS, f"Write {key.removesuffix('.name')}={value}, which brings its settings along.")
        if "/" in key or "." in key or not (options := loader.get_group_options(key)):
            rest[key] = value
        elif not (key in ("env", "sweep") and value is None):
            aside = " A simulator's own id goes in env.id." if key == "env" else ""
            require(value in options, f"There is no {key}={value}. {suggest(str(value), options, 'rrl --help')}{aside}")
            picks.append(f"{'' if (CONFIG_DIR / key).is_dir() else '+'}{key}={value}")
    return picks, rest


def load(path: Path, values: dict[str, Any]) -> Settings:
    """A run's saved config, with `values` set in it."""
    with explained():
        config = OmegaConf.load(path)
        require(isinstance(config, DictConfig), f"{path} is not a config. Copy the run again.")
        return _apply(cast(DictConfig, config), values)


def to_yaml(settings: Settings) -> str:
    return OmegaConf.to_yaml(settings)


def to_override(value: Any) -> str:
    """A value in the grammar that `parse` reads."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{to_override(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(to_override, value))}]"
    return QuotedString(value, Quote.double).with_quotes() if isinstance(value, str) else json.dumps(value)


def require_only(values: dict[str, Any], allowed: Sequence[str], command: str) -> None:
    for key in values:
        require(
            any(key == name or key.startswith(f"{name}.") for name in allowed),
            f"rrl {command} does not take {key}. It takes {', '.join(allowed)}.",
        )


def pop_json(values: dict[str, Any]) -> bool:
    as_json = values.pop("json", False)
    require(isinstance(as_json, bool), f"json is true or false, not {as_json!r}.")
    return bool(as_json)


def _apply(config: DictConfig, values: dict[str, Any]) -> Settings:
    """Unknown keys are let in here, for the schema to name."""
    for key, value in values.items():
        OmegaConf.update(config, key, value, merge=isinstance(value, dict) and bool(value))
    return cast(Settings, OmegaConf.to_container(config, resolve=True))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except yaml.YAMLError as error:
        raise UserError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        plugin = re.search(r"Could not find 'hydra/\w+/(joblib|submitit|optuna)", str(error))
        remedy = f" Hydra's {plugin[1]} plugin comes with: {install_line('sweeps')}" if plugin else ""
        if not plugin and re.search(r"'hydra[./](launcher|sweeper)", str(error)):
            remedy = " hydra/launcher= and hydra/sweeper= pick the plugins, which bring their keys: see docs/sweeps.md."
        raise UserError(f"The config cannot be put together: {first_line(error)}.{remedy}") from error
