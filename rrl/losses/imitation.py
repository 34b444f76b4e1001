"""The behaviour cloning loss, and its weight in an actor's loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rrl.data import Scalars
from rrl.losses.masked import masked_mean, same_shape
from rrl.nn import action_std, greedy_action

MIN_ERROR = 1e-3
ERROR_SMOOTHING = 0.01  # the step size of the moving average of the error that `imitation_weight` takes


def cloning_losses(output: Tensor, actions: Tensor, mask: Tensor, weights: Tensor | float = 1.0) -> Scalars:
    """Fits an actor's `output` `[*steps, 2A]` to `actions` `[*steps, A]`, with `weights` `[*steps]`.

    It uses least squares: a likelihood would spend the network's capacity on the easiest steps, and is infinite at an
    action bound. The standard deviation, which only sampled actions use, is fitted to the size of the errors.
    """
    greedy = greedy_action(output)
    same_shape(greedy, actions)
    error = greedy - actions
    std_error = action_std(output) - math.sqrt(math.pi / 2) * error.detach().abs()  # Gaussian: std = √(π/2) E|x|
    errors = {"imitation_loss": error, "spread_loss": std_error}
    return {name: masked_mean(weights * it.square().mean(-1), mask) for name, it in errors.items()}


def cross_entropy(branches: Sequence[Tensor], logged: Sequence[Tensor]) -> Tensor:
    """`[*steps]`, summed over the `branches` of logits `[*steps, n]`, of which the actions have the `logged` ones."""
    return torch.stack([logits.logsumexp(-1) - own for logits, own in zip(branches, logged, strict=True)]).sum(0)


def imitation_weight(error: Tensor, variance: float) -> Tensor:
    """1 / `error` - 2 / `variance`, which is positive once a predictor explains over half of the actions' variance.

    `error` is the predictor's mean squared error on logged actions. A deterministic behaviour policy, whose data says
    nothing about other actions, gets a large weight. Mostly random behaviour gets none: near an optimum Q is so flat
    that even a small pull towards the mean of the noise would outweigh it.
    """
    return (1 / error.clamp(min=MIN_ERROR) - 2 / max(variance, 10 * MIN_ERROR)).clamp(min=0)
