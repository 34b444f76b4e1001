"""Recurrent offline reinforcement learning. docs/python.md describes these functions.

Each is imported on first use, so that `rrl --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rrl.core.on_import import on_import

if TYPE_CHECKING:
    from rrl.commands.compare import compare
    from rrl.commands.evaluate import evaluate
    from rrl.commands.export import export
    from rrl.commands.fit import fit
    from rrl.commands.inspect import inspect
    from rrl.commands.train import train
    from rrl.deploy.policy import load_policy
    from rrl.world.stored import load_world

__all__ = ["compare", "evaluate", "export", "fit", "inspect", "load_policy", "load_world", "train"]
_MODULES = {"load_policy": "rrl.deploy.policy", "load_world": "rrl.world.stored"}

# `gymnasium.make("rrl:World-v0")` expects the id to be registered, but a deployed policy must not need Gymnasium.
on_import("gymnasium", lambda gymnasium: gymnasium.register("World-v0", "rrl.world.environment:WorldEnv"))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rrl' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, f"rrl.commands.{name}")), name)


def __dir__() -> list[str]:
    return __all__
