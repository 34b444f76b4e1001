"""Optimiser steps and target networks, shared by the algorithms."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rrl.nn.precision import uncast
from rrl.ranks import pool_gradients

Network = TypeVar("Network", bound=nn.Module)

AVERAGING = 10


def adam(rates: Iterable[tuple[nn.Module, float]]) -> torch.optim.Adam:
    """One optimiser for several modules, each at its own rate. They must be on their device already."""
    groups: list[dict[str, Any]] = [{"params": list(module.parameters()), "lr": rate} for module, rate in rates]
    on_meta = any(p.is_meta for group in groups for p in group["params"])  # which has no fused kernel
    return torch.optim.Adam(groups, fused=not on_meta)


def descend(optimizer: torch.optim.Optimizer, losses: dict[str, Tensor]) -> None:
    """One backward pass for all the losses; each has detached what it must not train."""
    optimizer.zero_grad()
    terms = list(losses.values())
    with uncast(terms[0].device):
        torch.autograd.backward(terms)
    pool_gradients(optimizer)
    optimizer.step()


def target_of(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float | Tensor) -> None:
    """Move the target's weights a share `tau` of the way to the online network's."""
    ours: list[Tensor] = list(target.parameters())
    theirs: list[Tensor] = list(online.parameters())
    if isinstance(tau, Tensor):
        torch._foreach_lerp_(ours, theirs, tuple(tau for _ in ours))
    else:
        torch._foreach_lerp_(ours, theirs, tau)


def average_in(average: nn.Module, online: nn.Module, updates: Tensor) -> None:
    """Keep `average` a mean of the weights over about the last tenth of the `updates`, and count this one.

    It does what a falling learning rate would, with no need to know when the run ends.
    """
    follow(average, online, AVERAGING / (AVERAGING + updates))
    updates.add_(1)
