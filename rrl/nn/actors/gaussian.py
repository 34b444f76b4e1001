"""A Gaussian that a tanh squashes. The output `[..., 2A]` is its mean and its raw standard deviation."""

import math

from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.data import Batch, Scalars, Spec
from rrl.losses.masked import masked_mean, same_shape
from rrl.nn.actors import ActorHead, register_actor
from rrl.nn.heads import action_std, greedy_action, mlp, sample_actions

EDGE = 1 - 1e-4  # the largest action that has a finite atanh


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


class Gaussian(ActorHead):
    """What all heads with this output share."""

    def act(self, output: Tensor) -> Tensor:
        return greedy_action(output)

    def sample(self, output: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return sample_actions(output, count)

    def log_prob(self, output: Tensor, actions: Tensor) -> Tensor:
        actions, std = actions.clamp(-EDGE, EDGE), action_std(output)
        noise = (actions.atanh() - output.chunk(2, -1)[0]) / std
        return (-0.5 * (noise.square() + math.log(2 * math.pi)) - std.log() - (-actions.square()).log1p()).sum(-1)

    def losses(self, output: Tensor, batch: Batch, weights: Tensor | float = 1.0) -> Scalars:
        return cloning_losses(output, batch.actions, batch.mask, weights)


class GaussianHead(nn.Sequential, Gaussian):
    def __init__(self, feature_size: int, spec: Spec, model: ModelConfig) -> None:
        super().__init__(*mlp(feature_size, model.head_sizes, 2 * spec.actions.size))


register_actor("gaussian", GaussianHead)
