"""Online runs: what is stored, resuming, worker processes, and starting from another run."""

import signal
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from torch.testing import assert_close

import rrl
import toy_envs
from helpers import (
    CPU,
    SMALL,
    assert_same_training,
    build,
    config_for,
    everything,
    metrics_of,
    on_call,
    pendulum,
    record,
    result_of,
    sending,
    write_hdf5,
)
from processes import run_forked
from rrl.config import EnvConfig
from rrl.config.schema import OnlineConfig
from rrl.data.prepare.infer_spec import infer_spec
from rrl.data.replay.logged import ReplayBuffer
from rrl.data.replay.ring import RingBuffer
from rrl.deploy.policy import Policy
from rrl.envs.spaces import zero_observation
from rrl.envs.workers import open_simulators
from rrl.runs.folder import RunFolder
from rrl.training.play.collector import Collector
from rrl.training.sources import OnlineSource

BRIEF = [*SMALL, "online.warmup=14", "env.num_envs=2", "eval.episodes=1", "train.log_every=5", "eval.every=10"]
SAC = [*BRIEF, "algo=sac", "env=pendulum", "env.kwargs.max_episode_steps=12"]
DQN = [*BRIEF, "algo=dqn", "env=cartpole", "env.observe=positions", "online.replay_size=60", "online.epsilon_steps=70"]
DQN += ["env.kwargs.max_episode_steps=15"]


def collector_for(envs, trained=False, **options):
    spec = infer_spec(None, envs[0], EnvConfig())
    ring = RingBuffer(spec, zero_observation(envs[0].observation_space), 5000, len(envs), 1, 0, CPU)
    collector, explorer = Collector(ring, envs, OnlineConfig(**options), 0, trained), build(spec)[0].explorer()
    collector.attach(explorer)
    return collector, explorer


@pytest.mark.parametrize("isolated", [False, True], ids=["sync", "async"])
def test_stored_steps_are_those_of_a_single_env_and_none_is_a_reset(isolated):
    with open_simulators("toy_envs:Counter-v0", {}, 3, isolated) as envs:
        collector, explorer = collector_for(envs, epsilon=1.0)
        collector.play_until(90, explorer)
    collector.ring.rebuild_index()
    batch, episodes, env = everything(collector.ring), {}, gym.make("toy_envs:Counter-v0")
    assert len(batch.mask) == 90
    for row, (frame, successor) in enumerate(batch.observations.tolist()):
        step = (frame, int(batch.actions[row]) + 1, float(batch.rewards[row]), bool(batch.terminated[row]), successor)
        episodes.setdefault(int(frame[0]), []).append(step)
    assert {3, 5} <= {len(steps) for steps in episodes.values()} <= {1, 2, 3, 4, 5}
    for seed, steps in episodes.items():
        observation, _ = env.reset(seed=seed)
        for frame, action, reward, terminated, successor in steps:
            assert frame == observation.tolist()
            observation, *outcome, _, _ = env.step(action)
            assert [successor, reward, terminated] == [observation.tolist(), *outcome]


def test_each_row_starts_its_episodes_with_an_empty_memory_and_remembers_the_actions_taken():
    with open_simulators("toy_envs:Counter-v0", {}, 3) as envs:
        collector, explorer = collector_for(envs, epsilon=1.0)
        collector.player.record = True
        for steps in range(3, 60, 3):
            collector.play_until(steps, explorer)
            for row, episode in collector.player.running.items():
                policy = Policy.of(explorer)
                carry = policy.initial_carry()
                for observation, action in zip(episode.observations, episode.actions, strict=False):
                    carry = policy.act(observation, carry)[1] | {"action": torch.tensor(action - 1)}
                assert_close({name: part[row] for name, part in collector.player.carry.items()}, carry)


@pytest.mark.parametrize(("trained", "expected"), [(False, [1, 1, 0.75, 0.1, 0.1]), (True, [0.1] * 5)])
def test_epsilon_falls_after_the_warm_up_unless_the_policy_is_trained(trained, expected):
    options = {"warmup": 10, "epsilon": 0.1, "epsilon_steps": 0 if trained else 100}
    collector, shares = collector_for([gym.make("CartPole-v1")], trained, **options)[0], []
    for collector.steps in (0, 10, 35, 105, 9000):
        shares.append(collector._exploration().random_share)
    assert shares == pytest.approx(expected)


def test_play_uses_the_latest_weights():
    collector, explorer = collector_for([gym.make("CartPole-v1")], epsilon=0.0)
    for steps, best in [(3, 0), (6, 1)]:
        explorer.head[-1].bias.data[best] += 100 * steps
        collector.play_until(steps, explorer)
    assert collector.ring.actions[:6].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("arguments", [SAC, DQN], ids=["sac", "dqn"])
def test_an_online_run_resumes_bit_for_bit_in_the_middle_of_its_episodes(arguments, rrl_command):
    rrl.train([*arguments, "train.steps=40", "out=whole"])
    rrl.train([*arguments, "train.steps=20", "out=halves"])
    assert RunFolder("halves").load_checkpoint()["collector"]["games"]
    status, _, err = rrl_command("resume", "run=halves", "train.steps=40")
    assert status == 0 and "did not repeat" not in err
    assert_same_training("halves", "whole")
    assert metrics_of("halves") == metrics_of("whole")


@pytest.mark.parametrize("call", [5, 30], ids=["in the warm-up", "later"])
def test_a_signal_during_play_loses_nothing(call, rrl_command, monkeypatch):
    rrl.train([*SAC, "train.steps=30", "out=whole"])
    on_call(monkeypatch, RingBuffer, "add", call, sending(signal.SIGINT))
    assert rrl_command("train", *SAC, "train.steps=30", "out=run")[0] == 130
    assert rrl_command("resume", "run=run")[0] == 0
    assert_same_training("run", "whole")


def test_a_simulator_that_does_not_repeat_itself_resumes_with_new_episodes(rrl_command, monkeypatch):
    rrl.train([*BRIEF, "algo=sac", "env.id=toy_envs:Steady-v0", "train.steps=10", "out=run"])
    monkeypatch.setattr(toy_envs.Steady, "frame", lambda self: self.np_random.normal(size=2) + 1)
    status, _, err = rrl_command("resume", "run=run", "train.steps=12")
    assert status == 0 and "2 running episodes end where they were saved" in err
    assert RunFolder("run").load_checkpoint()["collector"]["ring"]["table"][:, 1].tolist() == [10, 10, 2, 2, 1, 1]


def test_a_resumed_episode_must_repeat_from_its_first_frame_on(rrl_command, monkeypatch):
    rrl.train([*BRIEF, "algo=dqn", "env.id=toy_envs:Cue-v0", "train.steps=1", "out=run"])  # 3 steps into episodes
    frame = toy_envs.Cue.frame
    monkeypatch.setattr(toy_envs.Cue, "frame", lambda self: frame(self) * [-1, 1])
    assert "2 running episodes end" in rrl_command("resume", "run=run", "train.steps=2")[2]


def test_a_budget_that_ends_between_two_updates_can_be_raised_bit_for_bit(rrl_command):
    rrl.train([*DQN, "train.env_steps=60", "out=whole"])
    rrl.train([*DQN, "train.env_steps=36", "out=halves"])
    assert result_of("halves")["env_steps"] == 34 and rrl_command("resume", "run=halves", "train.env_steps=60")[0] == 0
    assert_same_training("halves", "whole")


def test_a_reward_must_be_one_number(rrl_command, monkeypatch):
    monkeypatch.setattr(toy_envs.Uneven, "outcome", lambda self, action: (np.ones(2), False))
    status, _, err = rrl_command("train", *BRIEF, "algo=sac", "env.id=toy_envs:Uneven-v0")
    assert status == 2 and "one number a step" in err


def test_fine_tuning_merges_the_simulators_arguments(rrl_command):
    source = rrl.train([*SAC, "env.kwargs.g=3.0", "train.steps=1"])
    for typed, kwargs in [("env.kwargs.g=5.0", {"g": 5.0, "max_episode_steps": 12}), ("env.kwargs={}", {})]:
        printed = rrl_command("train", f"train.init_from={source}", typed, "--cfg", "job")[1]
        assert yaml.safe_load(printed)["env"]["kwargs"] == kwargs


def test_new_data_in_other_units_than_the_weights_is_refused(rrl_command):
    source, wide = rrl.train(pendulum()), record("Pendulum-v1", path="wide.h5", actions=np.full((400, 1), 20.5))
    status, _, err = rrl_command("train", f"train.init_from={source}", f"env.dataset={wide}")
    assert status == 2 and "100% of the data's actions lie outside" in err


@pytest.mark.parametrize("simulator", [True, False], ids=["with a simulator", "without"])
@pytest.mark.parametrize("sees", ["scalar", "discrete"])
def test_a_lone_number_from_a_table_can_be_fine_tuned_and_resumed(sees, simulator, rrl_command):
    steps, env = np.arange(8), ["env.id=toy_envs:Anything-v0", f"env.kwargs.sees={sees}"]
    path = write_hdf5("a.h5", observations=steps % 2, actions=4 + steps % 3, rewards=steps, terminals=steps == 7)
    source = rrl.train([*SMALL, f"env.dataset={path}", "train.steps=1", *env * simulator])
    run = rrl.train(["algo=dqn", f"train.init_from={source}", *env, "train.env_steps=20", "eval.episodes=1"])
    assert rrl_command("resume", f"run={run}", "train.env_steps=30")[0] == 0


def test_a_budget_in_steps_sets_the_updates_and_can_be_raised(rrl_command):
    run = rrl.train([*DQN, "train.env_steps=54"])
    assert (result_of(run)["steps"], result_of(run)["env_steps"], result_of(run)["dataset"]) == (10, 54, None)
    assert rrl_command("resume", f"run={run}", "train.env_steps=94")[0] == 0
    assert rrl_command("resume", f"run={run}", "train.steps=25")[0] == 0
    assert [row["env_steps"] for row in metrics_of(run)] == [34, 54, 74, 94, 114]
    assert "train.env_steps must be 114 or more" in rrl_command("resume", f"run={run}", "train.env_steps=50")[2]


def test_the_warm_up_gives_the_scales_and_rewards_keep_their_sign():
    run = rrl.train([*BRIEF, "algo=sac", "env.id=toy_envs:Steady-v0", "train.steps=1"])
    checkpoint = RunFolder(run).load_checkpoint()
    frames = checkpoint["collector"]["ring"]["columns"][0].reshape(2, 9, 2)[:, :8]
    assert_close(checkpoint["learner"]["actor.encoder.frame_mean"], frames.mean((0, 1)))
    assert (checkpoint["scales"]["reward_shift"], checkpoint["scales"]["reward_std"]) == (0, 10)


def test_workers_train_exactly_as_this_process_does_even_for_a_script_with_its_own_env():
    Path("script.py").write_text("""
import sys, gymnasium as gym, rrl, toy_envs
class Mine(toy_envs.Uneven):
    pass
gym.register("Mine-v0", Mine)
for mode in ("sync", "async"):
    rrl.train([*sys.argv[1:], "env.id=Mine-v0", f"env.vectorization={mode}", f"out={mode}"])
""")
    done = run_forked("script.py", *BRIEF, "algo=sac", "train.steps=10")
    assert done.returncode == 0, done.stderr
    assert_same_training("async", "sync")


@pytest.mark.parametrize(("how", "cause"), [("raise", "RuntimeError: the gearbox jammed"), ("die", "signal 9")])
@pytest.mark.slow
def test_a_crash_in_a_worker_ends_the_run_with_its_cause_and_keeps_the_save(how, cause, rrl_command, monkeypatch):
    started, popen = [], subprocess.Popen  # other tests' libraries leave helper processes of their own
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    arguments = [*BRIEF, "algo=sac", "env.id=toy_envs:Fragile-v0", "env.num_envs=1", "train.steps=55"]
    rrl.train([*arguments, "out=whole"])
    Path("broken").write_text(how)
    status, _, err = rrl_command("train", *arguments, "env.vectorization=async", "train.checkpoint_every=20", "out=run")
    result = result_of("run")
    assert status == 1 and cause in err and cause in result["error"]
    assert (result["status"], result["steps"]) == ("failed", 40)
    assert started and all(worker.returncode is not None for worker in started)
    Path("broken").unlink()
    assert rrl_command("resume", "run=run", "env.vectorization=sync")[0] == 0
    assert_same_training("run", "whole")


@pytest.mark.parametrize(("algo", "env_id"), [("cql", "Pendulum-v1"), ("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_fine_tuning_starts_as_the_source_ended_and_mixes_in_its_data(algo, env_id, monkeypatch, rrl_command):
    given = [f"env.id={env_id}", f"env.dataset={record(env_id)}", "env.kwargs.max_episode_steps=20", "eval.episodes=2"]
    source = rrl.train([*SMALL, *given, "model=gru", "env.observe=[0,1]", "train.steps=3"])
    shares, sample = [], ReplayBuffer.sample
    monkeypatch.setattr(ReplayBuffer, "sample", lambda *given: shares.append(given) or sample(*given))
    options = ["online.warmup=4", "online.data_share=0.75", "train.batch_size=8", "eval.episodes=2", "train.steps=2"]
    run = rrl.train([f"algo={algo}", f"train.init_from={source}", *options])
    assert (metrics_of(run)[0]["step"], metrics_of(run)[0]["return_mean"]) == (0, result_of(source)["return_mean"])
    assert [(type(replay).__name__, rows) for replay, rows in shares[:2]] == [("RingBuffer", 2), ("ReplayBuffer", 6)]
    assert result_of(run)["dataset"] == result_of(source)["dataset"]
    assert_close(*(RunFolder(folder).load_checkpoint()["scales"] for folder in (run, source)))
    assert rrl_command("resume", f"run={run}", "train.steps=3")[0] == 0


def test_a_run_can_go_on_offline_or_without_its_sources_data():
    source = rrl.train(pendulum("out=source"))
    offline = rrl.train(pendulum(f"train.init_from={source}"))
    assert result_of(offline)["env_steps"] is None
    Path("data.hdf5").unlink()
    alone = rrl.train([*SAC, f"train.init_from={source}", "online.data_share=0", "train.steps=2"])
    assert result_of(alone)["dataset"] is None and result_of(alone)["env_steps"] == 16


def test_a_batch_always_has_fresh_rows():
    collector, explorer = collector_for([gym.make("CartPole-v1")])
    collector.play_until(1, explorer)
    spec = collector.ring.spec
    learner, data = build(spec, "train.seq_len=1", "train.burn_in=0")
    batch = OnlineSource(collector, data, learner, config_for(spec).with_values({"online.data_share": 0.99})).sample(3)
    assert (batch.rewards == 1).flatten().tolist() == [True, False, False]
