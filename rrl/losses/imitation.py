"""Copying the data, and how much an actor should."""

import math

from torch import Tensor

from rrl.data import Terms
from rrl.losses.masked import masked_mean, same_shape
from rrl.nn import action_std, greedy_action

SMALLEST_ERROR = 1e-3
ERROR_SMOOTHING = 0.01  # of the running error that `imitation_weight` takes


def cloning_losses(output: Tensor, actions: Tensor, mask: Tensor, weights: Tensor | float = 1.0) -> Terms:
    """Fits an actor's `output` `[*steps, 2A]` to `actions` `[*steps, A]`, with `weights` `[*steps]`.

    By least squares: a likelihood would spend the network on the easiest steps, and is infinite at a bound.
    The deviation, which only sampled actions use, learns the size of the errors.
    """
    greedy = greedy_action(output)
    same_shape(greedy, actions)
    error = greedy - actions
    spread_error = action_std(output) - math.sqrt(math.pi / 2) * error.detach().abs()  # a Gaussian's mean |x| is less
    errors = {"imitation_loss": error, "spread_loss": spread_error}
    return {name: masked_mean(weights * it.square().mean(-1), mask) for name, it in errors.items()}


def imitation_weight(error: Tensor, variance: float) -> Tensor:
    """The precision of a guess of the logged action, beyond that of explaining half the actions' variance.

    `error` is a predictor's mean squared error. One deterministic policy, whose data says nothing of other
    actions, gets a large weight. Mostly random behaviour gets none at all: near an optimum Q is so flat
    that even a small pull towards the mean of the noise would outweigh it.
    """
    return (1 / error.clamp(min=SMALLEST_ERROR) - 2 / max(variance, 10 * SMALLEST_ERROR)).clamp(min=0)
