import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import rrl
from helpers import CONTINUOUS, DISCRETE, MODELS, SPECS, build, pendulum, python, random_episodes
from rrl.core.errors import UserError
from rrl.data.actions import ContinuousActions


def policy_for(spec, *options):
    return build(spec, *options)[0].policy()


def act_through(policy, observations, firsts=None):
    """Actions `[T, *batch, ...]` for observations `[T, *batch, 3]`."""
    carry, actions = policy.initial_carry(*observations.shape[1:-1]), []
    for step, observation in enumerate(observations):
        action, carry = policy.act(observation, carry, None if firsts is None else firsts[step])
        actions.append(action)
    return np.array(actions)


@pytest.mark.parametrize("batch_shape", [(), (1,), (64,), (2, 3)])
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("model", MODELS)
def test_each_row_of_any_batch_shape_acts_as_it_would_alone(model, spec, batch_shape):
    policy = policy_for(spec, f"model={model}")
    observations = np.random.default_rng(0).normal(3, 9, (3, *batch_shape, 3))
    actions = act_through(policy, observations)
    assert actions.shape == (3, *batch_shape, *(() if spec.discrete else (2,)))
    for row in list(np.ndindex(batch_shape))[:6]:
        assert_array_equal(actions[:, *row], act_through(policy, observations[:, *row]))


@pytest.mark.parametrize("model", ["lstm", "gru"])
def test_first_resets_its_own_rows_only(model):
    policy = policy_for(CONTINUOUS, f"model={model}", "model.previous_action=true")
    observations, firsts = np.random.default_rng(0).normal(size=(6, 2, 3)), np.zeros((6, 2), dtype=bool)
    firsts[3, 1] = True
    actions, unbroken = act_through(policy, observations, firsts), act_through(policy, observations)
    assert_array_equal(actions[:, 0], unbroken[:, 0])
    assert_array_equal(actions[3:, 1], act_through(policy, observations[3:, 1]))
    assert not np.array_equal(actions[3:, 1], unbroken[3:, 1])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("actions", [ContinuousActions((2,), (-1.0, -3.0), (1.0, 5.0)), DISCRETE.actions])
def test_learning_acting_and_the_saved_file_compute_one_policy(actions, model):
    spec = replace(CONTINUOUS, observe=(2, 0), actions=actions)
    episode = random_episodes(spec, [30])
    options = (f"model={model}", "model.num_layers=2", "model.previous_action=true", "train.seq_len=30")
    learner, replay = build(spec, *options, episodes=episode)
    for _ in range(3):
        learner.update(replay.sample(4))
    learner.policy().save(Path("policy.pt"))
    acted = act_through(learner.policy(), episode.observations[:-1])
    assert_array_equal(act_through(rrl.load_policy("policy.pt"), episode.observations[:-1]), acted)

    # The same episode, logged with those actions, as training sees it.
    _, replay = build(spec, *options, episodes=replace(episode, actions=acted))
    output = learner.average(replay.slices(torch.tensor([29])))[0, :-1].detach()
    learned = output.argmax(-1) if spec.discrete else output[:, :2].tanh() * torch.tensor([1, 4]) + torch.tensor([0, 1])
    assert_allclose(acted, learned, atol=1e-5)


def test_hidden_entries_have_no_effect():
    policy = policy_for(replace(CONTINUOUS, observe=(0, 2)))
    observations = np.random.default_rng(0).normal(size=(4, 3))
    assert_array_equal(act_through(policy, observations * [1, np.nan, 1]), act_through(policy, observations))


@pytest.mark.parametrize("spec", SPECS)
def test_actions_are_sampled_only_when_asked(spec):
    policy = policy_for(spec)
    observations, carry = np.ones((50, 3)), policy.initial_carry(50)
    assert len(np.unique(policy.act(observations, carry)[0], axis=0)) == 1
    assert len(np.unique(policy.act(observations, carry, deterministic=False)[0], axis=0)) > 1


@pytest.mark.parametrize("model", MODELS)
def test_wrong_arguments_are_named_at_once(model):
    policy = policy_for(CONTINUOUS, f"model={model}")
    carry = policy.initial_carry(2, 3)
    for observation, held, first, message in [
        (np.zeros((3, 2, 3)), carry, None, r"initial_carry\(3, 2\)"),
        (np.zeros(3), carry, None, r"initial_carry\(\)"),
        (np.zeros(3), None, None, "The carry is None"),
        (np.zeros((2, 3, 2)), carry, None, r"must end in \(3,\)"),
        (np.zeros((2, 3, 3)), carry, np.zeros(3, dtype=bool), r"first has shape \(3,\)"),
        (np.full((2, 3, 3), np.nan), carry, None, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.act(observation, held, first)


def test_the_policy_file_alone_is_enough_in_a_new_process():
    run = rrl.train(pendulum("env.observe=[0,1]"))
    observations = np.array([[0.6, 0.8, 3.0], [0.5, 0.9, 2.0]])
    expected = act_through(rrl.load_policy(run), observations)
    shutil.copy(run / "policy.pt", "alone.pt")
    shutil.rmtree(run)
    Path("data.hdf5").unlink()
    script = f"""
import sys, rrl, torch
torch.load("alone.pt", weights_only=True)
policy = rrl.load_policy("alone.pt")
carry = policy.initial_carry()
for observation in {observations.tolist()}:
    action, carry = policy.act(observation, carry)
    print(float(action[0]))
assert not {{"hydra", "gymnasium", "minari"}} & set(sys.modules)
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
    assert list(map(float, done.stdout.split())) == expected.ravel().tolist()


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": "rrl policy", "format_version": 99}, "Upgrade rrl"),
        ({"format": "rrl checkpoint", "format_version": 1}, "is not an rrl policy"),
        (Planted(), "damaged"),
    ],
)
def test_other_files_are_refused_and_run_no_code(content, message):
    torch.save(content, "other.pt")
    with pytest.raises(UserError, match=message):
        rrl.load_policy("other.pt")
    assert not Path("ran").exists()
