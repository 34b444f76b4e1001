"""A user's mistake ends with status 2 and a line or two, and leaves nothing behind."""

import importlib.util
import os
import re
from pathlib import Path

import numpy as np
import pytest

import rrl
from helpers import ROOT, pendulum, python, record
from rrl.cli import COMMANDS


def assert_refused(outcome, message):
    status, out, err = outcome
    error = err[err.index("error: ") :]
    assert status == 2 and not out and len(error.splitlines()) <= 2, err
    assert re.search(message, error), error


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.state_shape=[24]", r"is \[24\], but ONE frame has shape \[3\].*model.state_shape=\[3\]"),
        ("model.state_shape=3", "must be a list of whole numbers"),
        ("device=cuda:99", "device=cuda:99 is absent"),
        ("device=gpu", "auto, cpu, cuda or cuda:N"),
        ("env=pendulum-mixd", r"Did you mean pendulum-mixed\?"),
        ("env=HalfCheetah-Medium", r"Did you mean halfcheetah-medium\?"),
        ("model=lsmt", r"Did you mean lstm\?"),
        ("algo=ppo", "There is no algo=ppo"),
        ("seed=abc", "seed must be a whole number, not 'abc'"),
        ("seed=-1", "seed must be 0 or more"),
        ("seed=0,1", "several values"),
        ("train.step=5", r"Did you mean train.steps\?"),
        ("gamma=0.9", r"Did you mean algo.gamma\?"),
        ("train=5", "group of keys"),
        ("train.steps=0", "at least 1"),
        ("train.steps=1.5", "whole number"),
        ("train.seq_len=null", "train.seq_len must be a whole number"),
        ("train.seq_len=episodes", "at least 1, or episode"),
        ("train.precision=half", "auto, float32 or bfloat16"),
        ("train.cuda_graph=true", "needs a GPU"),
        ("train.stream=true", "needs a GPU"),
        ("model.timescale=100", "model=mingru only"),
        ("algo.gamma=2", "between 0 and 1"),
        ("algo.critic_lr=nan", "above 0"),
        ("algo.penalty=fast", "exact or sampled"),
        ("model.head_sizes=[]", "at least one width"),
        ("env.observe=[0,3]", r"index 3, but observations have shape \(3,\)"),
        ("env.observe=[0,1", "brackets"),
        ("env.observe=[]", "list of indices"),
        ("env.observe=positions", "Only presets define names"),
        ("env.dataset=absent.hdf5", "absent.hdf5 does not exist"),
        ("env.dataset=null", "There is no data"),
        ("env.dataset=hopper-mediun-v2", r"Did you mean hopper-medium-v2\?"),
        ("env.dataset=rrl/pendulum/mixd-v0", r"Did you mean rrl/pendulum/mixed-v0\?"),
        ("env.id=CartPole-v1", r"shape \(3,\), but the simulator's have shape \(4,\)"),
        ("env.id=Pendulm-v1", "Did you mean.*Pendulum"),
        ("env.id=no_such_module:Env-v0", "PYTHONPATH"),
        ("env.id=FrozenLake-v1", r"\(3,\), but the simulator's have shape \(\)"),
        ("env.kwargs.gravity=3", "gravity"),
        ("out=data.hdf5", "is a file"),
        ("out=data.hdf5/run", "data.hdf5 is a file"),
        ("env.kwargs.g=abc", "fails on its first step"),
        ("env.dataset=pendulum-mixed", "Write env=pendulum-mixed"),
        ("model.name=mlp", "Write model=mlp"),
        ("out=${nothing}", "nothing"),
        ("pendulum-mixed", "is not key=value"),
        ("--frobnicate", "unrecognized"),
        ("--config-dir=absent", "is not a folder"),
    ],
)
def test_a_wrong_argument(argument, message, rrl_command):
    assert_refused(rrl_command("train", *pendulum(argument)), message)
    assert not Path("runs").exists()


def test_a_wrong_command_from_a_shell():
    done = python("-m", "rrl", "trian")
    assert_refused((done.returncode, done.stdout, done.stderr), r"Did you mean train\?")


def test_a_cut_file(rrl_command):
    os.truncate(record("Pendulum-v1"), 3000)
    assert_refused(rrl_command("train", *pendulum()), "cannot be read .*truncated")


@pytest.mark.parametrize(("name", "message"), [("notes.doc", "is not HDF5"), ("notes.txt", "no column .* has hello")])
def test_a_file_of_another_kind(name, message, rrl_command):
    Path(name).write_text("hello")
    assert_refused(rrl_command("train", f"env.dataset={name}"), message)


def test_nan_in_the_data(rrl_command):
    record("Pendulum-v1", rewards=np.where(np.arange(400) == 123, np.nan, 0))
    assert_refused(rrl_command("train", *pendulum()), "rewards, row 123")


def test_an_out_that_holds_a_run(rrl_command):
    run = rrl.train(pendulum("out=run"))
    before = {file: file.read_bytes() for file in run.iterdir()}
    assert_refused(rrl_command("train", *pendulum("out=run")), "already holds a run")
    assert {file: file.read_bytes() for file in run.iterdir()} == before


@pytest.mark.parametrize("key", ["actor_lr=0.1", "imitation=2", "num_repeat_actions=3"])
def test_an_option_that_discrete_actions_would_ignore(key, rrl_command):
    record("CartPole-v1")
    assert_refused(rrl_command("train", "env.dataset=data.hdf5", f"algo.{key}"), "continuous actions only")


def test_a_missing_extra(rrl_command, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "mujoco" else find(name, *rest)
    )
    assert_refused(rrl_command("train", "env=hopper-medium"), r"-m pip install 'rrl\[mujoco\]'")


def test_mistakes_with_a_finished_run(rrl_command):
    rrl.train(pendulum("out=run"))
    for arguments, message in [
        ("resume", "run=FOLDER"),
        ("eval run=absent", "is not a run"),
        ("resume run=run eval.every=null", "eval.every cannot be null"),
        ("resume run=run train.steps=null", "train.steps cannot be null"),
        ("resume run=run algo.gamma=0.5", "does not take algo.gamma"),
        ("resume run=run train.steps=2", "has made 4 updates"),
        ("eval run=run eval.episodes=0", "at least 1"),
        ("eval run=run eval.method=guess", "must be rollout"),
        ("eval run=run json=perhaps", "true or false"),
    ]:
        assert_refused(rrl_command(*arguments.split()), message)
    for command, file in [("resume", "checkpoint.pt"), ("eval", "policy.pt"), ("eval", "result.json")]:
        os.truncate(Path("run", file), 100)
        assert_refused(rrl_command(command, "run=run"), f"{file} is .*damaged")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo=dqn env=pendulum", "cannot take continuous actions.*Use algo=sac"),
        ("algo=sac env=cartpole", "cannot take discrete actions.*Use algo=dqn"),
        ("env=pendulum", "(?s)no data for algo=cql.*algo=sac"),
        ("algo=sac", "There is no data"),
        ("algo=sac env.id=Pendulm-v1", "not available"),
        ("algo=sac env.dataset=data.hdf5 online.enabled=true", "needs a simulator"),
        ("algo=sac env=pendulum-mixed train.env_steps=50", "applies to online runs.*online.enabled=true"),
        ("env=pendulum-mixed online.warmup=5", "applies to online runs"),
        ("algo=sac env=pendulum train.steps=5 train.env_steps=50", "Give one of them"),
        ("algo=sac env=pendulum train.env_steps=50 online.warmup=50", "more than online.warmup"),
        ("algo=sac env=pendulum online.epsilon=0.1", "discrete actions only"),
        ("algo=sac env=pendulum online.data_share=0.5", "needs data"),
        ("algo=sac env=pendulum online.replay_size=500", "Use 804 or more"),
        ("algo=sac env=pendulum online.steps_per_update=0", "at least 0.001"),
        ("algo=sac env=pendulum algo.n_step=9", "at most train.seq_len"),
        ("algo=sac env=pendulum algo.td_lambda=2", "between 0 and 1"),
        ("algo=sac env=pendulum env.num_envs=0", "between 1 and"),
        ("algo=sac env=pendulum env.vectorization=fork", "sync or async"),
        ("algo=sac env.id=toy_envs:Anything-v0 env.kwargs.does=unbounded", "needs bounds"),
        ("algo=dqn env.id=toy_envs:Anything-v0 env.kwargs.does=dict", "actions are a Dict space"),
        ("algo=dqn env.id=toy_envs:Anything-v0 env.kwargs.sees=sequence", "part items is a Sequence"),
        ("algo=dqn env.id=toy_envs:Anything-v0 env.observe=[dept]", "Did you mean depth"),
        ("algo=dqn env=cartpole env.observe=[image]", "use 0 to 3"),
        ("algo=dqn env.id=FrozenLake-v1 env.observe=[0]", "single value"),
        ("algo=sac env=pendulum online.replay_size=1e15", "Lower online.replay_size"),
        ("algo=sac env.id=toy_envs:cue-v0", "Check the id that the module registers"),
        ("algo=sac train.init_from=nowhere online=3", "online is a group of keys"),
        ("algo=sac train.init_from=nowhere env.observe_sets=3", "must be a mapping"),
        ("algo=sac env=pendulum train.init_from=nowhere", "is not a run"),
    ],
)
def test_a_wrong_online_run(arguments, message, rrl_command):
    assert_refused(rrl_command("train", *arguments.split(), "out=run"), message)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model=lstm", "model.name is lstm, but the weights .* were made for gru"),
        ("model.hidden_size=9", "were made for 8"),
        ("env.observe=[2]", r"were made for \[0, 1\]"),
        ("algo.reward_scale=1", "were made for 0.3"),
        ("env=cartpole", r"shape \(3,\), but the simulator's"),
        ("env.dataset=other.h5", r"but the data has \(4,\)"),
    ],
)
def test_weights_that_do_not_fit_the_new_run(argument, message, rrl_command):
    source = rrl.train(pendulum("model=gru", "env.observe=[0,1]"))
    record("CartPole-v1", path="other.h5")
    assert_refused(rrl_command("train", "algo=sac", f"train.init_from={source}", argument), message)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help(command, rrl_command):
    status, out, _ = rrl_command(command, "--help")
    usage, keys = out.split("\nKeys\n")
    assert status == 0 and set(re.findall(r"^  rrl (\w+)", usage, re.M)) == {command}
    assert (ROOT / re.search(r"docs/\w+.md", keys)[0]).exists()
