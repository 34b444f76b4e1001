"""The conservative penalty of Kumar et al. 2020, "Conservative Q-Learning for Offline RL"."""

import torch
from torch import Tensor

from rrl.losses.masked import same_shape


def cql_penalty(scores: Tensor, logged_q: Tensor) -> Tensor:
    """The logsumexp of `scores` `[..., N]` minus `logged_q` `[...]`.

    For discrete actions the scores are every action's Q. For continuous ones they are the
    candidates' Q minus their log-densities, which estimates the integral of exp Q (times N).
    """
    soft_maximum = scores.logsumexp(-1)
    same_shape(soft_maximum, logged_q)
    return soft_maximum - logged_q


def uniform_near(actions: Tensor, radius: Tensor | float, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Uniform draws `[..., N, A]` within `radius` of `actions` `[..., A]` and within ±1, from `noise` in [0, 1).

    Also returns their log-density `[..., 1]`.
    """
    actions = actions.clamp(-1, 1)  # padding may hold any value
    low, high = (actions - radius).clamp(min=-1), (actions + radius).clamp(max=1)
    return low[..., None, :] + (high - low)[..., None, :] * noise, -(high - low).log().sum(-1, keepdim=True)


def draw_from_softmax(scores: Tensor) -> Tensor:
    """An index `[...]` with probability softmax(`scores` `[..., N]`).

    The gradient of a logsumexp is the softmax-weighted mean of its terms' gradients, so the drawn
    term's gradient is an unbiased estimate of it. Gumbel noise, unlike `multinomial`, needs no GPU sync.
    """
    return (scores - (-torch.rand_like(scores).log()).log()).argmax(-1)


def draw_steps(mask: Tensor, count: int) -> Tensor:
    """`count` distinct indices into `mask` `[S]`, uniform over its true steps. Padding fills any shortfall."""
    return torch.where(mask, torch.rand_like(mask, dtype=torch.float32), -1.0).topk(count).indices
