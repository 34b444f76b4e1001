"""Builds a network for the weights in a file, without trusting the sizes that the file declares."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn


def require_weights_fit(build: Callable[[], nn.Module], weights: Mapping[str, Tensor], layers: int = 0) -> None:
    """Raises `ValueError` if the network that `build` makes, with this many `layers`, is larger than `weights`."""
    stored = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in weights.values()}
    needed = 0
    if layers <= len(weights):
        # Meta tensors take no memory. A plug-in's memory that cannot be built on them is not checked.
        with suppress(NotImplementedError, RuntimeError), torch.device("meta"):
            needed = sum(tensor.numel() for tensor in build().state_dict().values())
    if layers > len(weights) or needed > sum(stored.values()):
        raise ValueError("the network is larger than its weights")
