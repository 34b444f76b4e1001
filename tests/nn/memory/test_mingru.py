"""The parallel scan and minGRU, against plain loops."""

import pytest
import torch
from torch.nn.functional import layer_norm
from torch.testing import assert_close

from helpers import memory_of
from rrl.nn.memory.mingru import scan


def stepped(keep, add):
    held = [torch.zeros_like(add[:, 0])]
    for step_keep, step_add in zip(keep.unbind(1), add.unbind(1), strict=True):
        held.append(step_keep * held[-1] + step_add)
    return torch.stack(held[1:], 1)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 7, 8, 9, 31, 100, 257])
def test_the_scan_equals_stepping_in_values_and_gradients(steps):
    keep, add, weights = torch.rand(3, 2, steps, 4, dtype=torch.float64)
    inputs = ((keep * (keep > 0.1)).requires_grad_(), (add - 0.5).requires_grad_())
    ours, plain = scan(*inputs), stepped(*inputs)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(held, inputs, weights, materialize_grads=True) for held in (ours, plain)))


def by_the_formula(memory, x, first):
    (layer,), held, outputs = memory.layers, x.new_zeros(len(x), memory.output_size), []
    for step, reset in zip(layer(x).unbind(1), first.unbind(1), strict=True):
        gate, candidate = step.chunk(2, -1)
        outputs.append(torch.where(reset[:, None], 0, held))
        held = (1 - gate.sigmoid()) * outputs[-1] + gate.sigmoid() * candidate.tanh()
    return 3 * layer_norm(torch.stack(outputs, 1), [memory.output_size]), held


@pytest.mark.parametrize("resets", [0, 0.0005])
@pytest.mark.slow
def test_over_10000_steps_float32_stays_close_to_a_float64_loop(resets):
    memory = memory_of("mingru", 3, 16, 1, timescale=100_000)
    x, first, weights = torch.randn(2, 10_000, 3), torch.rand(2, 10_000) < resets, torch.randn(2, 10_000, 16)
    y, carry = memory(x, torch.zeros(2, 1, 16), first if resets else None)
    gradients = torch.autograd.grad(y, list(memory.parameters()), weights)

    plain, last = by_the_formula(memory.double(), x.double(), first)
    assert_close((y, carry[:, 0]), (plain.float(), last.float()), atol=2e-3, rtol=0)
    for ours, theirs in zip(gradients, torch.autograd.grad(plain, list(memory.parameters()), weights), strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_cue_and_its_gradient_outlast_10000_quiet_steps_but_not_a_reset():
    memory = memory_of("mingru", 1, 32, 1, timescale=100_000)
    x, first = torch.zeros(3, 10_000, 1), torch.zeros(3, 10_000, dtype=torch.bool)
    x[:, 0, 0], first[2, 5] = torch.tensor([1.0, -1, 1]), True
    last = memory(x.requires_grad_(), torch.zeros(3, 1, 32), first)[0][:, -1]
    to_the_cue = torch.autograd.grad(last[:, -1].sum(), x)[0][:, 0, 0]
    assert (last[0] - last[1]).abs().max() > 0.01  # untrained, but well above rounding
    assert to_the_cue[0] != 0 and to_the_cue[2] == 0


def test_gates_that_are_fully_open_or_shut_stay_finite():
    memory, x = memory_of("mingru", 3, 8, 2), (1e4 * torch.randn(2, 500, 3)).requires_grad_()
    y, _ = memory(x, torch.zeros(2, 2, 8))
    assert y.isfinite().all() and torch.autograd.grad(y[..., 0].sum(), x)[0].isfinite().all()
