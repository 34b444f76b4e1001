"""Runs a function once a module has been imported, so that rrl need not import that module itself."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.util import find_spec
from typing import Any


def on_import(name: str, action: Callable[[Any], object]) -> None:
    class Finder(MetaPathFinder):
        busy = False

        def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
            if fullname != name or self.busy:
                return None
            self.busy = True  # the usual finders do the finding
            spec: Any = find_spec(name)
            self.busy = False
            if spec:
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), action(module))
            return spec

    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
