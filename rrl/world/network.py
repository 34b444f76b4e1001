"""The recurrent part of a world: one memory, and a head for each member of the ensemble."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rrl.nn.stacked_rnn import StackedGRU

LOG_STD_RANGE = (-5.0, 1.0)


class RecurrentEnsemble(nn.Module):
    def __init__(self, inputs: int, action_size: int, outputs: int, members: int, width: int) -> None:
        super().__init__()
        self.memory_size = width * 5 // 8
        self.memory = nn.GRU(inputs, self.memory_size, batch_first=True)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in pairwise([inputs + self.memory_size + action_size, width, width, 2 * outputs + 1]):
            self.weights.append(torch.randn(members, before, after) / before**0.5)
            self.biases.append(torch.zeros(members, 1, after))
        self.weights[-1].data *= 0.1

    def beliefs(self, inputs: Tensor, belief: Tensor | None = None) -> Tensor:
        """`[B, T, inputs + memory_size]`: `inputs` `[B, T, inputs]` beside the memory, which goes on from `belief`."""
        carry = None if belief is None else belief[None, :, -self.memory_size :].contiguous()
        if inputs.is_cpu and inputs.shape[1] > 1 and not torch.is_autocast_enabled("cpu"):
            return torch.cat([inputs, StackedGRU.apply(inputs[None], carry, *self.memory.parameters())[0]], -1)
        return torch.cat([inputs, self.memory(inputs, carry)[0]], -1)

    def forward(self, beliefs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `[N, ...]` inputs, the members' means and standard deviations `[E, N, outputs]`, and end logits."""
        x = torch.cat([beliefs, actions], -1).expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, silu(x) if layer else x, weight)
        mean, raw_std = x[..., :-1].chunk(2, -1)
        low, high = LOG_STD_RANGE
        return mean, (low + (high - low) * raw_std.sigmoid()).exp(), x[..., -1]
