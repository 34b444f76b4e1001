"""Optimiser steps, target networks and Lagrange multipliers."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from rrl.data import Scalars
from rrl.nn import no_autocast
from rrl.runtime.adam import Adam

Module = TypeVar("Module", bound=nn.Module)
Reduction: TypeAlias = Callable[[Tensor], Tensor] | None


def adam(rates: Iterable[tuple[nn.Module, float]]) -> Adam:
    """One optimiser for several modules, each with its own learning rate. They must be on their device already."""
    return Adam((module.parameters(), rate) for module, rate in rates)


def gradient_step(optimizer: Adam, losses: Scalars, mean_over_ranks: Reduction = None) -> None:
    """One backward pass for all the losses, and one step of the optimiser."""
    optimizer.zero_grad()
    terms = list(losses.values())
    with no_autocast(terms[0].device):
        torch.autograd.backward(terms)
    if mean_over_ranks:
        gradients = [parameter.grad for parameter in optimizer.parameters if parameter.grad is not None]
        flat = mean_over_ranks(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
    optimizer.step()


def frozen_copy(network: Module) -> Module:
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float | Tensor) -> None:
    """Move the target's weights a fraction `tau` of the way to the online network's."""
    for target_weight, weight in zip(target.parameters(), online.parameters(), strict=True):
        real = torch.view_as_real if weight.is_complex() else torch.as_tensor
        real(target_weight).lerp_(real(weight), tau)
    for ours, theirs in zip(target.modules(), online.modules(), strict=True):
        if getattr(ours, "track_running_stats", False):  # as in a plug-in's BatchNorm
            for own, other in zip(ours.buffers(), theirs.buffers(), strict=True):
                own.copy_(other)


class Multiplier(nn.Module):
    """A Lagrange multiplier: a positive loss weight that grows while its constraint is violated."""

    LOG_RANGE = (math.log(1e-6), math.log(1e6))

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log_value = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        return self.log_value.detach().exp()

    def loss(self, violation: Tensor) -> Tensor:
        """Raises the weight while `violation` is positive, and lowers it otherwise."""
        return -self.log_value * violation.detach()

    @torch.no_grad()
    def keep_in_range(self) -> None:
        """Call after each step: a constraint that cannot be met would otherwise overflow the weight."""
        self.log_value.clamp_(*self.LOG_RANGE)
