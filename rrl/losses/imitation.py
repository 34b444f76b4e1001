"""The cloning loss for discrete actions, and the weight of imitation in an actor's loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

MIN_ERROR = 1e-3
ERROR_SMOOTHING = 0.01  # the step size of the moving average of the error that `imitation_weight` takes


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
