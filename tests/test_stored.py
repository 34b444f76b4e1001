"""Runs written by each released format version. Never regenerate them: users' files cannot be either."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import rrl
from helpers import metrics_of, result_of
from rrl.runs import RunFolder

STORED = Path(__file__).parent / "stored"
RUNS = ["v1-continuous", "v1-discrete", "v2-online-continuous", "v2-online-parts", "v3-fqe"]
RUNS += ["v3-bc", "v3-iql", "v3-td3_bc", "v3-cql-averaged", "v5-trust-region", "v5-partly-observed"]
each_run = pytest.mark.parametrize("name", RUNS)


@each_run
@pytest.mark.parametrize("file", ["policy.pt", "best.pt"])
def test_a_stored_policy_acts_as_it_did(name, file):
    expected = json.loads((STORED / name / "expected.json").read_text())
    policy = rrl.load_policy(STORED / name / file)
    carry = policy.initial_carry()
    for observation, recorded in zip(expected["observations"], expected["actions"], strict=True):
        action, carry = policy.act(observation, carry)
        assert_allclose(action, recorded, atol=1e-6)
    assert_allclose(carry["memory"].flatten(), expected["memory"], atol=1e-6)


@each_run
def test_a_stored_run_evaluates_and_resumes(name, rrl_command):
    shutil.copytree(STORED / name, "run")
    report = json.loads(rrl_command("eval", "run=run", "json=true")[1])
    assert report["return_mean"] == pytest.approx(result_of("run")["return_mean"], rel=1e-4)
    data = [f"env.dataset={path}" for path in Path("run").glob("*.hdf5")]
    assert rrl_command("resume", "run=run", *data, "train.steps=9")[0] == 0
    assert metrics_of("run")[:2] == metrics_of(STORED / name)
    assert (result_of("run")["status"], metrics_of("run")[2]["step"]) == ("finished", 9)


@each_run
def test_a_stored_run_can_be_fine_tuned(name):
    shutil.copytree(STORED / name, "source")
    options = ["train.init_from=source", "train.env_steps=24", "online.data_share=0", "eval.episodes=2", "device=cpu"]
    start = metrics_of(rrl.train(options))[0]
    assert start["step"] == 0 and start["return_mean"] == pytest.approx(result_of("source")["return_mean"], rel=1e-4)


def test_a_stored_onnx_file_acts_as_its_policy_did():
    expected = json.loads((STORED / "v1-discrete" / "expected.json").read_text())
    session = onnxruntime.InferenceSession(STORED / "v1-discrete.onnx")
    carry = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for observation, recorded in zip(expected["observations"], expected["actions"], strict=True):
        action, carry = session.run(None, {"observation": [observation], "carry": carry, "first": np.array([False])})
        assert action[0] == recorded
    assert_allclose(carry[0, : len(expected["memory"])], expected["memory"], atol=1e-5)


def test_a_run_from_a_later_release_is_refused(rrl_command):
    shutil.copytree(STORED / "v1-discrete", "run")
    Path("run/result.json").write_text(json.dumps(result_of("run") | {"format_version": 99}))
    status, _, err = rrl_command("resume", "run=run")
    assert status == 2 and "Upgrade rrl" in err


@pytest.mark.parametrize("name", ["grid", "search"])
def test_a_finished_sweep_is_skipped_when_its_command_is_run_again(name, inline_jobs):
    shutil.copytree(STORED / "v3-sweeps", ".", dirs_exist_ok=True)
    before = {file: file.read_bytes() for file in Path(name).glob("*/*")}
    rrl.train(json.loads(Path("commands.json").read_text())[name])
    assert not inline_jobs and before and {file: file.read_bytes() for file in Path(name).glob("*/*")} == before


def test_a_stored_run_on_a_task_file_takes_raw_readings_and_resumes(rrl_command):
    shutil.copytree(STORED / "v4-task", "run")
    policy, expected = rrl.load_policy("run"), json.loads(Path("run/expected.json").read_text())
    carry = policy.initial_carry()
    for reading, recorded in zip(expected["observations"], expected["actions"], strict=True):
        action, carry = policy.act(reading, carry)
        assert_allclose(action, recorded, atol=1e-4)
    assert rrl_command("resume", "run=run", "env.dataset=run/tank.csv", "train.steps=9")[0] == 0


@pytest.mark.parametrize("name", ["v3-cql-averaged", "v3-iql", "v3-td3_bc"])
def test_the_behaviour_models_error_survives_its_renaming(name, rrl_command):
    shutil.copytree(STORED / name, "run")
    before = RunFolder("run").load_checkpoint()["learner"]["behavior_error"]
    assert rrl_command("resume", "run=run", "env.dataset=run/data.hdf5")[0] == 0
    assert RunFolder("run").load_checkpoint()["learner"]["behavior.error"] == before
    assert (
        RunFolder("run").load_checkpoint()["scales"]["reward_headroom"] > 0 and result_of("run")["first_version"] == 3
    )


def test_a_version_1_world_predicts_and_rewards_as_it_did_but_is_not_identified():
    folder, expected = STORED / "v1-model-based", np.load(STORED / "v1-model-based" / "expected.npz")
    world = rrl.load_world(folder)
    assert_allclose(world.predict(expected["observations"], expected["actions"]), expected["predicted"], atol=1e-4)
    state = world.model.observe(world.log, torch.tensor([5]), torch.tensor([0]))
    assert_allclose(world.model.predict(state, world.log.actions[[6]]).reward[:, 0], expected["rewards"], atol=1e-4)
    assert not world.report["effects"]["actions"]["identified"]
    env = gym.make("rrl:World-v0", path=folder)
    env.reset(seed=0)
    assert env.step(np.float32([0.5]))[1] < 0


@pytest.mark.usefixtures("no_world_pictures")
def test_a_model_based_run_of_version_3_acts_as_it_did_and_resumes_from_its_weights_in_a_new_world(rrl_command):
    shutil.copytree(STORED / "v1-model-based", "run")
    expected, policy = np.load("run/expected.npz"), rrl.load_policy("run")
    carry = policy.initial_carry()
    for observation, recorded in zip(expected["observations"], expected["acted"], strict=True):
        action, carry = policy.act(observation, carry)
        assert_allclose(action, recorded, atol=1e-6)
    assert json.loads(Path("run/result.json").read_text())["comparison"]["verdict"] == "no_gain"
    assert RunFolder("run").read_result()["comparison"]["verdict"] == "unknown"
    before = RunFolder("run").load_checkpoint()["learner"]["actor.head.0.weight"]
    assert rrl_command("resume", "run=run", "env.dataset=run/data.npz", "train.steps=62")[0] == 0
    assert torch.equal(
        RunFolder("run").load_checkpoint()["learner"]["actor.head.0.weight"], before
    )  # the critic is first
    assert (
        rrl.load_world("run").report["effects"]["actions"]["identified"] and "gain" in result_of("run")["improvement"]
    )
    assert Path("run/world-version-1/world.pt").read_bytes() == (STORED / "v1-model-based/world/world.pt").read_bytes()
    assert rrl_command("compare", "runs=run", "world.steps=2")[0] == 0  # over a comparison of version 1


@pytest.mark.usefixtures("no_world_pictures")
def test_a_version_1_world_does_not_train_a_policy_and_a_version_1_fit_checkpoint_opens(capsys):
    folder = STORED / "v1-model-based"
    task = {"env.dataset": folder / "data.npz", "env.exogenous": [1], "device": "cpu", "world.steps": 2}
    run = rrl.train(task | {"algo": "model_based", "train.steps": 2, "world.path": folder})
    assert "fits its own" in capsys.readouterr().err and rrl.load_world(run).log is None
    Path("world").mkdir()
    shutil.copy(folder / "fit_checkpoint.pt", "world")
    assert (
        rrl.load_world(rrl.fit(task | {"out": "world", "env.exogenous": None})).report["relative_errors"]["recurrent"]
        > 0
    )


@pytest.mark.usefixtures("no_world_pictures")
def test_a_run_with_a_version_2_world_and_comparison_acts_predicts_reports_and_resumes(rrl_command):
    shutil.copytree(STORED / "v5-model-based", "run")
    expected, policy, world = np.load("run/expected.npz"), rrl.load_policy("run"), rrl.load_world("run")
    carry = policy.initial_carry()
    for observation, recorded in zip(expected["observations"], expected["acted"], strict=True):
        action, carry = policy.act(observation, carry)
        assert_allclose(action, recorded, atol=1e-4)
    assert_allclose(world.predict(expected["observations"], expected["actions"]), expected["predicted"], atol=1e-3)
    assert world.report["effects"]["OP"]["identified"]
    (judged,) = json.loads(Path("run/compare/comparison.json").read_text())["policies"]
    assert judged["verdict"] in rrl_command("report", "runs=run")[1]
    before = Path("run/world/world.pt").read_bytes()
    assert rrl_command("resume", "run=run", "env.dataset=run/loop.csv", "train.steps=10")[0] == 0
    assert result_of("run")["steps"] == 10 and Path("run/world/world.pt").read_bytes() == before
