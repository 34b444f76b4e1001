"""A policy that replays its step gives exactly what it gives without that."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rrl
from helpers import BRANCHED, CONTINUOUS, DISCRETE, MODELS, ROOT, build
from rrl.runtime.trace import tracing

STEPS = 40


@pytest.fixture(autouse=True)
def traced_soon(monkeypatch):
    monkeypatch.setattr("rrl.deploy.traced.PLAIN_STEPS", 2)


def play(policy, observations):
    """Every action and carry. They are read only at the end, so a later step must not have changed them."""
    carry, found = policy.initial_carry(*observations.shape[1:-1]), []
    firsts = np.random.default_rng(0).random(observations.shape[:-1]) < 0.1
    for observation, first in zip(observations, firsts, strict=True):
        action, carry = policy.act(observation, carry, first)
        found.append((action, carry))
    return [(action, {name: part.numpy() for name, part in carry.items()}) for action, carry in found]


def assert_replays_exactly(policy, observations):
    with tracing(False):
        expected = play(copy.deepcopy(policy), observations)
    np.testing.assert_equal(play(policy, observations), expected)
    assert policy._traced.traced.replay


@pytest.mark.parametrize(
    ("spec", "option"),
    [
        *((CONTINUOUS, f"model={model}") for model in MODELS),
        *((spec, "model=gru") for spec in (DISCRETE, BRANCHED)),
        (CONTINUOUS, "model.actor=mixture"),
    ],
)
def test_with_resets_another_batch_shape_and_new_weights(spec, option):
    learner, rng = build(spec, "algo=bc", option)[0], np.random.default_rng(0)
    policy = learner.policy()
    for batch_shape in ((), (2, 3)):
        assert_replays_exactly(policy, rng.normal(size=(STEPS, *batch_shape, 3)))
    with torch.no_grad():
        for weight in learner.actor.parameters():
            weight += torch.randn_like(weight)
    policy.copy_weights_from(learner.actor)
    assert_replays_exactly(policy, rng.normal(size=(STEPS, 2, 3, 3)))


@pytest.mark.filterwarnings("ignore:.*has had no reading")
@pytest.mark.parametrize("name", ["v4-task", "v5-model-based"])
def test_with_held_readings_limits_and_an_integrator(name):
    policy, rng = rrl.load_policy(ROOT / "tests/stored" / name), np.random.default_rng(0)
    observations = rng.uniform(0, 60, (STEPS, *policy.spec.observation_shape))
    observations[:, list(policy.spec.table.categories)] = 0
    if policy.spec.table.hold is not None:
        observations[rng.random(STEPS) < 0.4, 0] = np.nan
    assert_replays_exactly(policy, observations)


def test_threads_may_share_a_policy():
    policy, inputs = build(CONTINUOUS, "algo=bc")[0].policy(), np.random.default_rng(0).normal(size=(4, 200, 3))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(play, [policy] * 4, inputs))
    np.testing.assert_equal(found, [play(policy, it) for it in inputs])
