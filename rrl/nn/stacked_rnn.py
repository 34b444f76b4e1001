"""One layer of S LSTMs or GRUs as one recurrence, with a hand-written backward pass. It is for float32 on the CPU.

A step is one batched product and a few passes in place. Each tanh is computed as 2 sigmoid(2 x) - 1, which is three
times as fast. The tests compare values and gradients with those of torch's own layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable


def _step_inputs(x: Tensor, first: Tensor | None, count: int, width: int) -> Tensor:
    """`[S, T+1, B, H+I+1]`: each step's hidden state, to be filled in later, its input, and a 1 for the bias."""
    _, rows, steps, size = x.shape
    inputs = x.new_empty(count, steps + 1, rows, width + size + 1)
    inputs[:, 0, :, :width] = 0 if first is None else first
    inputs[:, :-1, :, width:-1] = x.transpose(1, 2)
    inputs[..., -1] = 1
    return inputs


def _by_kind(weights: Sequence[Tensor]) -> list[Tensor]:
    """From each layer's four tensors in torch's order to four stacks."""
    return [torch.stack([*weights[kind::4]]) for kind in range(4)]


def _learning(ctx: Any) -> int:
    """How many of the first layers need a backward pass. Target networks come last, and need none."""
    of_x, of_first, *of_weights = ctx.needs_input_grad
    needed = [layer + 1 for layer, wanted in enumerate(of_weights[::4]) if wanted or of_x or of_first]
    return max(needed, default=0)


def _gradients(ctx: Any, of_x: Tensor | None, of_first: Tensor | None, *stacks: Tensor) -> tuple[Tensor | None, ...]:
    """In the order of the arguments. `of_x` is `[S, T*B, I]`, and autograd sums it if the layers share their input."""
    if of_x is not None:
        of_x = of_x.unflatten(1, (ctx.steps, -1)).transpose(1, 2)
    of_weights = [gradient for layer in zip(*stacks, strict=True) for gradient in layer]
    return of_x, of_first, *of_weights, *[None] * (len(ctx.needs_input_grad) - 2 - len(of_weights))


class StackedLSTM(Function):
    """From `x` `[S or 1, B, T, I]` to `[S, B, T, H]`. The state starts at zero, so `first` must be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: None, *weights: Tensor) -> Tensor:
        of_input, of_hidden, input_bias, hidden_bias = _by_kind(weights)
        (count, _, width), (rows, steps) = of_hidden.shape, x.shape[1:3]
        weight = torch.cat([of_hidden, of_input, (input_bias + hidden_bias)[..., None]], -1)
        weight[:, 2 * width : 3 * width] *= 2
        weight = weight.mT.contiguous()
        inputs = _step_inputs(x, first, count, width)
        gates = x.new_empty(steps, count, rows, 4 * width)
        cells = x.new_empty(steps + 1, count, rows, width)  # their negatives, which saves a pass
        squashed = x.new_empty(steps, count, rows, width)  # (1 - tanh(cell)) / 2
        before = cells[0].zero_()
        parts = inputs.unbind(1), gates, *gates.chunk(4, -1), cells[1:], squashed, inputs[:, 1:, :, :width].unbind(1)
        for seen, every, write, forget, candidate, read, cell, half, hidden in zip(*parts, strict=False):
            torch.bmm(seen, weight, out=every).sigmoid_()
            before = torch.addcmul(write, write, candidate, value=-2, out=cell).addcmul_(forget, before)
            torch.addcmul(read, read, torch.add(cell, cell, out=half).sigmoid_(), value=-2, out=hidden)
        ctx.steps = steps
        ctx.save_for_backward(inputs, gates, cells, squashed, of_input, of_hidden)
        return inputs[:, 1:, :, :width].transpose(1, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        count, (inputs, *by_step, of_input, of_hidden) = _learning(ctx), ctx.saved_tensors
        gates, cells, squashed = (part[:, :count].transpose(0, 1) for part in by_step)  # [S, T, B, ...]
        width, of_hidden = of_hidden.shape[-1], of_hidden[:count]
        write, forget, candidate, read = gates.chunk(4, -1)
        # Each gate's gradient is that of the cell or of the output, times a factor that is known beforehand.
        of_gates = torch.addcmul(gates, gates, gates, value=-1, out=gates.new_empty(gates.shape))
        of_write, of_forget, of_candidate, of_read = of_gates.chunk(4, -1)
        of_write.mul_(1 - 2 * candidate)
        of_forget.mul_(cells[:, :-1])
        of_candidate.mul_(write).mul_(-4)
        of_read.mul_(1 - 2 * squashed)
        to_cell = torch.addcmul(squashed, squashed, squashed, value=-1).mul_(read)

        of_cell, of_later = gates.new_zeros(to_cell[:, 0].shape), None  # of the cell's negative
        spread, into_cell = of_cell[:, :, None], of_gates[..., : 3 * width].unflatten(-1, (3, width))
        parts = of_output[:count].transpose(1, 2), of_gates, into_cell, of_read, to_cell, forget
        for of_state, every, three, last, factor, kept in zip(*(part.unbind(1)[::-1] for part in parts), strict=True):
            of_state = of_state if of_later is None else torch.baddbmm(of_state, of_later, of_hidden)
            of_cell.addcmul_(of_state, factor, value=-4)
            three.mul_(spread)
            last.mul_(of_state)
            of_cell.mul_(kept)
            of_later = every
        of_gates = of_gates.flatten(1, 2)
        found = (inputs[:count, :-1].flatten(1, 2).mT @ of_gates).mT
        of_x, bias = of_gates @ of_input[:count] if ctx.needs_input_grad[0] else None, found[..., -1]
        return _gradients(ctx, of_x, None, found[..., width:-1], found[..., :width], bias, bias.clone())


class StackedGRU(Function):
    """From `x` `[S or 1, B, T, I]` and the `first` state `[S, B, H]`, or None for zeros, to `[S, B, T, H]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor | None, *weights: Tensor) -> Tensor:
        of_input, of_hidden, input_bias, hidden_bias = _by_kind(weights)
        (count, _, width), (rows, steps) = of_hidden.shape, x.shape[1:3]
        inputs = _step_inputs(x, first, count, width)
        # The candidate's term from the input is not multiplied by the reset gate, so it is computed apart.
        direct = torch.cat([of_input, input_bias[..., None]], -1)
        candidates = inputs[:, :-1, :, width:].flatten(1, 2) @ (2 * direct[:, 2 * width :]).mT
        candidates, direct[:, 2 * width :] = candidates.unflatten(1, (steps, rows)), 0
        direct[..., -1] += hidden_bias
        weight = torch.cat([of_hidden, direct], -1).mT.contiguous()
        gates, states, minus_one = x.new_empty(steps, count, rows, 3 * width), inputs[..., :width], x.new_full((1,), -1)
        before, *later = states.unbind(1)
        parts = inputs.unbind(1), gates, gates[..., : 2 * width], *gates.chunk(3, -1), candidates.unbind(1), later
        for seen, every, both, reset, keep, recalled, candidate, hidden in zip(*parts, strict=False):
            torch.bmm(seen, weight, out=every)
            both.sigmoid_()
            torch.add(minus_one, candidate.addcmul_(reset, recalled, value=2).sigmoid_(), alpha=2, out=candidate)
            before = torch.lerp(candidate, before, keep, out=hidden)
        ctx.steps = steps
        ctx.save_for_backward(inputs, gates.transpose(0, 1), candidates, of_input, of_hidden)
        return states[:, 1:].transpose(1, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gates, candidates, of_input, of_hidden = (part[: _learning(ctx)] for part in ctx.saved_tensors)
        count, steps, rows, width = candidates.shape
        reset, keep, recalled = gates.chunk(3, -1)
        # Each term's gradient is that of the new state, times a factor that is known beforehand.
        of_terms = gates.new_empty(count, steps, rows, 4, width)
        of_candidate, of_reset, of_keep, of_recalled = of_terms.unbind(3)
        renew = 1 - keep
        torch.addcmul(renew, renew, candidates.square(), value=-1, out=of_candidate)
        torch.mul(of_candidate, reset, out=of_recalled)
        torch.addcmul(of_recalled, of_recalled, reset, value=-1, out=of_reset).mul_(recalled)
        torch.mul(inputs[:, 1:, :, :width] - candidates, renew, out=of_keep)

        of_outputs, of_gates = of_output[:count].unbind(2), of_terms[:, :, :, 1:].flatten(3)
        of_state, earlier = of_outputs[-1], [gates.new_zeros(()), *of_outputs[:-1]]
        parts = [*(part.unbind(1) for part in (of_terms, of_gates, keep)), earlier]
        for terms, three, kept, of_earlier in zip(*map(reversed, parts), strict=True):
            terms.mul_(of_state[:, :, None])
            of_state = torch.addcmul(of_earlier, of_state, kept).baddbmm_(three, of_hidden)
        of_terms, inputs = of_terms.view(count, steps * rows, -1), inputs[:, :-1].flatten(1, 2)
        recurrent = of_terms[..., width:].mT @ inputs[..., :width]
        direct = of_terms.mT @ inputs[..., width:]
        hidden_bias, direct = direct[:, width:, -1], direct[:, : 3 * width].roll(-width, 1)
        of_x = of_terms[..., : 3 * width] @ of_input.roll(width, 1) if ctx.needs_input_grad[0] else None
        of_first = of_state if ctx.needs_input_grad[1] else None
        return _gradients(ctx, of_x, of_first, direct[..., :-1], recurrent, direct[..., -1], hidden_bias)
