"""A policy file holds weights and no code. So it records the activations that a plug-in has swapped in its actor."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules import activation

from rrl.core import UserError

ACTIVATIONS = {name: getattr(nn, name) for name in activation.__all__ if name not in ("MultiheadAttention", "PReLU")}


def swapped_activations(trained: nn.Module, stock: nn.Module) -> dict[str, Any]:
    """By path, the name and the arguments of each. Any other difference from the `stock` network is refused."""
    (ours, theirs), swaps = (dict(it.named_modules(remove_duplicate=False)) for it in (trained, stock)), {}
    for path in sorted((ours.keys() | theirs.keys()) - {""}):
        own, other = ours.get(path), theirs.get(path)
        if type(own) is type(other) and own.extra_repr() == other.extra_repr() and "forward" not in vars(own):  # type: ignore[union-attr]
            continue
        if not {type(own), type(other)} <= set(ACTIVATIONS.values()):
            problem = f"The actor's {path} is not what the model.* keys build, so a policy file could not hold it"
            raise UserError(f"{problem}. Define it with register_actor or register_memory.")
        swaps[path] = type(own).__name__, {key: getattr(own, key) for key in getattr(own, "__constants__", ())}
    unsaved = dict(trained.named_buffers()).keys() - trained.state_dict().keys()
    for path in sorted(unsaved):
        if not torch.equal((buffer := trained.get_buffer(path)).cpu(), stock.get_buffer(path).to(buffer.dtype)):
            raise UserError(f"The actor's buffer {path} is random or has changed. Register it with persistent=True.")
    return swaps


def swap_activations(network: nn.Module, swaps: dict[str, Any]) -> None:
    for path, (name, arguments) in swaps.items():
        network.set_submodule(path, ACTIVATIONS[name](**arguments), strict=True)
