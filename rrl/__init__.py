"""Recurrent offline reinforcement learning. docs/python.md describes these functions.

Each is imported on first use, so that `rrl --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rrl.commands.evaluate import evaluate
    from rrl.commands.export import export
    from rrl.commands.inspect import inspect
    from rrl.commands.train import train
    from rrl.policy import load_policy

__all__ = ["evaluate", "export", "inspect", "load_policy", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rrl' has no attribute {name!r}")
    return getattr(import_module("rrl.policy" if name == "load_policy" else f"rrl.commands.{name}"), name)


def __dir__() -> list[str]:
    return __all__
