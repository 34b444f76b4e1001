"""Averages over the steps that are not padding."""

import torch
from torch import Tensor


def same_shape(*tensors: Tensor) -> None:
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise ValueError(f"Shapes must be equal, got {[list(tensor.shape) for tensor in tensors]}.")


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask`, of the same shape, is true."""
    same_shape(values, mask)
    return torch.where(mask, values, 0.0).sum() / mask.sum().clamp(min=1)


def masked_mse(prediction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Mean squared error of `[*steps, D]` vectors over the `[*steps]` that `mask` keeps."""
    same_shape(prediction, target)
    return masked_mean((prediction - target).square().mean(-1), mask)
