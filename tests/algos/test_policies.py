"""Privileged critics, rewards as inputs, and policies that are no single Gaussian."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from scipy.stats import norm
from torch.testing import assert_close

import rrl
from helpers import (
    CONTINUOUS,
    DISCRETE,
    QUICK,
    SEED,
    as_rows,
    build,
    everything,
    pendulum,
    play,
    random_episodes,
    result_of,
)
from rrl.nn import action_std
from worlds import TASK, lagged_log

PRIVILEGED = {"observe": (0, 2), "privileged": {"labels": {}, "images": {}}}


@pytest.mark.parametrize(
    ("spec", "algo"), [*((CONTINUOUS, it) for it in ("cql", "td3_bc", "iql", "sac")), (DISCRETE, "iql")]
)
def test_a_hidden_entry_reaches_the_critic_and_never_the_actor(spec, algo):
    spec, episodes = replace(spec, **PRIVILEGED), random_episodes(spec)
    learner, replay = build(spec, f"algo={algo}", episodes=episodes)
    flipped = replace(episodes, observations=episodes.observations * np.float32([1, -1, 1]))
    other = build(spec, f"algo={algo}", episodes=flipped)[1]
    batches = everything(replay), everything(other)
    assert torch.equal(*map(learner.actor, batches)) and not torch.equal(*map(learner.critic.encoder.encode, batches))
    assert all(it.isfinite() for it in learner.update(batches[0]).values())


@pytest.mark.parametrize("options", [["algo=cql"], ["algo=sac", "online.enabled=true", "online.warmup=20"]], ids=str)
def test_nor_does_it_reach_the_saved_policy_or_its_export(options):
    run = rrl.train(pendulum(*options, "env.observe=[0,1]", "env.privileged=true"))
    assert len(torch.load(run / "checkpoint.pt")["learner"]["critic.encoder.frame_mean"]) == 3
    policy, session = rrl.load_policy(run), onnxruntime.InferenceSession(rrl.export(run))
    observations = np.float32([[0.6, 0.8, it] for it in (-8, 8, np.nan)])
    inputs = {
        "observation": observations,
        "carry": np.zeros((3, session.get_inputs()[1].shape[1]), "f"),
        "first": np.ones(3, bool),
    }
    actions = [policy.act(observations, policy.initial_carry(3))[0], session.run(None, inputs)[0]]
    assert np.ptp(actions) < 1e-5


def test_a_privileged_world_learns_the_hidden_entries_and_a_critic_that_acts_is_refused(no_world_pictures):
    worlds = (rrl.fit(TASK | {"world.steps": 2, "env.privileged": it}, data=lagged_log()) for it in (False, True))
    assert [rrl.load_world(it).model.roles.learned for it in worlds] == [(0,), (0, 2)]
    with pytest.raises(ValueError, match="critic is its policy"):
        rrl.train([*QUICK, "algo=dqn", "env=cartpole", "env.observe=positions", "env.privileged=true"])


def test_observe_reaches_inside_a_part():
    parts = {"rgb": np.zeros((40, 8, 8, 3), "u1"), "joints": np.random.default_rng(0).normal(size=(40, 4))}
    task = [
        *QUICK,
        "algo=iql",
        "env.columns.observation=[rgb,joints]",
        "env.observe=[rgb,joints.3,joints.1]",
        "env.privileged=true",
    ]
    run = rrl.train(task, data=parts | {"action": parts["joints"][:, 0], "reward": np.ones(40)})
    policy = rrl.load_policy(run)
    carry = policy.act({"rgb": parts["rgb"][0], "joints": [np.nan, 1, np.nan, 3]}, policy.initial_carry())[1]
    assert carry["frame"].tolist() == [3, 1] and rrl.export(run).exists()


@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_a_policy_that_reads_rewards_acts_as_it_was_trained(model):
    episodes = random_episodes(CONTINUOUS, [6])
    keys = "algo=bc", f"model={model}", "model.previous_reward=true", f"model.target_return={episodes.returns[0]}"
    learner, replay = build(CONTINUOUS, *keys, "train.seq_len=episode", episodes=episodes)
    batch, policy = replay.sample(1), learner.policy()
    assert batch.time_steps[0].tolist() == list(range(7))
    assert batch.returns_to_go[0].tolist() == pytest.approx([episodes.rewards[at:].sum() for at in range(7)], abs=1e-5)
    carry, actions = policy.initial_carry(), []
    for observation, reward in zip(episodes.observations, [None, *episodes.rewards], strict=True):
        action, carry = policy.act(observation, carry, reward=reward)
        actions.append(action)
    assert_close(
        torch.tensor(np.array(actions)).float(), learner.actor.head.act(learner.actor(batch))[0], atol=1e-5, rtol=0
    )
    with pytest.raises(ValueError, match="reward="):
        policy.act(observation, carry)


@pytest.mark.learning
def test_dt_solves_a_maze_from_episodes_that_mostly_fail_and_follows_its_target():
    task = [
        "algo=dt",
        "env=tmaze",
        "env.kwargs.length=6",
        "train.steps=800",
        "train.batch_size=32",
        "algo.actor_lr=0.003",
    ]
    run = rrl.train([*task, "eval.episodes=40", "device=cpu", f"seed={SEED}"])
    result = result_of(run)
    assert result["return_mean"] > 0.9 > 0.6 > result["dataset"]["return_mean"]
    assert rrl.evaluate(run, {"model.target_return": 2 * result["dataset"]["return_mean"] - 1})["return_mean"] < 0.2


@pytest.mark.learning
def test_a_mixture_takes_one_of_two_routes_and_a_gaussian_goes_between(rrl_command):
    rng = np.random.default_rng(SEED)

    def steer(place):
        return np.float32([0.8 * (np.sign(place[1]) if place[0] else rng.choice([-1, 1])) + 0.03 * rng.normal()])

    data = as_rows(play(gym.make("toy_envs:Fork-v0"), 600, steer))
    data["success"] = data["rewards"]
    task = {
        "algo": "bc",
        "model": "mlp",
        "env.id": "toy_envs:Fork-v0",
        "train.steps": 400,
        "train.batch_size": 256,
        "seed": SEED,
    }
    mixture, gaussian = (rrl.train(task | {"model.actor": it}, data=data) for it in ("mixture", "gaussian"))
    assert result_of(mixture)["success_rate"] == result_of(mixture)["dataset"]["success_rate"] == 1
    assert result_of(gaussian)["success_rate"] < 0.5
    policy = rrl.load_policy(mixture)
    sampled = policy.act(np.zeros((400, 2)), policy.initial_carry(400), deterministic=False)[0]
    assert 0.3 < (sampled > 0).mean() < 0.7 and (abs(sampled) > 0.5).mean() > 0.9
    greedy, drawn = (rrl.evaluate(gaussian, {"eval.deterministic": it, "eval.episodes": 100}) for it in (True, False))
    assert greedy["returns"] != drawn["returns"]


def test_a_mixtures_density_is_that_of_a_plain_sum():
    head = build(CONTINUOUS, "algo=bc", "model.actor=mixture", "model.actor_args.components=3")[0].actor.head
    output, action = torch.randn(3, 5), np.array([0.3, -0.7])
    parts = zip(output[:, 0].softmax(0).numpy(), output[:, 1:3].numpy(), action_std(output[:, 1:]).numpy(), strict=True)
    density = sum(
        weight * (norm.pdf(np.arctanh(action), mean, std) / (1 - action**2)).prod() for weight, mean, std in parts
    )
    assert head.log_prob(output.flatten(), torch.tensor(action).float()).exp().item() == pytest.approx(
        density, rel=1e-4
    )


@pytest.mark.parametrize("algo", ["cql", "td3_bc", "iql", "sac"])
def test_each_algorithm_trains_a_mixture(algo):
    learner, replay = build(CONTINUOUS, f"algo={algo}", "model.actor=mixture")
    before = learner.actor.last_layer.weight.clone()
    assert all(it.isfinite() for it in learner.update(replay.sample(8)).values())
    assert not torch.equal(before, learner.actor.last_layer.weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["algo=td3_bc", "model.target_return=0"], "would show a critic"),
        (["env.privileged=true", "env.observe=null", "env.corrupt.noise=1"], "undoes no env.corrupt"),
        (["model.actor=mixture", "model.actor_args.components=true"], "whole number"),
    ],
)
def test_a_mistake(options, message, rrl_command):
    status, _, err = rrl_command("train", *pendulum(*options))
    assert status == 2 and message in err
