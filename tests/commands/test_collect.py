import shlex
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rrl
from helpers import QUICK, pendulum, record, result_of
from rrl.training.play.player import episode_seeds

SHORT = "env.kwargs.max_episode_steps=25"


def greedy_actions(run, episode):
    """What the policy would do after the recorded history."""
    policy, actions = rrl.load_policy(run), []
    carry = policy.initial_carry()
    for observation, taken in zip(episode.observations, episode.actions, strict=False):
        action, carry = policy.act(observation, carry)
        carry["action"] = carry["action"].new_tensor(policy.spec.actions.encode(taken[None])[0])
        actions.append(action)
    return np.array(actions)


def test_the_set_is_whole_unmasked_and_the_printed_command_trains_on_it(rrl_command):
    run = rrl.train(pendulum("env.observe=[0,1]", SHORT))
    status, out, _ = rrl_command("collect", f"run={run}", "dataset=me/task/name-v0", "episodes=7")
    dataset = minari.load_dataset("me/task/name-v0")
    assert status == 0 and (dataset.total_episodes, dataset.total_steps) == (7, 175)
    assert list(minari.list_local_datasets()) == ["me/task/name-v0"]
    env, seeds = (
        dataset.recover_environment(),
        [int(row["seed"]) for row in dataset.storage.get_episode_metadata(range(7))],
    )
    assert len(set(seeds) - set(episode_seeds(0, 100))) == 7
    for episode, seed in zip(dataset, seeds, strict=True):
        assert_array_equal(episode.observations[0], env.reset(seed=seed)[0])
        for step, action in enumerate(episode.actions):
            observation, *outcome, _ = env.step(action)
            assert_array_equal(episode.observations[step + 1], observation)
            assert [episode.rewards[step], episode.terminations[step], episode.truncations[step]] == outcome
    assert rrl_command(*shlex.split(out.split("next")[-1])[1:], *QUICK, "out=again")[0] == 0
    assert rrl.load_policy("again").spec.observe == (0, 1) and result_of("again")["dataset"]["steps"] == 175


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [(["sampled=false"], 0, 0), (["sampled=false", "noise=0.1"], 0.18, 0.22), ([], 0.4, 2)],
)
def test_continuous_actions_are_sampled_or_greedy_with_noise(options, least, most, rrl_command):
    run = rrl.train(pendulum())
    assert rrl_command("collect", f"run={run}", "dataset=me/a-v0", "episodes=20", *options)[0] == 0
    gaps = np.concatenate(
        [episode.actions - greedy_actions(run, episode) for episode in minari.load_dataset("me/a-v0")]
    )
    assert least <= np.sqrt(np.square(gaps).mean()) <= most


@pytest.mark.parametrize(
    ("options", "least", "most"), [([], 0, 0), (["noise=0.4"], 0.14, 0.26), (["sampled=true"], 0.2, 0.5)]
)
def test_discrete_actions_are_greedy_or_partly_random(options, least, most, rrl_command):
    run = rrl.train([*QUICK, "env.id=CartPole-v1", f"env.dataset={record('CartPole-v1')}"])
    assert rrl_command("collect", f"run={run}", "dataset=me/a-v0", "episodes=25", *options)[0] == 0
    dataset = minari.load_dataset("me/a-v0")
    assert least <= np.concatenate([it.actions != greedy_actions(run, it) for it in dataset]).mean() <= most
    assert all(episode.terminations[-1] and episode.terminations.sum() == 1 for episode in dataset)


def test_a_seed_gives_the_same_set_in_workers_too(rrl_command):
    run = rrl.train(pendulum(SHORT))
    for name, option in [("a", "seed=0"), ("b", "env.vectorization=async"), ("c", "seed=1")]:
        assert rrl_command("collect", f"run={run}", f"dataset=me/{name}-v0", "episodes=2", option)[0] == 0
    first, same, other = (minari.load_dataset(f"me/{name}-v0")[1].actions for name in "abc")
    assert np.array_equal(first, same) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "dataset=me/task/name-v0"),
        (["dataset=../outside-v0"], "as Minari does"),
        (["dataset=me/unversioned"], "as Minari does"),
        (["dataset=rrl/pendulum/mixed-v0"], "belong to the presets"),
        (["dataset=me/taken-v0"], "dataset=me/taken-v1"),
        (["dataset=me/a-v0", "episodes=0"], "episodes must be"),
        (["dataset=me/a-v0", "noise=-1"], "noise must"),
        (["dataset=me/a-v0", "sampled=maybe"], "true or false"),
        (["dataset=me/a-v0", "env.id=CartPole-v1"], "shape (3,)"),
    ],
)
def test_a_mistake_writes_nothing_and_keeps_what_is_there(arguments, message, rrl_command):
    run = rrl.train(pendulum(SHORT))
    rrl_command("collect", f"run={run}", "dataset=me/taken-v0", "episodes=1")
    status, _, err = rrl_command("collect", f"run={run}", *arguments)
    assert status == 2 and message in err
    assert list(minari.list_local_datasets()) == ["me/taken-v0"] and len(minari.load_dataset("me/taken-v0")) == 1


def test_a_recording_that_fails_leaves_no_set_and_can_be_made_again(rrl_command):
    run = rrl.train([*QUICK, "env.id=toy_envs:Fragile-v0", f"env.dataset={record('toy_envs:Fragile-v0')}"])
    arguments = ["collect", f"run={run}", "dataset=me/a-v0", "episodes=9", "env.num_envs=1"]
    Path("broken").write_text("raise")
    with pytest.raises(RuntimeError, match="gearbox"):
        rrl_command(*arguments)
    assert not minari.list_local_datasets() and not list(Path("minari").rglob("*.hdf5"))
    Path("broken").unlink()
    status, out, _ = rrl_command(*arguments)
    assert status == 0 and "chatter" not in out and len(minari.load_dataset("me/a-v0")) == 9


def test_the_local_cheetah_set_is_generated_once_by_a_policy_that_runs(monkeypatch, rrl_command):
    monkeypatch.setattr("rrl.commands.job.inputs.LOCAL_EPISODES", 2)
    monkeypatch.setattr("rrl.commands.job.inputs.LOCAL_ENVS", 2)
    arguments = ["train", "algo=cql", "env=halfcheetah-medium-local", *QUICK, "eval.episodes=0"]
    assert "Recording" in rrl_command(*arguments, "out=run")[2] and "Recording" not in rrl_command(*arguments)[2]
    assert 4000 < result_of("run")["dataset"]["return_mean"] < 6000
    dataset = minari.load_dataset("rrl/halfcheetah/medium-local-v0")
    assert dataset.total_steps == 2000 and dataset.observation_space == gym.make("HalfCheetah-v5").observation_space


def test_whole_number_actions_are_recorded_as_they_were_played(rrl_command):
    run = rrl.train([*QUICK, "algo=sac", "env.id=toy_envs:Anything-v0", "env.kwargs.does=whole", "online.warmup=8"])
    assert rrl_command("collect", f"run={run}", "dataset=me/a-v0", "episodes=3")[0] == 0
    for episode in minari.load_dataset("me/a-v0"):
        assert episode.actions.sum(1).tolist() == episode.rewards.tolist()


def test_a_key_that_minari_could_not_read_back_is_refused(rrl_command):
    run = rrl.train([*QUICK, "algo=dqn", "env.id=toy_envs:Anything-v0", "env.kwargs.sees=slashed", "online.warmup=8"])
    status, _, err = rrl_command("collect", f"run={run}", "dataset=me/a-v0")
    assert status == 2 and "'arm/angle'" in err and not minari.list_local_datasets()
