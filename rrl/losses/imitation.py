"""How much an actor should copy the data."""

from torch import Tensor

SMALLEST_ERROR = 1e-3


def imitation_weight(error: Tensor, variance: float) -> Tensor:
    """The precision that the history adds to a guess of the logged action.

    `error` is a predictor's mean squared error and `variance` the actions' own. Random behaviour gets
    0, and one deterministic policy, whose data says nothing of other actions, gets a large weight.
    """
    return (1 / error.clamp(min=SMALLEST_ERROR) - 1 / max(variance, 10 * SMALLEST_ERROR)).clamp(min=0)
