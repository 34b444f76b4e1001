"""A leaky integrator: each unit is a moving average of its input, over its own timescale."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rrl.plugin import Memory, ModelConfig, register_memory, setting


@dataclass(frozen=True, kw_only=True)
class LeakyConfig(ModelConfig):
    num_layers: int = setting(1, choices=(1,))
    slowest: float = setting(16.0, at_least=1)  # the longest timescale, in steps


class Leaky(Memory):
    rate: Tensor

    def __init__(self, input_size: int, config: LeakyConfig) -> None:
        super().__init__(carry_shape=(config.hidden_size,), output_size=config.hidden_size)
        self.layer = nn.Linear(input_size, config.hidden_size)
        self.first_state = nn.Parameter(torch.zeros(config.hidden_size))
        self.register_buffer("rate", config.slowest ** -torch.linspace(0, 1, config.hidden_size))

    def initial_carry(self) -> Tensor:
        """The state at an episode's start is learned here. By default it is zeros."""
        return self.first_state

    def step(self, x: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is `[B, input_size]` and `carry` `[B, hidden_size]`. The base class loops over time and resets."""
        carry = carry + self.rate * (self.layer(x).tanh() - carry)
        return carry / self.rate.sqrt(), carry


register_memory("leaky", Leaky, LeakyConfig)
