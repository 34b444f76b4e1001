"""The transformer, against plain loops."""

import pytest
import torch
from torch.nn.functional import layer_norm
from torch.testing import assert_close

from helpers import memory_of


def by_the_formula(memory, x, first):
    """For one row, with one attention for each layer, step and head."""
    x, width = memory.embed(x), [memory.output_size]
    for block in memory.blocks:
        query, key, value = block.project(layer_norm(x, width)).unflatten(1, (3, block.heads, -1)).unbind(1)
        mixed, start = [], 0
        for now in range(len(x)):
            start = now if first[now] else start
            seen, heads = torch.arange(max(start, now - memory.window + 1), now + 1), []
            for head in range(block.heads):
                scores = key[seen, head] @ query[now, head] / key.shape[-1] ** 0.5
                heads.append((scores + 10 * block.distance_bias[head, now - seen]).softmax(0) @ value[seen, head])
            mixed.append(torch.cat(heads))
        x = x + block.merge(torch.stack(mixed))
        x = x + block.dense(layer_norm(x, width))
    return layer_norm(x, width)


@pytest.mark.parametrize(("window", "steps", "layers"), [(2, 1, 1), (5, 4, 2), (5, 70, 2), (66, 140, 1)])
@pytest.mark.parametrize("resets", [0, 0.1])
def test_it_attends_within_its_window_and_its_episode(window, steps, layers, resets):
    memory = memory_of("transformer", 3, 6, layers, window=window, heads=2).double()
    x, first = torch.randn(1, steps, 3).double(), torch.rand(1, steps) < resets
    y, carry = memory(x, memory.initial_carry()[None], first)
    assert_close(y[0], by_the_formula(memory, x[0], first[0]))
    assert carry.shape[1:] == memory.carry_shape == (window - 1, 12 * layers + 1)
    if not resets:
        assert_close(memory.run_with([], x)[0], y)
