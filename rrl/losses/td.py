"""Temporal-difference targets and errors."""

import torch
from torch import Tensor

from rrl.losses.masked import masked_mean, same_shape


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """One-step target; all `[*batch, T]`. A time limit is not an end, so it still bootstraps."""
    same_shape(reward, terminated, next_value)
    return reward + gamma * torch.where(terminated, 0.0, next_value)


def double_q_value(q: Tensor, target_q: Tensor) -> Tensor:
    """The target network's value `[...]` of the online network's choice; both `[..., n]`.

    Van Hasselt et al. 2016, "Deep Reinforcement Learning with Double Q-learning".
    """
    same_shape(q, target_q)
    return target_q.gather(-1, q.argmax(-1, keepdim=True)).squeeze(-1)


def td_loss(q: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Mean squared error; all `[*batch, T]`."""
    same_shape(q, target)
    return masked_mean((q - target).square(), mask)
