import pytest
import torch
from torch.testing import assert_close

from helpers import MODELS, memory_of


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_resets_equal_running_each_stretch_alone_in_values_and_gradients(name, layers):
    memory = memory_of(name, 3, 5, layers).double()
    x = torch.randn(4, 9, 3, dtype=torch.float64)
    carry = torch.randn(4, *memory.carry_shape, dtype=torch.float64)
    first = torch.rand(4, 9) < 0.3
    y, last = memory(x, carry, first)

    rows, carries = [], []
    for row in range(4):
        held, outputs = carry[row : row + 1], []
        for step in range(9):
            output, held = memory(x[row : row + 1, step : step + 1], held * ~first[row, step])  # the fused kernel
            outputs.append(output)
        rows.append(torch.cat(outputs, 1))
        carries.append(held)
    assert_close((y, last), (torch.cat(rows), torch.cat(carries)))
    weights = list(memory.parameters())
    assert_close(*(torch.autograd.grad(result.square().sum(), weights) for result in (y, torch.cat(rows))))
