"""Temporal-difference targets and errors."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rrl.losses.masked import masked_mean, same_shape


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """One-step target; all `[*batch, T]`. A time limit is not an end, so it still bootstraps."""
    same_shape(reward, terminated, next_value)
    return reward + gamma * torch.where(terminated, 0.0, next_value)


def multi_step_target(
    reward: Tensor, terminated: Tensor, next_value: Tensor, mask: Tensor, gamma: float, steps: int, lam: float = 1.0
) -> Tensor:
    """The λ-return that looks at most `steps` ahead, which for `lam` 1 is the n-step return; all `[*batch, T]`.

    It bootstraps sooner where the row, or the part of it that `mask` keeps, ends.
    Sutton and Barto 2018, "Reinforcement Learning: An Introduction", section 12.3.
    """
    same_shape(reward, mask)
    goes_on = pad(mask[..., 1:], (0, 1))
    target = td_target(reward, terminated, next_value, gamma)
    for _ in range(min(steps, mask.shape[-1]) - 1):
        onward = torch.where(goes_on, next_value.lerp(target.roll(-1, -1), lam), next_value)
        target = td_target(reward, terminated, onward, gamma)
    return target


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


def expectile_loss(value: Tensor, target: Tensor, mask: Tensor, expectile: float) -> Tensor:
    """Squared error in which a `target` above `value` weighs `expectile`, and one below the rest; all `[*batch, T]`."""
    same_shape(value, target)
    return masked_mean(torch.where(target > value, expectile, 1 - expectile) * (target - value).square(), mask)
