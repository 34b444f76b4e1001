"""The interface of a memory, whose recurrent hidden state is called the carry. Each file here defines one memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rrl.config import ModelConfig
from rrl.nn.heads import no_autocast
from rrl.registry import MEMORIES, MemoryType

WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")  # of each layer of torch's RNNs
MAX_FUSED_STEPS = 65_535  # cuDNN refuses a longer sequence


class Memory(nn.Module):
    """A subclass is built from `(input_size, config)`, and defines either `step` or `forward`."""

    zero_carry: Tensor

    def __init__(self, carry_shape: tuple[int, ...], output_size: int) -> None:
        super().__init__()
        self.carry_shape, self.output_size = carry_shape, output_size
        self.register_buffer("zero_carry", torch.zeros(carry_shape), persistent=False)

    def initial_carry(self) -> Tensor:
        """The carry `[*carry_shape]` at the start of an episode."""
        return self.zero_carry

    def step(self, x: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """From `x` `[B, input_size]` and `carry` `[B, *carry_shape]` to `[B, output_size]` and the next carry."""
        raise NotImplementedError

    def forward(self, x: Tensor, carry: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From `x` `[B, T, input_size]` to `[B, T, output_size]` and the last carry.

        `first` `[B, T]` marks the steps before which the carry is reset, and is None if there are none, as in training.
        Apply its values as a mask and never in an `if`, so that the memory works under `vmap` and in ONNX.
        """
        outputs = []
        for time, inputs in enumerate(x.unbind(1)):
            if first is not None:
                carry = torch.where(first[:, time].reshape(-1, *[1] * (carry.ndim - 1)), self.initial_carry(), carry)
            output, carry = self.step(inputs, carry)
            outputs.append(output)
        return torch.stack(outputs, 1), carry

    def run_with(self, others: Sequence["Memory"], x: Tensor) -> Sequence[Tensor]:
        """The outputs of this memory and of `others` like it, which all read `x` from their initial carry."""
        return [it(x, it.initial_carry().expand(len(x), *it.carry_shape).clone())[0] for it in (self, *others)]


def register_memory(name: str, memory: type[Memory], config: type[ModelConfig] = ModelConfig) -> None:
    """Make `model=name` available. `config` is a frozen dataclass with the memory's own keys and their defaults."""
    MEMORIES.add(name, MemoryType(config, memory), memory.__module__)


class TorchRNN(Memory):
    """Runs torch's fused kernel when no resets are given, and otherwise a masked cell on the same weights."""

    def __init__(self, rnn: nn.LSTM | nn.GRU, states: int) -> None:
        super().__init__((states, rnn.num_layers, rnn.hidden_size), rnn.hidden_size)
        self.rnn = rnn

    def fused(self, x: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """`carry` is in torch's order here: `[states, layers, B, H]`."""
        raise NotImplementedError

    def cell(self, from_input: Tensor, from_hidden: Tensor, carry: Tensor) -> Tensor:
        """One layer's next carry `[B, states, H]`, from the input's and the state's gate terms `[B, gates * H]`."""
        raise NotImplementedError

    def stacked(self, x: Tensor, count: int) -> Any:
        """The function of `rrl.nn.stacked_rnn` for `count` such memories on `x`, or None if it is no faster."""
        return None

    def run_with(self, others: Sequence[Memory], x: Tensor) -> Sequence[Tensor]:
        memories: Any = (self, *others)
        if not x.is_cpu or torch.is_autocast_enabled("cpu") or not (function := self.stacked(x, len(memories))):
            return super().run_with(others, x)
        x = x[None]
        for layer in zip(*(it.rnn.all_weights for it in memories), strict=True):
            x = function.apply(x, None, *(weight for weights in layer for weight in weights))
        return [y if it.rnn.weight_hh_l0.requires_grad else y.detach() for it, y in zip(memories, x, strict=True)]

    def forward(self, x: Tensor, carry: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if first is None:
            # Under any autocast cuDNN's kernel uses float16, in which small gradients vanish.
            with no_autocast(x.device) if x.is_cuda else nullcontext():
                pieces, carry = [], carry.movedim(0, 2).contiguous()
                for piece in x.split(MAX_FUSED_STEPS, 1):
                    y, carry = self.fused(piece, carry)
                    pieces.append(y)
            return torch.cat(pieces, 1) if len(pieces) > 1 else y, carry.movedim(2, 0)
        carries = []
        for layer, layer_carry in enumerate(carry.unbind(2)):
            w_input, w_hidden, b_input, b_hidden = (getattr(self.rnn, f"{name}_l{layer}") for name in WEIGHT_NAMES)
            outputs = []
            for from_input, reset in zip(linear(x, w_input, b_input).unbind(1), first.unbind(1), strict=True):
                layer_carry = torch.where(reset[:, None, None], 0.0, layer_carry)
                layer_carry = self.cell(from_input, linear(layer_carry[:, 0], w_hidden, b_hidden), layer_carry)
                outputs.append(layer_carry[:, 0])
            x = torch.stack(outputs, 1)
            carries.append(layer_carry)
        return x, torch.stack(carries, 2)
