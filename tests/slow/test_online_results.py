"""The online results of docs/results.md, with default settings. Each test prints its figure."""

import time

import pytest

import rrl
from helpers import metrics_of, result_of
from rrl.cli import main

pytestmark = pytest.mark.slow
each_seed = pytest.mark.parametrize("seed", [0, 1, 2])


def train(*overrides):
    began = time.process_time()
    run = rrl.train(["eval.episodes=50", "device=cpu", "train.threads=1", *overrides])
    print(f"return {result_of(run)['return_mean']:.4g} after {time.process_time() - began:.0f} CPU seconds")
    return run


def final_return(*overrides):
    return result_of(train(*overrides))["return_mean"]


@pytest.mark.parametrize(("model", "seed"), [("lstm", 0), ("lstm", 1), ("lstm", 2), ("mlp", 0)])
@pytest.mark.parametrize(("algo", "env", "goal"), [("sac", "pendulum", -250), ("dqn", "cartpole", 450)])
def test_hidden_velocities_need_a_memory(algo, env, goal, model, seed):
    found = final_return(f"algo={algo}", f"env={env}", "env.observe=positions", f"model={model}", f"seed={seed}")
    assert (found >= goal) == (model == "lstm")


@pytest.mark.parametrize("task", ["repeat-previous", "repeat-first", "position-only-cartpole"])
def test_a_memory_closes_half_of_popgyms_gap(task):
    options = ["algo=dqn", f"env=popgym-{task}", "train.env_steps=25000"]
    without = final_return(*options, "model=mlp")
    assert min(final_return(*options, f"seed={seed}") for seed in range(3)) >= (without + 1) / 2


def test_minigrid_memory_is_learned_beyond_a_guess():
    assert final_return("algo=dqn", "env=minigrid-memory") > 0.6


def record_and_learn(online, recording, goal, *offline_runs):
    assert main(["collect", f"run={online}", "dataset=me/circle-v0", *recording]) == 0
    for options in offline_runs:
        offline = result_of(train("algo=cql", "env.dataset=me/circle-v0", *options))
        print(f"data {offline['dataset']['return_mean']:.4g}")
        assert offline["return_mean"] >= max(goal, offline["dataset"]["return_mean"])


def test_train_collect_and_learn_from_the_recording():
    task = ["env=pendulum", "env.observe=positions", "train.steps=5000"]
    record_and_learn(train("algo=sac", *task), ["episodes=100", "noise=1"], -250, task)


def test_a_small_recording_of_images_is_enough():
    task = ["env.id=toy_envs:PictureCue-v0", "eval.episodes=200"]
    online = train("algo=dqn", *task, "train.steps=3000")
    record_and_learn(online, ["episodes=1000", "noise=0.6"], 0.9, *([*task, f"seed={seed}"] for seed in range(3)))


@each_seed
@pytest.mark.parametrize("algo", ["sac", "cql"])
def test_fine_tuning_keeps_the_lead_over_the_data(algo, seed):
    source = train("env=pendulum-mixed", "env.observe=positions", "train.steps=2000", f"seed={seed}")
    data = result_of(source)["dataset"]["return_mean"]
    run = train(f"algo={algo}", f"train.init_from={source}", "train.env_steps=6000", "eval.every=250", f"seed={seed}")
    curve = [row["return_mean"] for row in metrics_of(run) if "return_mean" in row]
    print(algo, [round(value, 1) for value in curve])
    assert min(curve) - data >= 0.8 * (curve[0] - data)
    assert curve[-1] >= curve[0]


@each_seed
def test_cql_matches_the_local_cheetah_data(seed):
    result = result_of(train("env=halfcheetah-medium-local", "train.steps=5000", "eval.episodes=20", f"seed={seed}"))
    print(f"data {result['dataset']['return_mean']:.0f}")
    assert result["return_mean"] >= result["dataset"]["return_mean"]
