"""A flow-matching policy (Lipman et al. 2023): a velocity field carries Gaussian noise to the logged actions."""

import torch
from torch import Tensor

from rrl.plugin import ActorHead, Batch, ModelConfig, Scalars, Spec, masked_mean, mlp, register_actor


class Flow(ActorHead):
    def __init__(self, feature_size: int, spec: Spec, model: ModelConfig, steps: int = 10) -> None:
        """`model.actor_args.steps` sets the steps of Euler's method."""
        super().__init__()
        self.size, self.steps = spec.actions.size, steps
        self.field = mlp(feature_size + self.size + 1, model.head_sizes, self.size)

    def forward(self, features: Tensor) -> Tensor:
        """The other methods get this output. Here they need the features themselves."""
        return features

    def losses(self, output: Tensor, batch: Batch, weights: Tensor | float = 1.0) -> Scalars:
        noise, time = torch.randn_like(batch.actions), torch.rand_like(batch.actions[..., :1])
        velocity = self.field(torch.cat([output, noise.lerp(batch.actions, time), time], -1))
        errors = (velocity - (batch.actions - noise)).square().mean(-1)
        return {"imitation_loss": masked_mean(weights * errors, batch.mask)}

    def act(self, output: Tensor) -> Tensor:
        return self._integrate(output, output.new_zeros(*output.shape[:-1], self.size))

    def sample(self, output: Tensor, count: int) -> tuple[Tensor, None]:
        features = output[..., None, :].expand(*output.shape[:-1], count, -1)
        return self._integrate(
            features, torch.randn_like(features[..., :1].expand(*features.shape[:-1], self.size))
        ), None

    def _integrate(self, features: Tensor, x: Tensor) -> Tensor:
        for step in range(self.steps):
            x = (
                x
                + self.field(torch.cat([features, x, torch.full_like(x[..., :1], step / self.steps)], -1)) / self.steps
            )
        return x.clamp(-1, 1)


register_actor("flow", Flow)
