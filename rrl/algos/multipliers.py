"""Loss weights that tune themselves by gradient descent."""

import math

import torch
from torch import Tensor, nn


class Multiplier(nn.Module):
    """A Lagrange multiplier: a positive weight that grows while its constraint is broken."""

    LOG_RANGE = (math.log(1e-6), math.log(1e6))

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log_value = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        return self.log_value.detach().exp()

    def loss(self, excess: Tensor) -> Tensor:
        """Raises the weight while `excess` is positive, and lowers it otherwise."""
        return -self.log_value * excess.detach()

    @torch.no_grad()
    def keep_in_range(self) -> None:
        """Call after each step: a constraint that cannot be met would otherwise overflow the weight."""
        self.log_value.clamp_(*self.LOG_RANGE)
