"""Long short-term memory."""

import torch
from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.nn import TorchRNN, register_memory
from rrl.nn.stacked_rnn import StackedLSTM

MIN_STACKED_UNITS = 2048  # in a step, over all rows; with fewer, torch's fused kernel is faster


class LSTM(TorchRNN):
    def __init__(self, input_size: int, config: ModelConfig) -> None:
        super().__init__(nn.LSTM(input_size, config.hidden_size, config.num_layers, batch_first=True), states=2)

    def fused(self, x: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        y, (hidden, cell) = self.rnn(x, (carry[0], carry[1]))
        return y, torch.stack([hidden, cell])

    def stacked(self, x: Tensor, count: int) -> type[StackedLSTM] | None:
        return StackedLSTM if count * len(x) * self.output_size >= MIN_STACKED_UNITS else None

    def cell(self, from_input: Tensor, from_hidden: Tensor, carry: Tensor) -> Tensor:
        input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
        cell = forget_gate.sigmoid() * carry[:, 1] + input_gate.sigmoid() * candidate.tanh()
        return torch.stack([output_gate.sigmoid() * cell.tanh(), cell], 1)


register_memory("lstm", LSTM)
