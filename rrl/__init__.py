"""Recurrent offline reinforcement learning. `train` and `load_policy` are the whole Python interface.

Both import on first use, so that `rrl --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rrl.app.train import train
    from rrl.policy import load_policy

__all__ = ["load_policy", "train"]
_HOMES = {"load_policy": "rrl.policy", "train": "rrl.app.train"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rrl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
