from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.signal import lfilter
from torch.testing import assert_close

from helpers import CONTINUOUS, config_for, random_episodes
from rrl.config import EnvConfig
from rrl.nn import Actor
from rrl.sim.controller import Controller, NetworkController
from rrl.sim.gain import Stretches, choose_stretches, paired_gain
from rrl.sim.log import Log
from rrl.sim.model import WorldModel
from rrl.sim.plant import Plant, objective_for
from rrl.sim.simulate import Scenarios, simulate
from rrl.task.margins import MARGINS
from rrl.task.roles import Roles
from worlds import TASK, first_order_log, lagged_log, world_and_log

pytestmark = pytest.mark.usefixtures("no_world_pictures")


def test_no_future_reading_reaches_the_policy():
    world, log = world_and_log(TASK, lagged_log())
    controller = NetworkController(Actor(world.model.spec, config_for(world.model.spec).model))

    def commands(entry, after):
        changed = log.observations.clone()
        changed[after + 1 :, entry] += 0.5
        plant = Plant(world.model, replace(log, observations=changed))
        torch.manual_seed(0)
        start = Scenarios.in_each_member(plant, torch.tensor([20]), controller, 8)
        return simulate(plant, controller, start, 10).commands[0].flatten().detach()

    plain = commands(0, 999)
    assert (commands(1, 24) == plain).tolist() == [True] * 5 + [False] * 5  # an exogenous input counts from its step
    assert (commands(0, 20) == plain).all()  # a direct model never reads the logged future of a learned entry
    assert (commands(2, 0) == plain).all()  # and neither is a hidden entry


def test_each_member_adds_its_transfer_function_to_the_log_as_scipy_does():
    world, log = world_and_log({"world.steps": 2}, first_order_log(1500, lambda step, x, rng: rng.normal() - x))
    model, plant, frames = world.model, Plant(world.model, log), torch.tensor([100])
    changes = 0.02 * torch.randn(1, 50, 1)
    offsets = (log.actions[101:151] + changes).clamp(-1, 1).repeat(model.members, 1, 1)
    played = simulate(plant, Controller(), Scenarios.in_each_member(plant, frames, Controller()), 50, offsets)
    effects = (played.observations[:, -50:, 0] - log.observations[101:151, 0]) / model.std[0]
    for member, effect in enumerate(effects):
        poles, taps = model.poles[member, 0, 0], model.taps[member, 0, 0]
        reference = lfilter(taps, [1, *poles], (offsets[0] - log.actions[101:151]).flatten())
        np.testing.assert_allclose(effect, reference, atol=1e-4)
    for effect, (gain, delay) in zip(effects[model.drawn :], MARGINS, strict=True):
        assert_close(effect[delay:], gain * effects[0, : 50 - delay], atol=1e-4, rtol=0)


def test_two_halves_of_a_simulation_equal_the_whole():
    world, log = world_and_log(TASK | {"env.reward": "previous(obs[0]) + next(obs[0])"}, lagged_log())
    plant, offsets = Plant(world.model, log, EnvConfig(reward=world.task["reward"])), torch.rand(4, 10, 1)
    start, noise = Scenarios.in_each_member(plant, torch.tensor([5]), Controller()), torch.randn(4, 10, 1)
    whole = simulate(plant, Controller(), start, 10, offsets, noise)
    first = simulate(plant, Controller(), start, 4, offsets, noise)
    second = simulate(plant, Controller(), first.after, 6, offsets[:, 4:], noise[:, 4:])
    assert_close(torch.cat([first.rewards, second.rewards], 1), whole.rewards)


def test_a_formula_reads_the_right_simulated_steps():
    reward = "next(obs[0]) + 10 * previous(obs[1]) + 100 * previous(action[1])"
    objective = objective_for(EnvConfig(reward=reward, constraints={"c": "action[0] <= obs[2]"}), CONTINUOUS, range(3))
    times = torch.arange(-2.0, 4.0)[None, :, None]
    observations, actions = times.expand(1, 6, 3), (times - 1).expand(1, 6, 2) / 2  # action t is t / 2
    assert objective.rewards(observations, actions, 2).tolist() == [[2, 63]]
    assert objective.slack(observations, actions, 2).flatten().tolist() == [0.5, 1]


@pytest.mark.parametrize("seed", range(12))
def test_the_judge_and_the_trainer_share_no_step_and_lose_none(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, [8, 300, 5000][seed % 3], rng.integers(1, 40) + 60 * (seed % 3 == 0))
    log = Log.of(random_episodes(CONTINUOUS, (200, *lengths), seed), CONTINUOUS)
    judged, trained = (set(log.part(it).steps().tolist()) for it in (True, False))
    assert judged and trained and not judged & trained and judged | trained == set(log.steps().tolist())
    for stretches in choose_stretches(log, log.part(judged=True)):
        frames = log.around(stretches.frames, 0, stretches.steps)[stretches.counted]
        assert len(frames) and not set(frames[~log.terminated[frames]].tolist()) & trained


def test_the_gains_interval_is_students_over_the_stretches():
    gains = torch.randn(1, 12, 30, dtype=torch.float64)
    stretches = Stretches(torch.arange(12), torch.ones(12, 30, dtype=torch.bool), 0)
    found = paired_gain(
        gains + 7, torch.full_like(gains, 7), stretches, WorldModel(CONTINUOUS, Roles((0,), (), (), False, False))
    )
    reference = stats.ttest_1samp(gains[0].mean(1), 0).confidence_interval(0.95)
    assert (found.value - found.margin, found.value + found.margin) == pytest.approx(tuple(reference))
