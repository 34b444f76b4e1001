"""Gated recurrent unit."""

from dataclasses import dataclass

from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.nn import TorchRNN, register_memory
from rrl.nn.stacked_rnn import StackedGRU


@dataclass(frozen=True, kw_only=True)
class GRUConfig(ModelConfig):
    continuous_lr_scale = 0.3  # at the full rate, CQL's return drifts by tens on Pendulum after it has learned


class GRU(TorchRNN):
    def __init__(self, input_size: int, config: ModelConfig) -> None:
        super().__init__(nn.GRU(input_size, config.hidden_size, config.num_layers, batch_first=True), states=1)

    def fused(self, x: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        y, hidden = self.rnn(x, carry[0])
        return y, hidden[None]

    def stacked(self, x: Tensor, count: int) -> type[StackedGRU]:
        return StackedGRU  # torch has no fused GRU for the CPU

    def cell(self, from_input: Tensor, from_hidden: Tensor, carry: Tensor) -> Tensor:
        (reset_x, update_x, new_x), (reset_h, update_h, new_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
        return candidate.lerp(carry[:, 0], (update_x + update_h).sigmoid())[:, None]


register_memory("gru", GRU, GRUConfig)
