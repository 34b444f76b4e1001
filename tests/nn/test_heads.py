import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import CONTINUOUS, config_for, random_episodes
from rrl.data.scales import measure_scales
from rrl.nn.heads import NormalizedRelu, QHeads, greedy_action, sample_actions
from rrl.nn.networks import Critic


def plain_q(head, twin, feature, action):
    """One twin as an ordinary network on the joined input."""
    x = torch.cat([feature, action])
    for depth, (weight, bias) in enumerate(zip(head.weights, head.biases, strict=True)):
        if depth:
            x = ((x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()).relu()
        x = x @ weight[twin] + bias[twin, 0]
    return x[0]


@pytest.mark.parametrize(("rows", "steps", "count"), [(3, 4, 5), (2, 2, 2), (1, 1, 1)])
def test_each_candidate_is_scored_on_its_own_history(rows, steps, count):
    scales = measure_scales(random_episodes(CONTINUOUS), CONTINUOUS)
    critic = Critic(CONTINUOUS, config_for(CONTINUOUS).model, scales)
    frames, before = torch.randn(rows, steps, 3), torch.zeros(rows, steps, 2)
    candidates = torch.randn(rows, steps, count, 2)
    q = critic.head(critic.encoder(frames, before, critic.encoder.initial_carry(rows))[0], candidates)
    assert q.shape == (2, rows, steps, count)
    for twin, row, step, sample in np.ndindex(q.shape):
        history, _ = critic.encoder(frames[row, : step + 1], before[row, : step + 1], critic.encoder.initial_carry())
        assert_close(q[twin, row, step, sample], plain_q(critic.head, twin, history[-1], candidates[row, step, sample]))


def test_candidates_with_rows_and_steps_swapped_are_refused():
    with pytest.raises(ValueError, match="do not match"):
        QHeads(5, CONTINUOUS.actions, [4], True)(torch.zeros(3, 4, 5), torch.zeros(4, 3, 7, 2))


def test_log_densities_are_those_of_a_squashed_gaussian():
    output = torch.tensor([0.5, -1.0, 0.0, -0.7], dtype=torch.float64)
    actions, log_density = sample_actions(output, 40_000)
    raw = actions.atanh()
    assert_close(raw.mean(0), output[:2], atol=0.01, rtol=0)
    assert_close(greedy_action(output), output[:2].tanh())
    normal = torch.distributions.Normal(output[:2], raw.std(0))
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    assert (log_density - squashed.log_prob(actions).sum(-1)).abs().mean() < 0.02


def test_a_saturated_action_has_a_finite_density():
    assert sample_actions(torch.tensor([50.0, 0.0]), 3)[1].isfinite().all()


def test_the_fast_layer_norm_equals_torchs_up_to_the_second_derivative():
    x, direction = torch.randn(2, 3, 5, 8, dtype=torch.float64)
    x, found = x.requires_grad_(), []
    for y in (NormalizedRelu.apply(x - x.mean(-1, keepdim=True)), torch.nn.functional.layer_norm(x, [8]).relu()):
        first = [torch.autograd.grad(y, x, direction, retain_graph=True, create_graph=it)[0] for it in (False, True)]
        found.append([y, *first, *torch.autograd.grad(first[1].square().sum(), x)])
    torch.testing.assert_close(*found)
