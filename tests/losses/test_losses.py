import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from rrl.losses.cql import cql_penalty, draw_from_softmax, draw_steps, uniform_near
from rrl.losses.imitation import imitation_weight
from rrl.losses.masked import masked_mean, masked_mse
from rrl.losses.td import double_q_value, multi_step_target, standardize_rewards, td_loss, td_target


def test_td_target_bootstraps_unless_terminated():
    assert td_target(tensor([1.0, 2.0]), tensor([False, True]), tensor([10.0, math.nan]), 0.5).tolist() == [6, 2]


def test_double_q_takes_the_target_value_of_the_online_choice():
    assert double_q_value(tensor([[1.0, 2.0], [4.0, 3.0]]), tensor([[99.0, 5.0], [6.0, 99.0]])).tolist() == [5, 6]


def test_masked_figures_ignore_decoys():
    values, mask = tensor([[1.0, 1e9], [5.0, -1e9]]), tensor([[True, False], [True, False]])
    assert masked_mean(values, mask) == 3
    assert td_loss(values, torch.full((2, 2), 2.0), mask) == 5
    assert masked_mse(tensor([[1.0, 3.0], [9.0, 9.0]]), torch.zeros(2, 2), tensor([True, False])) == 5
    assert masked_mean(values, torch.zeros_like(mask)) == 0


def test_penalty_by_hand():
    scores = tensor([[1.0, 3.0], [2.0, 2.0]]).log()
    assert_close(cql_penalty(scores, tensor([0.0, 5.0])), tensor([math.log(4), math.log(4) - 5]))


def test_imitation_weight_is_the_precision_gained():
    weights = imitation_weight(tensor([0.6, 0.25, 0.125, 0.0]), variance=0.5)
    assert weights.tolist() == pytest.approx([0, 0, 4, 996])


FLAT, COLUMN, MASK = torch.zeros(3), torch.zeros(3, 1), torch.ones(3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("loss", "arguments"),
    [
        (td_target, (COLUMN, MASK, FLAT, 0.9)),
        (td_loss, (FLAT, COLUMN, MASK)),
        (masked_mean, (COLUMN, MASK)),
        (masked_mse, (COLUMN, torch.zeros(3, 2), MASK)),
        (cql_penalty, (torch.zeros(3, 5), COLUMN)),
        (double_q_value, (torch.zeros(3, 5), COLUMN)),
    ],
)
def test_no_loss_broadcasts(loss, arguments):
    with pytest.raises(ValueError, match="Shapes must be equal"):
        loss(*arguments)


def test_draws_follow_the_softmax():
    odds = tensor([0.1, 0.2, 0.7])
    assert_close(draw_from_softmax(odds.log().expand(50_000, 3) + 40).bincount() / 50_000, odds, atol=0.01, rtol=0)


def test_steps_are_drawn_evenly_from_those_that_are_not_padding():
    mask = tensor([True, False, True, True, False, True])
    counts = torch.cat([draw_steps(mask, 2) for _ in range(2000)]).bincount()
    assert_close(counts / 2000, mask / 2, atol=0.04, rtol=0)
    assert not counts[~mask].any()


def test_multi_step_targets_by_hand():
    reward, value = torch.tensor([[1.0, 2, 4, 99], [1, 2, 4, 8]]), torch.tensor([[10.0, 20, 40, 99], [10, 99, 40, 80]])
    terminated, mask = torch.tensor([[0, 0, 0, 1], [0, 1, 0, 0]]).bool(), torch.tensor([[1, 1, 1, 0], [1] * 4]).bool()
    two_steps = multi_step_target(reward, terminated, value, mask, 0.5, 2)
    assert two_steps[mask].tolist() == [7, 14, 24, 2, 2, 28, 48]
    assert multi_step_target(reward, terminated, value, mask, 0.5, 4, 0.5)[0, :3].tolist() == [6.75, 13, 24]


@pytest.mark.parametrize("batch_shape", [(), (6,), (2, 3)])
@pytest.mark.parametrize(("steps", "lam"), [(1, 1.0), (3, 1.0), (9, 1.0), (3, 0.6), (6, 0.6), (6, 0.0)])
def test_multi_step_targets_are_the_weighted_mean_of_plain_n_step_returns(steps, lam, batch_shape):
    reward, value = torch.randn(2, *batch_shape, 6, dtype=torch.float64)
    terminated, lengths = torch.rand(*batch_shape, 6) < 0.2, torch.randint(1, 7, batch_shape)
    targets = multi_step_target(reward, terminated, value, torch.arange(6) < lengths[..., None], 0.9, steps, lam)

    def n_step(row, start, n):
        total = 0.0
        for ahead in range(n):
            total += 0.9**ahead * reward[row][start + ahead]
            if terminated[row][start + ahead]:
                return total
        return total + 0.9**n * value[row][start + n - 1]

    for row in np.ndindex(batch_shape):
        for start in range(lengths[row]):
            most = min(steps, int(lengths[row]) - start)
            mean = sum((1 - lam) * lam ** (n - 1) * n_step(row, start, n) for n in range(1, most))
            assert float(targets[row][start]) == pytest.approx(
                float(mean + lam ** (most - 1) * n_step(row, start, most))
            )


def test_draws_near_an_action_by_hand():
    draws, log_density = uniform_near(tensor([0.0, 0.75]), 0.5, tensor([[0.0, 0.0], [0.5, 0.5], [1.0, 1.0]]))
    assert draws.tolist() == [[-0.5, 0.25], [0, 0.625], [0.5, 1]]
    assert log_density.tolist() == pytest.approx([-math.log(0.75)])


def test_standardised_rewards_by_hand():
    """The terminal step also takes the shift of the 0.5 / (1 - 0.5) steps that it cuts off."""
    assert standardize_rewards(tensor([5.0, 5.0]), tensor([False, True]), 1.0, 2.0, 0.5).tolist() == [2, 1.5]
