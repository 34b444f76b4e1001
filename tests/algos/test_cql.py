"""CQL's losses against their formulas, and its values against known ones."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import (
    CONTINUOUS,
    DISCRETE,
    SPECS,
    bounded_slope,
    build,
    each_tensor,
    everything,
    expected_radius,
    gradients,
    in_float64,
    random_episodes,
)
from rrl.nn.heads import sample_actions

RAW_REWARDS = ("algo.standardize_rewards=false", "algo.reward_scale=1")
WEIGHTS = ("algo.gamma=0.9", "algo.penalty_weight=2", *RAW_REWARDS)


@pytest.mark.parametrize(("imitation", "unexplained"), [(0, 0.002), (0.4, 0.002), (0.4, 0.05), (0.4, 0.3)])
@torch.no_grad()
def test_continuous_losses_equal_a_loop_over_the_formulas(imitation, unexplained, fixed_noise):
    learner, batch = in_float64(CONTINUOUS, *WEIGHTS, "algo.penalty=exact", f"algo.imitation={imitation}")
    learner.behavior.error.fill_(unexplained)
    radius = 0.4 if imitation and unexplained == 0.002 else 0
    pi, now, later = learner.actor(batch), learner.critic.encoder.encode(batch), learner.target.encoder.encode(batch)

    def q(critic, feature, action):
        return critic.head(feature[None], action[None, None]).flatten().tolist()

    td, penalty, value, log_prob, error = [], [], [], [], []
    for b, t in batch.mask.nonzero().tolist():
        next_action = pi[b, t + 1, :2].tanh() if imitation else sample_actions(pi[b, t + 1], 1)[0][0]
        next_value = min(q(learner.target, later[b, t + 1], next_action))
        target = float(batch.rewards[b, t]) + (0 if batch.terminated[b, t] else 0.9 * next_value)
        uniform = [(2 * action - 1, math.log(1 / 4)) for action in torch.rand_like(torch.zeros(10, 2).double())]
        proposed = [zip(*sample_actions(pi[b, step], 10), strict=True) for step in (t, t + 1)]
        if radius:
            low, high = (batch.actions[b, t] - radius).clamp(min=-1), (batch.actions[b, t] + radius).clamp(max=1)
            proposed[1] = [(low + (high - low) * (a + 1) / 2, -math.log((high - low).prod())) for a, _ in uniform]
        scored = [(q(learner.critic, now[b, t], a), density) for a, density in itertools.chain(uniform, *proposed)]
        assert len({tuple(values) for values, _ in scored}) == 30
        for twin, logged in enumerate(q(learner.critic, now[b, t], batch.actions[b, t])):
            td.append((logged - target) ** 2)
            raised = scored[-1][0][twin] if radius else logged
            penalty.append(math.log(sum(math.exp(values[twin] - density) for values, density in scored)) - raised)
        action, density = sample_actions(pi[b, t], 1)
        slope = bounded_slope(learner, now[b, t], action[0], unexplained**0.5)
        value.append(float(slope @ action[0]) if imitation else min(q(learner.critic, now[b, t], action[0])))
        log_prob.append(float(density))
        error.append(float((pi[b, t, :2].tanh() - batch.actions[b, t]).square().mean()))

    expected = {
        "td_loss": np.mean(td),
        "penalty_loss": 2 * np.mean(penalty),
        "actor_loss": 0.1 * np.mean(log_prob) - np.mean(value),
        "temperature_loss": -math.log(0.1) * (np.mean(log_prob) - 2),
    }
    if imitation:
        reach = expected_radius(learner, unexplained) * 0.8 / imitation
        expected["imitation_loss"] = np.mean(error) * 2**0.5 / (2 * reach * unexplained**0.5)
    losses = {name: float(loss) for name, loss in learner.losses(batch)[0].items() if name != "behavior_loss"}
    assert losses == pytest.approx(expected, rel=1e-6)


@torch.no_grad()
def test_discrete_losses_equal_a_loop_over_the_formulas():
    learner, batch = in_float64(DISCRETE, *WEIGHTS)
    q, target_q = learner.critic(batch).numpy(), learner.target(batch).numpy()
    td, penalty = [], []
    for b, t in batch.mask.nonzero().tolist():
        next_value = 0 if batch.terminated[b, t] else target_q[b, t + 1, q[b, t + 1].argmax()]
        logged = q[b, t, batch.actions[b, t]]
        td.append((logged - float(batch.rewards[b, t]) - 0.9 * next_value) ** 2)
        penalty.append(math.log(sum(map(math.exp, q[b, t]))) - logged)
    losses = {name: float(loss) for name, loss in learner.losses(batch)[0].items()}
    assert losses == pytest.approx({"td_loss": np.mean(td), "penalty_loss": 2 * np.mean(penalty)})


@pytest.mark.parametrize(
    ("spec", "options", "shares"),
    [
        (DISCRETE, ["algo.critic_lr=0.1"], (1, 10 / 11, 10 / 12)),
        (CONTINUOUS, ["algo.actor_lr=0.1"], (1, 10 / 11, 10 / 12)),
        (CONTINUOUS, ["algo.actor_lr=0.1", "algo.average_policy=false"], (1, 1, 1)),
    ],
)
def test_the_policy_is_a_running_average_of_the_weights_that_act(spec, options, shares):
    learner, replay = build(spec, *options)
    expected = 0
    for share in shares:
        learner.update(replay.sample(8))
        expected = (1 - share) * expected + share * learner.explorer().head[0].weight.detach()
    assert_close(learner.policy()._actor.head[0].weight.float(), expected)


@pytest.mark.parametrize("penalty", ["exact", "sampled"])
def test_on_a_quadratic_q_the_penalty_is_the_integral(penalty, monkeypatch):
    learner, replay = build(CONTINUOUS, f"algo.penalty={penalty}", "algo.num_repeat_actions=500")

    def quadratic(history, actions, frozen=False):
        return (-2 * actions.square().sum(-1)).expand(*history.shape[:-1], -1)

    monkeypatch.setattr(learner.critic.head, "score", quadratic)
    batch = everything(replay)
    estimate = learner.losses(replace(batch, actions=0 * batch.actions))[1]["penalty"] - math.log(1500)
    integral = (math.sqrt(math.pi / 2) * math.erf(math.sqrt(2))) ** 2  # of exp(-2|a|²) over the square
    assert float(estimate) == pytest.approx(math.log(integral), abs=0.03)


@pytest.mark.learning
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_mean_sampled_gradient_is_the_exact_one(deterministic):
    def mean_gradient(penalty):
        learner, replay = build(CONTINUOUS, f"algo.penalty={penalty}", "algo.num_repeat_actions=3")
        if deterministic:
            learner.behavior.error.fill_(0.002)
        with torch.no_grad():  # a steep Q whose twins disagree, so that a wrong draw would show
            learner.critic.head.weights[0][:, -2:].mul_(8)
            learner.critic.head.weights[-1].mul_(8)
        batch = each_tensor(everything(replay), lambda tensor: torch.cat([tensor[::4]] * 200))
        draws = []
        for _ in range(40 if penalty == "sampled" else 6):
            loss = learner.losses(batch)[0]["penalty_loss"]
            draws.append(torch.cat([loss.detach()[None], *(g.flatten() for g in gradients(learner, loss).values())]))
        return torch.stack(draws).mean(0)

    exact, sampled = mean_gradient("exact"), mean_gradient("sampled")
    assert float(sampled[0]) == pytest.approx(float(exact[0]), rel=0.02)
    assert (sampled[1:] - exact[1:]).norm() < 0.05 * exact[1:].norm()


def fitted_q(spec, episodes, *options, updates):
    """Q of the logged actions along the first episode, with no penalty."""
    fast = (
        "algo.penalty_weight=0",
        "algo.critic_lr=0.01",
        "algo.tau=0.3",
        *["algo.num_repeat_actions=1"] * (not spec.discrete),
    )
    slices = ("model=mlp", "train.seq_len=5", "train.burn_in=0")
    learner, replay = build(spec, *fast, *slices, *RAW_REWARDS, *options, episodes=episodes)
    for _ in range(updates):
        learner.update(replay.sample(32))
    batch = replay.slices(torch.tensor([4]))
    if spec.discrete:
        return learner.critic(batch)[0, :-1].gather(1, batch.actions.T)[:, 0].detach()
    return (
        learner.critic.head(learner.critic.encoder.encode(batch)[:, :-1], batch.actions[:, :, None])[0]
        .flatten()
        .detach()
    )


@pytest.mark.learning
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("terminate", "value"), [(False, 10), (True, 1 / (1 - 0.9 * 0.8))])
def test_a_time_limit_is_not_an_end(spec, terminate, value):
    episodes = random_episodes(spec, [5] * 200)
    ends = (np.arange(1000) % 5 == 4) & terminate
    episodes = replace(episodes, observations=0 * episodes.observations, rewards=np.ones(1000), terminated=ends)
    assert fitted_q(spec, episodes, "algo.gamma=0.9", updates=300).mean() == pytest.approx(value, rel=0.15)


@pytest.mark.learning
@pytest.mark.parametrize("spec", SPECS)
def test_each_reward_belongs_to_its_own_step(spec):
    episodes = replace(random_episodes(spec, [5]), rewards=np.arange(1.0, 6))
    assert_close(fitted_q(spec, episodes, "algo.gamma=0", updates=150), torch.arange(1.0, 6), atol=0.1, rtol=0)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("factor", "offset"), [(1000, 0), (0.001, 0), (1, 100)])
def test_the_datas_units_change_no_update(spec, factor, offset):
    def metrics(episodes):
        learner, replay = build(spec, episodes=episodes)
        return [learner.update(replay.sample(8)) for _ in range(3)]

    plain = random_episodes(spec, terminate=bool(not offset))
    moved = replace(plain, observations=factor * plain.observations + offset, rewards=factor * plain.rewards + offset)
    assert_close(metrics(moved), metrics(plain), atol=1e-3, rtol=1e-3)


@pytest.mark.learning
def test_q_keeps_the_rewards_sign_on_data_from_one_deterministic_policy():
    """Every reward is 1, so the true value is 10."""
    episodes = random_episodes(CONTINUOUS, [5] * 200, terminate=False)
    episodes = replace(episodes, actions=0 * episodes.actions, rewards=np.ones(1000))
    options = ("algo.gamma=0.9", "algo.penalty_weight=1", "algo.actor_lr=0.01")
    q = fitted_q(CONTINUOUS, episodes, *options, updates=400)
    assert q.tolist() == pytest.approx([10] * 5, rel=0.3)


@pytest.mark.parametrize("penalty", ["exact", "sampled"])
def test_on_deterministic_data_a_sharper_peak_at_the_logged_action_does_not_lower_the_penalty(penalty, monkeypatch):
    learner, replay = build(CONTINUOUS, f"algo.penalty={penalty}")
    learner.behavior.error.fill_(0.002)
    batch, found = everything(replay), []
    for slope in (5, 50, 500):

        def peak(history, actions, frozen=False, slope=slope):
            return (-slope * actions.abs().sum(-1)).expand(*history.shape[:-1], -1)

        monkeypatch.setattr(learner.critic.head, "score", peak)
        found.append(float(learner.losses(replace(batch, actions=0 * batch.actions))[1]["penalty"]))
    assert 0 < found[0] < found[1] < found[2]
