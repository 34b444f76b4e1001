"""Tiny tasks that a right learner solves in seconds, from a file to a policy."""

import gymnasium as gym
import numpy as np
import pytest

import rrl
from helpers import MODELS, as_rows, play, record, result_of, write_hdf5

BRISK = ["model.hidden_size=24", "model.head_sizes=[32]", "algo.critic_lr=0.005", "device=cpu"]
CONTINUOUS_BRISK = [*BRISK, "algo.actor_lr=0.005", "algo.num_repeat_actions=2"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("task", ["Cue", "ContinuousCue"])
def test_only_a_memory_recalls_a_cue_from_five_steps_back(task, model):
    env_id = f"toy_envs:{task}-v0"
    options = [*(BRISK if task == "Cue" else CONTINUOUS_BRISK), "train.steps=400", "train.seq_len=3", "train.burn_in=5"]
    run = rrl.train(
        [f"env.id={env_id}", f"env.dataset={record(env_id, 300)}", f"model={model}", "eval.episodes=200", *options]
    )
    success = result_of(run)["return_mean"]
    assert 0.38 < success < 0.62 if model == "mlp" else success > 0.9


def bandit(*options, **changes):
    path = write_hdf5("bandit.h5", **as_rows(play(gym.make("toy_envs:Setpoint-v0"), 1000)) | changes)
    slices = ["train.seq_len=1", "train.burn_in=0", "train.batch_size=128"]
    policy = rrl.load_policy(rrl.train([f"env.dataset={path}", *slices, *options]))
    return policy.act(np.random.default_rng(0).normal(size=(50, 2)), policy.initial_carry(50))[0]


def test_continuous_actions_come_back_in_the_users_units():
    actions = bandit(*CONTINUOUS_BRISK, "train.steps=400")
    assert actions.shape == (50, 1) and np.abs(actions - 420).mean() < 10


@pytest.mark.parametrize("labels", [[0, 2, 3], ["hold", "öffnen", "close"]], ids=["gapped", "text"])
def test_labels_come_back_as_typed(labels):
    choices = np.arange(1000) % 3
    # The frames are pure noise, which a strong penalty, being a cloning loss, would start to memorise.
    options = [*BRISK, "train.steps=60", "algo.penalty_weight=0.1"]
    actions = bandit(*options, actions=[labels[i] for i in choices], rewards=choices == 1)
    assert actions.tolist() == [labels[1]] * 50
