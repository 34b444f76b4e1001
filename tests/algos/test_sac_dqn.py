"""SAC's and DQN's losses against plain loops written from their formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import BRANCHED, CONTINUOUS, DISCRETE, build, everything, random_episodes
from rrl.data.actions import MultiDiscreteActions
from rrl.data.scales import Scales
from rrl.losses.td import multi_step_target
from rrl.nn.heads import sample_actions

PLAIN = ("algo.gamma=0.9", "algo.standardize_rewards=false", "algo.reward_scale=1")


def steps_of(batch):
    return [(row, step, int(mask.sum())) for row, mask in enumerate(batch.mask) for step in range(mask.sum())]


def n_step_return(batch, row, step, stop, value, bonus):
    total, discount = 0.0, 1.0
    for time in range(step, stop):
        total += discount * batch.rewards[row, time]
        if batch.terminated[row, time]:
            return total
        discount *= 0.9
        total += discount * bonus[row, time + 1]
    return total + discount * value(row, stop)


@pytest.mark.parametrize("n", [1, 3])
def test_sac_has_the_soft_n_step_target_and_the_published_actor_loss(n, fixed_noise):
    learner, replay = build(CONTINUOUS, "algo=sac", *PLAIN, f"algo.n_step={n}")
    learner.update(batch := everything(replay))  # so that the target differs from the critic
    losses, _ = learner.losses(batch)
    with torch.no_grad():
        actions, log_prob = sample_actions(learner.actor(batch), 1)
        features, later = learner.critic.encoder.encode(batch), learner.target.encoder.encode(batch)
        bonus, errors, gains = -learner.temperature() * log_prob[..., 0], [], []

        def value(row, step):
            return learner.target.head(later[row, step], actions[row, step]).min()

        for row, step, length in steps_of(batch):
            target = n_step_return(batch, row, step, min(step + n, length), value, bonus)
            errors += (learner.critic.head(features[row, step], batch.actions[row, step][None]) - target).tolist()
            gains.append(learner.critic.head(features[row, step], actions[row, step]).min() + bonus[row, step])
    assert losses["td_loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)
    assert losses["actor_loss"].item() == pytest.approx(-np.mean(gains), rel=1e-4)


@pytest.mark.parametrize(("spread", "grows"), [(-50.0, True), (0.0, False)])
def test_the_temperature_grows_while_the_entropy_is_below_its_target(spread, grows):
    learner, replay = build(CONTINUOUS, "algo=sac")
    learner.actor.head[-1].bias.data[2:] = spread
    before = learner.temperature()
    learner.update(replay.sample(16))
    assert (learner.temperature() > before) == grows


@pytest.mark.parametrize(("algo", "n"), [("dqn", 1), ("dqn", 3), ("cql", 1)])
@pytest.mark.parametrize("spec", [DISCRETE, BRANCHED], ids=["one branch", "three"])
def test_double_q_learning_equals_a_search_through_every_combination(spec, algo, n):
    learner, replay = build(spec, f"algo={algo}", *PLAIN, "algo.critic_lr=0.1", *[f"algo.n_step={n}"] * (algo == "dqn"))
    learner.update(batch := everything(replay))
    losses, metrics = learner.losses(batch)
    branches = spec.actions.branches
    combinations = list(itertools.product(*map(range, branches)))
    columns = torch.tensor(combinations) + torch.tensor([0, *np.cumsum(branches)[:-1]])
    q, later = (network(batch).detach()[..., columns].sum(-1) for network in (learner.critic, learner.target))
    errors, penalties = [], []
    for row, step, length in steps_of(batch):
        taken = q[row, step, combinations.index(tuple(batch.actions[row, step].reshape(-1).tolist()))]
        target = n_step_return(
            batch, row, step, min(step + n, length), lambda *at: later[at][q[at].argmax()], torch.zeros(q.shape[:2])
        )
        errors.append(taken - target)
        penalties.append(q[row, step].logsumexp(0) - taken)
    assert losses["td_loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-5)
    assert algo == "dqn" or metrics["penalty"].item() == pytest.approx(np.mean(penalties), rel=1e-5)


@pytest.mark.parametrize("counts", [(2, 3), (20, 30)], ids=["joint", "branched"])
def test_several_choices_come_back_as_taken(counts):
    actions = MultiDiscreteActions((2, 1), (5, -1), counts)
    taken = np.array(list(itertools.product(range(5, 5 + counts[0]), range(-1, counts[1] - 1))))[..., None]
    positions = actions.encode(taken)
    assert np.array_equal(actions.decode(positions), taken) and np.array_equal(actions.decode(positions[4]), taken[4])
    assert len(actions.one_hot(torch.tensor(positions)).unique(dim=0)) == len(taken)


def test_a_shift_of_the_rewards_lowers_every_return_alike_even_where_episodes_end():
    learner, replay = build(CONTINUOUS, "algo=sac", "algo.gamma=0.5", "algo.reward_scale=1", "algo.n_step=4")
    batch = everything(replay)
    assert batch.terminated.any()

    def target(shift):
        learner.scales = replace(Scales.identity(CONTINUOUS), reward_shift=shift)
        rewards, next_value = learner.scaled_rewards(batch), torch.full_like(batch.rewards, 7 - 2 * shift)
        return multi_step_target(rewards, batch.terminated, next_value, batch.mask, 0.5, 4)

    torch.testing.assert_close(target(3.0), target(0.0) - 6)


@pytest.mark.parametrize(("spec", "algo"), [(CONTINUOUS, "sac"), (DISCRETE, "dqn")])
def test_every_option_changes_the_learning(spec, algo):
    def third_loss(*overrides):
        learner, replay = build(spec, f"algo={algo}", *overrides, episodes=random_episodes(spec))
        return [float(learner.update(replay.sample(8))["td_loss"]) for _ in range(3)][-1]

    options = "gamma=0.5 tau=0.5 critic_lr=0.01 memory_lr_scale=0.05 standardize_rewards=false reward_scale=7 n_step=2"
    changes = [*options.split(), "td_lambda=0.5", *["actor_lr=0.01"] * (algo == "sac")]
    assert len({third_loss(), *(third_loss(f"algo.{change}") for change in changes)}) == 1 + len(changes)
    assert third_loss("algo.td_lambda=0") == pytest.approx(third_loss("algo.n_step=1"))
    assert third_loss("algo.td_lambda=1") == third_loss("algo.n_step=4")
