"""Averages over the steps that are not padding."""

import torch
from torch import Tensor

from rrl.ranks import pool_mean


def same_shape(*tensors: Tensor) -> None:
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise ValueError(f"Shapes must be equal, got {[list(tensor.shape) for tensor in tensors]}.")


def masked_mean(values: Tensor, mask: Tensor, drawn_from: Tensor | None = None) -> Tensor:
    """The mean of `values` where `mask`, of the same shape, is true; under torchrun, over all ranks.

    Where the steps are a sample, `drawn_from` is the mask of those that they stand for.
    """
    same_shape(values, mask)
    steps = mask.sum()
    mean = torch.where(mask, values, 0.0).sum() / steps.clamp(min=1)
    return pool_mean(mean, steps if drawn_from is None else drawn_from.sum())


def masked_std(values: Tensor, mask: Tensor) -> Tensor:
    return masked_mean((values - masked_mean(values, mask)).square(), mask).sqrt()


def masked_mse(prediction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Mean squared error of `[*steps, D]` vectors over the `[*steps]` that `mask` keeps."""
    same_shape(prediction, target)
    return masked_mean((prediction - target).square().mean(-1), mask)
