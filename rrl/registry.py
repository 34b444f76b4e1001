"""Finds algorithms, memories, actors and readers by name. Each registers itself when its module is imported.

Only three kinds of plug-in are imported: rrl's own, an installed package's entry point, and those that the user
lists in `plugins`. A plug-in name that comes from a stored file is only shown in messages.
"""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, Generic, NamedTuple, TypeVar, cast

from rrl.core import UserError, first_line, require, shell_argument, suggest

Entry = TypeVar("Entry")
PACKAGE = Path(__file__).resolve().parent
# A wheel carries the configs inside the package; a clone has them beside it.
CONFIG_DIR = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


class Algorithm(NamedTuple):
    config: Any
    continuous: type | None  # the learner for each kind of action
    discrete: type | None


class MemoryType(NamedTuple):
    config: Any
    module: type


class Registry(Generic[Entry]):
    def __init__(self, key: str, entry_point_group: str, package: str | None = None) -> None:
        """Each module directly in `package` defines the built-in entry of the same name."""
        self.key, self.entry_point_group = key, entry_point_group
        self.entries: dict[str, Entry] = {}
        self.modules: dict[str, str] = {}  # the module that registered each entry
        found = iter_modules([str(PACKAGE.joinpath(*package.split(".")))]) if package else ()
        self.built_in = {module.name: f"rrl.{package}.{module.name}" for module in found if not module.ispkg}

    @cached_property
    def installed(self) -> dict[str, str]:
        return {point.name: point.module for point in entry_points(group=self.entry_point_group)}

    def names(self) -> list[str]:
        """Imports nothing, so that `rrl --help` stays quick."""
        return sorted({*self.built_in, *self.installed, *self.entries})

    def add(self, name: str, entry: Entry, module: str) -> None:
        """A module may register a name again, as a notebook does when a cell is run twice."""
        if not re.fullmatch(r"\w[\w-]*", name):
            raise UserError(f"The {self.key} name {name!r} may hold only letters, digits, _ and -.")
        owner = self.built_in.get(name) or self.modules.get(name, module)
        require(owner == module, f"{module} registers the {self.key} {name}, which {owner} already defines. Rename it.")
        self.entries[name], self.modules[name] = entry, module

    def get(self, name: str, stored_plugins: Sequence[str] = ()) -> Entry:
        """`stored_plugins` are the modules that a stored file says it was made with."""
        if name not in self.entries and (module := self.built_in.get(name) or self.installed.get(name)):
            _import(module)
        if name in self.entries:
            return self.entries[name]
        modules = ",".join(map(str, stored_plugins))
        problem = f"{self.key}={name} comes from a plug-in that is not loaded"
        require("__main__" not in stored_plugins, f"{problem}. Run the notebook cell or script that defines it first.")
        remedy = f"Install its package or, if you trust it, add {shell_argument('plugins', f'[{modules}]')}"
        require(not modules, f"{problem}: {modules}. {remedy} (in Python, import it first).")
        raise UserError(f"There is no {self.key}={name}. {suggest(name, self.names())}")

    def plugin_of(self, name: str) -> list[str]:
        """The entry's module, or nothing for a built-in entry."""
        return [] if name in self.built_in else [self.modules[name]]


ALGORITHMS = Registry[Algorithm]("algo", "rrl.algorithms", "algos")
MEMORIES = Registry[MemoryType]("model", "rrl.memories", "nn.memory")
ACTORS = Registry[type]("model.actor", "rrl.actors", "nn.actors")
READERS = Registry[Callable[..., Any]]("reader", "rrl.readers")  # by file extension, without the dot
REGISTERED_GROUPS: dict[str, Registry] = {"algo": ALGORITHMS, "model": MEMORIES}


def load_plugins(modules: object) -> None:
    """Import the modules that the user named. They may be installed, or lie in the working folder."""
    names = [modules] if isinstance(modules, str) else modules or []
    valid = isinstance(names, list) and all(re.fullmatch(r"\w+(\.\w+)*(?<!\.py)", str(name)) for name in names)
    require(valid, f"plugins must be a list of module names without .py, such as [my_plugin], not {modules}.")
    if names and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that a local file cannot hide an installed package
    for name in cast(list, names):
        _import(str(name))


def _import(module: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        raise UserError(f"The plug-in {module} cannot be imported: {first_line(error)}.") from error


def choices(group: str, folders: Iterable[Path] = (CONFIG_DIR,)) -> list[str]:
    registered = REGISTERED_GROUPS[group].names() if group in REGISTERED_GROUPS else []
    return sorted({*registered, *(path.stem for folder in folders for path in (folder / group).glob("*.yaml"))})
