"""Temporal-difference targets and errors."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rrl.losses.masked import masked_mean, same_shape

MAX_HORIZON = 1e4  # steps; used in place of the infinite horizon of gamma=1


def standardize_rewards(reward: Tensor, terminated: Tensor, shift: float, std: float, gamma: float) -> Tensor:
    """(reward - shift) / std; all `[*batch, T]`.

    A terminal step also takes the shift of all the steps that would have followed it, so that the best policy does not
    change. That matters online, where episodes may terminate although none in the data did.
    """
    later_steps = gamma / max(1 - gamma, 1 / MAX_HORIZON) * terminated
    return (reward - shift - shift * later_steps) / std


def td_target(reward: Tensor, terminated: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """One-step target; all `[*batch, T]`. Truncation is not termination, so it still bootstraps."""
    same_shape(reward, terminated, next_value)
    return reward + gamma * torch.where(terminated, 0.0, next_value)


def multi_step_target(
    reward: Tensor,
    terminated: Tensor,
    next_value: Tensor,
    mask: Tensor,
    gamma: float,
    steps: int,
    lam: float | None = None,
) -> Tensor:
    """The λ-return that looks at most `steps` ahead, which with no `lam` is the n-step return; all `[*batch, T]`.

    It bootstraps sooner where the row, or the part of it that `mask` keeps, ends.
    Sutton and Barto 2018, "Reinforcement Learning: An Introduction", section 12.3.
    """
    same_shape(reward, mask)
    continues = pad(mask[..., 1:], (0, 1))
    target = td_target(reward, terminated, next_value, gamma)
    for _ in range(min(steps, mask.shape[-1]) - 1):
        future = torch.where(continues, next_value.lerp(target.roll(-1, -1), 1.0 if lam is None else lam), next_value)
        target = td_target(reward, terminated, future, gamma)
    return target


def lambda_returns(reward: Tensor, discount: Tensor, next_value: Tensor, lam: float) -> Tensor:
    """The λ-return from each step to the row's end, with a `discount` for each step; all `[*batch, T]`."""
    same_shape(reward, discount, next_value)
    own, carried = reward + discount * (1 - lam) * next_value, discount * lam
    returns = [next_value[..., -1]]
    for now, weight in zip(own.unbind(-1)[::-1], carried.unbind(-1)[::-1], strict=True):
        returns.append(torch.addcmul(now, weight, returns[-1]))
    return torch.stack(returns[:0:-1], -1)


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
    """Squared error, weighted by `expectile` where `target` > `value`, else by 1 - `expectile`; all `[*batch, T]`."""
    same_shape(value, target)
    return masked_mean(torch.where(target > value, expectile, 1 - expectile) * (target - value).square(), mask)
