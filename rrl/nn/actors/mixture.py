"""A mixture of squashed Gaussians, for demonstrations with several modes. docs/bc.md gives its loss."""

import torch
from torch import Tensor

from rrl.config import ModelConfig
from rrl.core import require
from rrl.data import Batch, Scalars, Spec
from rrl.losses import masked_mean
from rrl.nn.actors import ActorHead, register_actor
from rrl.nn.actors.gaussian import Gaussian, cloning_losses
from rrl.nn.heads import action_std, greedy_action, mlp

MAX_COMPONENTS = 256
MIXING_WEIGHT = 0.1  # a cross-entropy is larger than a squared error, and would take over the shared layers


class Mixture(ActorHead):
    """The output holds, for each of its K components, a logit and a Gaussian's `2A` numbers."""

    def __init__(self, feature_size: int, spec: Spec, model: ModelConfig, components: int = 5) -> None:
        super().__init__()
        is_count = type(components) is int and 1 <= components <= MAX_COMPONENTS
        require(is_count, f"model.actor_args.components must be a whole number from 1 to {MAX_COMPONENTS}.")
        self.components, self.gaussian, size = components, Gaussian(), spec.actions.size
        self.network = mlp(feature_size, model.head_sizes, components * (1 + 2 * size))
        # Components that start alike would stay alike.
        means = self.network[-1].get_parameter("bias").data.view(components, -1)[:, 1 : 1 + size]
        means.copy_((torch.rand(components, size).argsort(0) + 0.5) * 2 / components - 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features)

    def _parts(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The log-weights `[..., K]` and the Gaussians `[..., K, 2A]`."""
        parts = output.unflatten(-1, (self.components, -1))
        return parts[..., 0].log_softmax(-1), parts[..., 1:]

    def act(self, output: Tensor) -> Tensor:
        """The mean of the heaviest component."""
        log_weights, gaussians = self._parts(output)
        is_heaviest = log_weights.argmax(-1, keepdim=True) == torch.arange(self.components, device=output.device)
        return (greedy_action(gaussians) * is_heaviest[..., None]).sum(-2)

    def sample(self, output: Tensor, count: int) -> tuple[Tensor, Tensor]:
        log_weights, gaussians = self._parts(output[..., None, :].expand(*output.shape[:-1], count, -1))
        chosen = (log_weights - (-torch.rand_like(log_weights).log()).log()).argmax(-1)  # the Gumbel-max trick
        actions = self.gaussian.sample(gaussians.take_along_dim(chosen[..., None, None], -2), 1)[0].flatten(-3)
        return actions, self.log_prob(output[..., None, :], actions)

    def log_prob(self, output: Tensor, actions: Tensor) -> Tensor:
        log_weights, gaussians = self._parts(output)
        return (log_weights + self.gaussian.log_prob(gaussians, actions[..., None, :])).logsumexp(-1)

    def losses(self, output: Tensor, batch: Batch, weights: Tensor | float = 1.0) -> Scalars:
        """A step of EM: each component is fitted by least squares to the actions that it is responsible for."""
        log_weights, gaussians = self._parts(output)
        actions = batch.actions[..., None, :].expand(*log_weights.shape, -1)
        with torch.no_grad():
            fit = torch.distributions.Normal(greedy_action(gaussians), action_std(gaussians), validate_args=False)
            shares = (log_weights + fit.log_prob(actions).sum(-1)).softmax(-1)
        shares = shares * (weights[..., None] if isinstance(weights, Tensor) else weights)
        losses = cloning_losses(gaussians, actions, batch.mask[..., None].expand_as(shares), self.components * shares)
        return losses | {"mixing_loss": MIXING_WEIGHT * masked_mean(-(shares * log_weights).sum(-1), batch.mask)}


register_actor("mixture", Mixture)
