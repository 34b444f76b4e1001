"""Long short-term memory."""

import torch
from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.nn import TorchRNN, register_memory


class LSTM(TorchRNN):
    def __init__(self, input_size: int, config: ModelConfig) -> None:
        super().__init__(nn.LSTM(input_size, config.hidden_size, config.num_layers, batch_first=True), states=2)

    def fused(self, x: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        y, (hidden, cell) = self.rnn(x, (carry[0], carry[1]))
        return y, torch.stack([hidden, cell])

    def cell(self, from_input: Tensor, from_hidden: Tensor, carry: Tensor) -> Tensor:
        input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
        cell = forget_gate.sigmoid() * carry[:, 1] + input_gate.sigmoid() * candidate.tanh()
        return torch.stack([output_gate.sigmoid() * cell.tanh(), cell], 1)


register_memory("lstm", LSTM)
