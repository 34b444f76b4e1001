"""Composes plain settings from the config files, the registered defaults and the user's values, through Hydra."""

import copy
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rrl.config import Settings, as_list
from rrl.config.arguments import to_override
from rrl.config.task_file import load_yaml, with_task_file
from rrl.core import UserError, first_line, install_line, require, suggest
from rrl.registry import CONFIG_DIR, REGISTERED_GROUPS, choices, load_plugins

ENV_HINT = " A simulator's id goes in env.id, a log in env.dataset, and a task file ends in .yaml."
_BUILT_IN_CACHE: dict[tuple[str, ...], Settings] = {}
to_yaml = OmegaConf.to_yaml


class Composer:
    """Reads each combination of config files once, since Hydra takes a tenth of a second for one."""

    def __init__(self, config_dir: str | None = None) -> None:
        self.folders, self._cache = [CONFIG_DIR], _BUILT_IN_CACHE
        if config_dir is not None:
            folder = Path(config_dir).expanduser().absolute()
            require(folder.is_dir(), f"--config-dir {folder} is not a folder.")
            self.folders, self._cache = [folder, CONFIG_DIR], {}  # first, so that a user's file wins

    def compose(self, values: dict[str, Any]) -> Settings:
        """The defaults, then the config files, then `values`. A key that names a group picks a file from it."""
        picks, rest = self._split(values)
        if picks not in self._cache:
            self._cache[picks] = cast(Settings, OmegaConf.to_container(self._load(picks)))
        settings = copy.deepcopy(self._cache[picks])
        settings["plugins"] = as_list(rest.pop("plugins", settings.get("plugins")))
        load_plugins(settings["plugins"])
        for group, registry in REGISTERED_GROUPS.items():
            section = settings.get(group)
            if isinstance(section, dict) and (name := rest.pop(f"{group}.name", section.get("name"))):
                settings[group] = {"name": name} | registry.get(str(name)).config.defaults() | section | {"name": name}
        return apply_values(settings, rest)

    def compose_hydra(self, values: dict[str, Any], overrides: list[str]) -> DictConfig:
        """The config with its `hydra` section, including rrl's defaults for the chosen launcher and sweeper."""
        overrides = [*self._split(values)[0], *overrides]
        chosen = self._load(overrides, with_hydra=True).hydra.runtime.choices
        ours = [f"hydra_defaults/{kind}@hydra.{kind}={chosen[f'hydra/{kind}']}" for kind in ("launcher", "sweeper")]
        return self._load([*ours, *overrides], with_hydra=True)

    def _split(self, values: dict[str, Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Hydra's overrides for the values that pick config files, and the remaining values."""
        load_plugins(values.get("plugins"))
        picks, rest = [], {}
        for key, value in with_task_file(values).items():
            group = key.removesuffix(".name")
            require(group == key or group not in ("algo", "model", "logger"), f"Write {group}={value}, not {key}.")
            if "/" in key or "." in key or key == "plugins" or not (options := choices(key, self.folders)):
                rest[key] = value
            elif key in REGISTERED_GROUPS and value not in options:
                rest[f"{key}.name"] = str(value)  # a config file may yet name the plug-in that registers it
            elif not (key in ("env", "sweep", "recipe") and value is None):
                hint = suggest(str(value), options, "rrl --help") + ENV_HINT * (key == "env")
                require(value in options, f"There is no {key}={value}. {hint}")
                picks.append(f"{'' if choices(key) else '+'}{key}={value}")
        return tuple(picks), rest

    def _load(self, overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
        with tempfile.TemporaryDirectory() as stubs, explain_config_errors():
            # Hydra picks only files, so each registered name gets one, which `defaults: [cql, _self_]` also finds.
            for group, registry in REGISTERED_GROUPS.items():
                Path(stubs, group).mkdir()
                own = (path for folder in self.folders for path in (folder / group).glob("*.yaml"))
                for name in set(registry.names()) - {path.stem for path in own}:
                    Path(stubs, group, f"{name}.yaml").write_text(f"name: '{name}'")
            shutil.copy(next(it for folder in self.folders if (it := folder / "rrl.yaml").exists()), stubs)
            search_path = to_override([f"file://{folder}".replace("${", r"\${") for folder in self.folders])
            with _own_hydra(stubs):
                return hydra.compose("rrl", [f"hydra.searchpath={search_path}", *overrides], with_hydra)


@contextmanager
def _own_hydra(config_dir: str) -> Iterator[None]:
    """Hydra's state is global, and the caller may be a Hydra application too, so its state is put back."""
    callers_hydra, callers_version = copy.copy(GlobalHydra.instance()), copy.copy(VersionBase.instance())
    GlobalHydra.instance().clear()
    try:
        with warnings.catch_warnings(action="ignore"):  # that version 1.1, which users' files were written for, is old
            hydra.initialize_config_dir(config_dir, "rrl", version_base="1.1")
        yield
    finally:
        GlobalHydra.set_instance(callers_hydra)
        VersionBase.set_instance(callers_version)


def apply_values(settings: Settings, values: dict[str, Any]) -> Settings:
    """Sets `values` and resolves interpolations. Unknown keys are let in, for `check` to name."""
    with explain_config_errors():
        config = OmegaConf.create(settings)
        for key, value in values.items():
            OmegaConf.update(config, key, value, merge=isinstance(value, dict) and bool(value))
        return cast(Settings, OmegaConf.to_container(config, resolve=True))


def _literal(value: Any) -> Any:
    """Escapes interpolations, so that someone else's config cannot read an environment variable."""
    if isinstance(value, dict):
        return {key: _literal(it) for key, it in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def load_settings(path: Path, values: dict[str, Any]) -> Settings:
    """A run's `config.yaml` with `values` set in it. Only the plug-ins in `values` are imported, never the file's."""
    load_plugins(values.get("plugins"))
    stored = load_yaml(path)
    require(isinstance(stored, dict), f"{path} is not a config. Copy the run again.")
    return apply_values(_literal(stored), {key: value for key, value in values.items() if key != "plugins"})


@contextmanager
def explain_config_errors() -> Iterator[None]:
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
        raise UserError(f"The config cannot be composed: {first_line(error)}.{remedy}") from error
