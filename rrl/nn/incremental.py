"""The head of a policy that adds to its previous action, as a controller with integral action does."""

import torch
from torch import Tensor, nn

from rrl.data import ContinuousActions
from rrl.nn.actors.gaussian import EDGE, Gaussian
from rrl.runtime.device import no_autocast

LEAK = 0.1  # the share of a gradient that passes a limit


class IncrementalHead(Gaussian):
    """action = previous action + a linear controller's move + `scale` * the network's output.

    An integrator needs its moves right to a thousandth of the action's range, which a network alone does not reach.
    The linear controller is fitted by least squares, and is not trained. It reads the encoder's own inputs, with which
    the features begin: the frame, its change, the previous action, and a flag at an episode's start.
    """

    weight: Tensor  # [2 * size, 2 * A]: for the move, and for the position that an episode starts from
    bias: Tensor  # [2 * A]
    scale: Tensor  # [A]

    def __init__(self, network: nn.Sequential, size: int, limits: ContinuousActions) -> None:
        """`size` is the count of a frame's numbers."""
        super().__init__()
        self.network, self.size, self.limits = network, size, limits
        self.register_buffer("weight", torch.zeros(2 * size, 2 * limits.size))
        self.register_buffer("bias", torch.zeros(2 * limits.size))
        self.register_buffer("scale", torch.zeros(limits.size))
        self.reset_network()

    def reset_network(self) -> None:
        for parameter in self.network[-1].parameters():
            nn.init.zeros_(parameter[: self.limits.size])

    def forward(self, features: Tensor) -> Tensor:
        """`[..., 2A]`, as for any actor: the Gaussian's mean before the tanh, and its raw standard deviation."""
        (output, raw_std), limits = self.network(features).chunk(2, -1), self.limits
        readings, previous, is_start = features[..., : 2 * self.size + limits.size + 1].split(
            [2 * self.size, limits.size, 1], -1
        )
        with no_autocast(features.device):
            move, resting = (readings @ self.weight + self.bias).chunk(2, -1)
        position = previous + is_start * resting
        action = position + move + self.scale * output
        if limits.rate:
            known = None if limits.actuator else is_start[..., 0] < 0.5
            action = limits.to_move(action, position.clamp(-1, 1), known)
        within = action.clamp(-EDGE, EDGE)
        if action.requires_grad:  # so that a policy that is just beyond a limit can come back
            within = within + LEAK * ((beyond := (action - within).tanh()) - beyond.detach())
        return torch.cat([((1 + within) / (1 - within)).log() / 2, raw_std], -1)
