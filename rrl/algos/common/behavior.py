"""The model of the behaviour policy, which is the one that produced the logged actions."""

import torch
from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.data import Batch, Spec
from rrl.losses import ERROR_SMOOTHING, cross_entropy, masked_mean, masked_mse
from rrl.nn import mlp

MIN_ERROR = 1e-4  # for actions within ±1: a hundredth of the half-range counts as no noise


class BehaviorModel(nn.Sequential):
    """A head that predicts the logged action from another network's features, which it does not train.

    `error` is the running mean of its loss. For continuous actions, it estimates the variance of their noise.
    """

    error: Tensor

    def __init__(self, feature_size: int, spec: Spec, model: ModelConfig, initial_error: float) -> None:
        super().__init__(*mlp(feature_size, model.head_sizes[:1], spec.actions.size))
        self.spec = spec
        self.register_buffer("error", torch.tensor(float(initial_error)))

    def forward(self, input: Tensor) -> Tensor:
        """From features `[*steps, F]` to the mean action `[*steps, A]`, or to the logits `[*steps, size]`."""
        output = super().forward(input.detach())
        return output if self.spec.discrete else output.tanh()

    def loss(self, predicted: Tensor, batch: Batch) -> Tensor:
        """The mean squared error of what it `predicted` `[B, T, ...]`, or the cross-entropy."""
        if not self.spec.discrete:
            return masked_mse(predicted, batch.actions, batch.mask)
        choices = self.spec.choices
        errors = cross_entropy(choices.split(predicted), choices.scores_at(predicted, batch.actions))
        return masked_mean(errors, batch.mask)

    def record(self, loss: Tensor) -> None:
        """Call after each gradient step."""
        self.error.lerp_(loss.detach(), ERROR_SMOOTHING)

    def noise(self) -> Tensor:
        """The standard deviation of a logged action's entry, given the history."""
        return self.error.clamp(min=MIN_ERROR).sqrt()


def unexplained_share(error: Tensor, action_variance: float) -> Tensor:
    """The fraction of the logged actions' variance that a model with this `error` does not explain."""
    return (error / max(action_variance, 100 * MIN_ERROR)).clamp(max=1)
