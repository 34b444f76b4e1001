"""How much an actor should copy the data."""

from torch import Tensor

SMALLEST_ERROR = 1e-3


def imitation_weight(error: Tensor, variance: float) -> Tensor:
    """The precision of a guess of the logged action, beyond that of explaining half the actions' variance.

    `error` is a predictor's mean squared error. One deterministic policy, whose data says nothing of other
    actions, gets a large weight. Mostly random behaviour gets none at all: near an optimum Q is so flat
    that even a small pull towards the mean of the noise would outweigh it.
    """
    return (1 / error.clamp(min=SMALLEST_ERROR) - 2 / max(variance, 10 * SMALLEST_ERROR)).clamp(min=0)
