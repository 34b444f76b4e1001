"""Simulators that misbehave, and the physics that public data was recorded in."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from helpers import QUICK, config_of, play, result_of, wait_for, write_minari
from processes import start_forked
from rrl.config import EnvConfig
from rrl.envs import simulators

STUCK = ["algo=sac", "env.id=toy_envs:Stuck-v0", *QUICK, "online.warmup=10", "train.steps=1e6", "train.log_every=1"]


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_sigterm_saves_a_run_whose_simulator_hangs(vectorization, rrl_command):
    patience = "rrl.runtime.signals.PATIENCE_SECONDS = rrl.envs.workers.CLOSE_TIMEOUT_SECONDS = 0.2"
    Path("main.py").write_text(
        f"import sys, rrl.cli, rrl.envs.workers, rrl.runtime.signals; {patience}; sys.exit(rrl.cli.main())"
    )
    options = f"env.vectorization={vectorization}", "env.num_envs=1", "eval.episodes=0", "out=run"
    process, metrics = start_forked("main.py", "train", *STUCK, *options), Path("run/metrics.jsonl")
    try:
        wait_for(lambda: metrics.exists() and metrics.read_text())
        Path("planned").write_text("hang")
        Path("planned").rename("trouble")
        wait_for(Path("stuck").exists)
        os.kill(process.pid, signal.SIGTERM)
        process.join(60)
    finally:
        process.kill()
    Path("trouble").unlink()
    done = result_of("run")["steps"]
    assert process.exitcode == 143 and done == len(metrics.read_text().splitlines()) > 0
    assert rrl_command("resume", "run=run", f"train.steps={done + 2}", "env.vectorization=sync")[0] == 0


def test_a_simulator_that_exits_is_a_crash(rrl_command):
    assert rrl_command("train", *STUCK, "train.steps=2", "out=run")[0] == 0
    Path("trouble").write_text("exit")
    for command in (["train", *STUCK], ["eval", "run=run"], ["eval", "run=run", "env.vectorization=async"]):
        status, _, err = rrl_command(*command)
        assert status == 1 and "sys.exit(0)" in err


@pytest.mark.parametrize(
    ("dataset", "as_recorded"), [("mujoco/hopper/medium-v0", True), ("hopper-medium-v2", True), ("me/hopper-v0", False)]
)
def test_hopper_has_the_physics_of_the_public_data(dataset, as_recorded):
    """The expected values are those of MuJoCo 3.2.3, with which Minari's sets were recorded."""
    config = EnvConfig(id="Hopper-v5", kwargs={"terminate_when_unhealthy": False}, dataset=dataset)
    with simulators(config, 1, None) as (env,):
        env.reset(seed=0)
        last = [env.step(0.3 * np.sin(0.2 * step + np.arange(3)))[0] for step in range(100)][-1]
    assert (
        last[:3] == pytest.approx([0.5981101963056166, -2.4713775184339606, -1.4429904078187725], abs=1e-8)
    ) == as_recorded


def test_a_requirement_that_is_not_met_is_a_warning(rrl_command):
    env = gym.make("Pendulum-v1")
    write_minari("me/swing-v0", env, play(env, 1), {"requirements": ["mujoco==3.2.3", "gymnasium>=1.0", "absent", "?"]})
    status, _, err = rrl_command("train", *QUICK, "env.dataset=me/swing-v0", "env.id=Pendulum-v1")
    assert status == 0 and err.count("was recorded with") == 1 and "mujoco==3.2.3" in err


def test_the_physics_are_stored_and_pass_on_to_fine_tuning_and_to_collected_data(rrl_command):
    env = gym.make("Hopper-v5")
    write_minari("mujoco/hopper/medium-v0", env, play(env, 2), {"requirements": ["mujoco==3.2.3"]})
    assert "recorded with" not in rrl_command("train", "env=hopper-medium", *QUICK, "out=run")[2]
    rrl_command(
        "train", "algo=sac", "train.init_from=run", "online.data_share=0", "online.warmup=9", *QUICK, "out=tuned"
    )
    assert config_of("run")["env"]["kwargs"] == config_of("tuned")["env"]["kwargs"] == {"mujoco_before_3_5": True}
    rrl_command("collect", "run=run", "dataset=me/hop-v0", "episodes=1")
    assert (
        "add env.kwargs.mujoco_before_3_5"
        in rrl_command("train", "env=hopper-medium", "env.dataset=me/hop-v0", *QUICK)[2]
    )
