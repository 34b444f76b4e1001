"""`env.corrupt` has its stated statistics, never reads the future, and treats a log as it treats a simulator."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from omegaconf import OmegaConf

import rrl
from helpers import CONTINUOUS, QUICK, assert_same_training, pendulum, random_episodes, result_of
from rrl.commands.job.stored_run import corruption_for, open_run
from rrl.config.env import CorruptConfig
from rrl.core.observations import map_parts
from rrl.data import measure_scales
from rrl.data.corrupt import CorruptedEpisode, Corruption, clean_units
from rrl.deploy.policy import Exploration
from rrl.training.play.player import Player, play, stack_observations

ALL = {"noise": 0.3, "flicker": 0.2, "dropout": 0.1, "delay": 2}
KEYS = [f"env.corrupt.{key}={value}" for key, value in ALL.items()]


def corrupted(episodes, observe=None, seed=0, **keys):
    spec = replace(CONTINUOUS, observe=observe)
    spec = replace(spec, clean=clean_units(spec, measure_scales(episodes, spec), has_data=True))
    return Corruption(CorruptConfig(**keys), spec).of_episodes(episodes, seed).observations


def test_each_kind_has_its_statistics():
    episodes = random_episodes(CONTINUOUS, [9999, 9999])
    clean = episodes.observations
    clean *= np.float32([1, 10, 100])
    noise = (corrupted(episodes, noise=0.3) - clean) / clean.std(0)
    assert_allclose([noise.mean(0), noise.std(0)], [[0] * 3, [0.3] * 3], atol=0.01)
    assert abs(np.corrcoef(noise[:10_000, 0], noise[10_000:, 0])[0, 1]) < 0.05
    for key, together in (("flicker", 0.25), ("dropout", 0.25**3)):
        is_lost = (found := corrupted(episodes, **{key: 0.25})) != clean
        assert_allclose([*is_lost.mean(0), is_lost.all(1).mean()], [0.25] * 3 + [together], atol=0.012)
        assert_allclose(found[is_lost.all(1)][0], clean.mean(0, dtype=float), rtol=1e-5)
    late = np.maximum(np.arange(10_000) - 3, 0)
    assert_array_equal(corrupted(episodes, delay=3), clean[np.append(late, late + 10_000)])
    assert_array_equal(corrupted(episodes, (0, 2), **ALL)[:, 1], clean[:, 1])


@pytest.mark.parametrize("cut", range(1, 12, 2))
def test_no_frame_depends_on_a_later_one(cut):
    spec, frames = replace(CONTINUOUS, clean={"": ([0] * 3, [1] * 3)}), np.random.default_rng(cut).normal(size=(12, 3))
    corruption, other = Corruption(CorruptConfig(**ALL), spec), np.vstack([frames[:cut], frames[cut:] + 1])
    assert_array_equal(*(CorruptedEpisode(corruption, cut)(it)[: cut + ALL["delay"]] for it in (frames, other)))


@pytest.mark.parametrize("sees", ["nested", "discrete", "channels_last"])
def test_a_recorded_episode_gives_the_frames_that_the_simulator_gave(sees):
    task = ["algo=dqn", "env.id=toy_envs:Anything-v0", f"env.kwargs={{sees:{sees},does:discrete}}", "online.warmup=30"]
    policy, env = (
        rrl.load_policy(rrl.train([*QUICK, *task, *KEYS])),
        gym.make("toy_envs:Anything-v0", sees=sees, does="discrete"),
    )
    corruption = Corruption(CorruptConfig(**ALL), policy.spec)
    (episode,) = play(Player(policy, [env], iter([5]), corruption=corruption), Exploration(), lambda _: None)
    seen, truths = stack_observations(episode.observations), stack_observations(episode.truths)
    map_parts(assert_array_equal, seen, CorruptedEpisode(corruption, 5)(truths))
    assert str(seen) != str(truths)


@pytest.mark.parametrize("options", [["algo=td3_bc"], ["algo=sac", "online.enabled=true", "online.warmup=20"]], ids=str)
def test_a_corrupted_run_resumes_exactly_and_its_policy_takes_plain_observations(options, rrl_command):
    whole, run = (rrl.train(pendulum(*options, *KEYS, f"train.steps={steps}")) for steps in (4, 2))
    assert rrl_command("resume", f"run={run}", "train.steps=4")[0] == 0
    assert_same_training(run, whole)
    assert rrl.evaluate(run)["return_mean"] == result_of(run)["return_mean"]
    policy, clean = rrl.load_policy(run), rrl.load_policy(rrl.train(pendulum(*options)))
    assert torch.equal(policy.act([1, 2, 3], policy.initial_carry())[1]["frame"], torch.tensor([1.0, 2, 3]).double())
    assert not torch.equal(*(it.network().encoder.change_std for it in (policy, clean)))


@pytest.mark.parametrize(("key", "expected"), [("delay=1", True), ("flicker=0.5", False)])
def test_a_delayed_memory_reads_its_own_actions(key, expected):
    run = rrl.train(pendulum("algo=td3_bc", f"env.corrupt.{key}"))
    assert OmegaConf.load(Path(run) / "config.yaml").model.previous_action is expected


def test_online_runs_are_evaluated_under_the_same_noise_whatever_they_trained_on():
    def units(*keys):
        run = rrl.train([*QUICK, "algo=sac", "env=pendulum", *keys])
        _, config, policy = open_run({"run": str(run), "env.corrupt.noise": 0.5}, "eval")
        return corruption_for(config, policy).spec.clean[""]

    assert_allclose(units("seed=1"), units("seed=2", "env.corrupt.noise=0.1"))
