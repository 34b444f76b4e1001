"""Fitted Q evaluation and held-out errors, on tasks whose values can be worked out by hand."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import rrl
from helpers import (
    CONTINUOUS,
    DISCRETE,
    MODELS,
    QUICK,
    SEED,
    assert_same_training,
    build,
    everything,
    metrics_of,
    pendulum,
    random_episodes,
    result_of,
    slow,
)
from rrl.deploy.policy import Exploration
from rrl.evaluation.fqe.estimate import policy_actions_on_logs

GAMMA = 0.9


def write_log(rows, header="episode,obs_cue,obs_ask,action,reward,terminated", path="log.csv"):
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def cue_log(continuous, chance_of_right=0.5, episodes=600):
    """A cue of ±1, two silent steps and a question. The answer pays 10 * cue * action, and every step costs 1."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        cue = 2 * (episode % 2) - 1
        for step in range(4):
            action = rng.uniform(-1, 1) if continuous else cue * (1 if rng.random() < chance_of_right else -1)
            rows.append(
                [episode, cue * (step == 0), int(step == 3), action, 10 * cue * action * (step == 3) - 1, step == 3]
            )
    write_log(rows)
    return np.array([row[4] for row in rows]).reshape(-1, 4) @ GAMMA ** np.arange(4)


def exact_value(run):
    """By every path: the policy's own earlier actions are the only ones that it meets."""
    policy, total = rrl.load_policy(run), 0
    for cue in (-1, 1):
        carry = policy.initial_carry()
        for frame in ([cue, 0], [0, 0], [0, 0], [0, 1]):
            action, carry = policy.act(frame, carry)
        total += (10 * cue * action.item() * GAMMA**3 - (1 - GAMMA**4) / (1 - GAMMA)) / 2
    return total


def trained(*overrides):
    sizes = ["model.hidden_size=16", "model.head_sizes=[32]", "algo.critic_lr=0.005", "train.seq_len=episode"]
    sizes += [f"seed={SEED}"]
    return rrl.train(
        ["env.dataset=log.csv", f"algo.gamma={GAMMA}", *sizes, "train.batch_size=32", "device=cpu", *overrides]
    )


def evaluated(rrl_command, run, *overrides):
    status, out, err = rrl_command("eval", f"run={run}", "eval.method=fqe", "json=true", "device=cpu", *overrides)
    assert status == 0, err
    return json.loads(out)


@pytest.mark.learning
@pytest.mark.parametrize(
    ("continuous", "options", "about"),
    [
        (False, [], 3.851),
        slow(False, ["model=mlp"], -3.439),
        slow(False, ["env.observe=[obs_ask]"], -3.439),
        slow(True, ["algo.actor_lr=0.005", "algo.num_repeat_actions=2"], 3.5),
    ],
    ids=["discrete", "no memory", "cue hidden", "continuous"],
)
def test_the_value_is_within_5_percent_on_a_task_that_needs_memory(continuous, options, about, rrl_command):
    logged = cue_log(continuous)
    run = trained("train.steps=200", *options)
    found, exact = evaluated(rrl_command, run, "eval.updates=800"), exact_value(run)
    assert exact == pytest.approx(about, abs=0.5) and found["value"] == pytest.approx(exact, rel=0.05)
    assert found["value_interval"][0] < found["value"] < found["value_interval"][1] and not found["warnings"]
    assert found["behavior_value"] == found["logged_value"] == pytest.approx(logged.mean())


@pytest.mark.slow
@pytest.mark.learning
def test_a_time_limit_is_no_end_for_the_policy_or_the_behaviour(rrl_command):
    """Action 1 pays 2 and action 0 nothing, for ever. The logs toss a coin and stop after 5 steps."""
    actions = np.ravel([*itertools.product((0, 1), repeat=5)] * 12)  # each sequence equally often, so 10 is exact
    write_log(([row // 5, 0, 0, action, 2 * action, False] for row, action in enumerate(actions)))
    found = evaluated(rrl_command, trained("train.steps=100", "algo.penalty_weight=0.1"), "eval.updates=800")
    assert [found[key] for key in ("value", "behavior_value", "logged_value")] == pytest.approx(
        [20, 10, 4.095], rel=0.05
    )


@pytest.mark.learning
def test_nothing_counts_after_the_first_of_a_run_of_true_ends(rrl_command):
    write_log([row // 5, 0, 0, 0, 1, row % 5 >= 2] for row in range(100))
    found = evaluated(rrl_command, trained("train.steps=1"), "eval.updates=200")
    assert [found[key] for key in ("value", "behavior_value", "logged_value")] == pytest.approx([2.71] * 3, rel=0.05)


@pytest.mark.slow
@pytest.mark.learning
def test_it_warns_of_a_policy_that_leaves_the_data_and_of_a_short_fit(rrl_command):
    cue_log(False)
    run = trained("train.steps=200")
    cue_log(False, chance_of_right=0)
    (warning,) = [it for it in evaluated(rrl_command, run, "eval.updates=400")["warnings"] if "settled" not in it]
    assert "leaves the data" in warning
    status, out, err = rrl_command("eval", f"run={run}", "eval.method=fqe", "eval.updates=40")
    assert status == 0 and "not have settled" in err and "not in the interval" in out


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("spec", [CONTINUOUS, DISCRETE])
def test_the_policys_actions_along_the_logs_are_those_of_stepping_with_the_logged_past(spec, model, monkeypatch):
    monkeypatch.setattr("rrl.evaluation.fqe.estimate.STEPS", 4)
    monkeypatch.setattr("rrl.evaluation.fqe.estimate.MAX_FRAMES", 12)
    episodes, expected = random_episodes(spec), []
    policy = build(spec, f"model={model}", "model.previous_action=true")[0].policy()
    logged = iter(torch.as_tensor(spec.actions.encode(episodes.actions)))
    for frames in np.split(episodes.observations, episodes.first_frames[1:]):
        carry = policy.initial_carry()
        for step, frame in enumerate(frames):
            action, carry = policy.explore(
                frame, carry | ({"action": next(logged)} if step else {}), None, Exploration()
            )
            expected.append(action)
    assert_allclose(policy_actions_on_logs(policy, episodes), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval.updates=3"], "40 or more"),
        (["eval.episodes=5"], "does not take eval.episodes"),
        (["env.columns.reward=[]"], "Fitted Q evaluation needs rewards"),
        (["env.columns.observation=[obs_ask,obs_cue]"], "in another order"),
        (["env.columns.observation=obs_ask"], "observations of shape (2,)"),
        (["algo.gamma=1", "env.columns.terminated=[]"], "no finite value"),
    ],
)
def test_a_mistake(arguments, message, rrl_command):
    cue_log(False, episodes=9)
    status, _, err = rrl_command("eval", f"run={trained('train.steps=1')}", "eval.method=fqe", *arguments)
    assert status == 2 and message in err


@pytest.mark.draws
def test_with_no_simulator_training_shows_errors_on_episodes_that_it_never_learns_from(rrl_command):
    def run_with(*overrides):
        return rrl.train([*QUICK, "env.dataset=log.csv", "eval.every=5", "train.steps=10", *overrides])

    cue_log(False, episodes=30)
    run, halves = run_with(), run_with("train.steps=5")
    assert rrl_command("resume", f"run={halves}", "train.steps=10")[0] == 0
    assert_same_training(run, halves)
    assert_same_training(run, run_with("eval.every=1"))
    rows = metrics_of(run)
    assert rows == metrics_of(halves) and [row["step"] for row in rows if row["heldout_td_loss"] > 0] == [5, 10]
    assert result_of(run)["heldout"].items() < rows[-1].items() and 0 < rows[-1]["heldout_action_error"] < 1
    assert result_of(run_with("eval.holdout=0"))["heldout"] is None


@pytest.mark.slow
@pytest.mark.learning
def test_on_one_long_log_starts_are_spread_and_the_behaviour_is_the_baseline(rrl_command):
    """The controller earns 1 a step and manual spells earn 0. The log opens with five steps that pay 5."""
    manual = np.arange(2000) % 100 >= 70
    rows = ([0, int(row < 5), 0, int(it), 5 if row < 5 else 1 - it, False, int(it)] for row, it in enumerate(manual))
    write_log(rows, "episode,obs_cue,obs_ask,action,reward,terminated,manual")
    run = trained("algo=cql", "train.seq_len=8", "train.steps=100", "env.baseline=manual == 0")
    found = evaluated(rrl_command, run, "eval.updates=600")
    assert found["starts"] == "spread" and not any("episodes" in it for it in found["warnings"])
    assert [found[key] for key in ("value", "behavior_value", "logged_value")] == pytest.approx([10.1] * 3, rel=0.05)


@pytest.mark.slow
def test_a_fit_goes_on_until_it_settles_and_its_result_is_kept_with_the_run(rrl_command, monkeypatch):
    """Four steps take 120 updates to settle at the least, and the limit is four times the first cycle."""
    monkeypatch.setattr("rrl.evaluation.fqe.evaluator.UPDATES", 40)
    monkeypatch.setattr("rrl.evaluation.fqe.estimate.MAX_DRIFT", 100)
    cue_log(False, episodes=20)
    found = evaluated(rrl_command, run := trained("train.steps=1"))
    assert found["updates"] == 160 and not any("settled" in it for it in found["warnings"])
    assert result_of(run)["fqe"] == found and "FQE value" in rrl_command("report", f"runs={run}")[1]
    assert evaluated(rrl_command, run, "algo.gamma=0.1")["updates"] == 40
    monkeypatch.setattr("rrl.evaluation.fqe.estimate.MAX_DRIFT", 0)
    found = evaluated(rrl_command, run)
    assert found["updates"] == 160 and any("settled" in it for it in found["warnings"])
    cue_log(False, episodes=21)
    evaluated(rrl_command, run)
    assert result_of(run)["fqe"] == found  # an estimate on other data is not the run's


@pytest.mark.parametrize("swept", ["algo=cql,dqn", "algo.gamma=0.5,0.9"])
def test_a_search_over_discounts_is_refused_before_any_job(swept, rrl_command):
    cue_log(False, episodes=9)
    arguments = "env.dataset=log.csv", "eval.method=fqe", "hydra/sweeper=optuna", "out=search", swept
    status, _, err = rrl_command("train", "-m", *arguments)
    assert status == 2 and "must fix algo.gamma" in err and not Path("search").exists()


def test_the_held_out_action_error_is_the_saved_policys_and_is_also_in_the_users_units(rrl_command):
    write_log([row // 4, 0, 0, 30.5, 0, False] for row in range(80))
    options = "algo=bc", "model=mlp", "env.limits.low=0", "env.limits.high=100", "algo.actor_lr=0.03", "train.steps=30"
    status, out, _ = rrl_command("train", *QUICK, "env.dataset=log.csv", "out=run", *options)
    policy, found = rrl.load_policy("run"), result_of("run")["heldout"]
    error = abs(policy.act([0, 0], policy.initial_carry())[0].item() - 30.5)
    assert found["heldout_action_rmse"] == pytest.approx([error], rel=1e-3) and f"in your units, {error:.3g}" in out
    assert found["heldout_action_error"] == pytest.approx((error / 50) ** 2, rel=1e-2) and status == 0


def test_holding_out_the_middle_of_an_episode_makes_no_false_start():
    episodes = random_episodes(CONTINUOUS, lengths=(40, 30), terminate=False)
    episodes.observations[:, 0], episodes.rewards[:] = [*range(41), *range(31)], range(70)
    parts = [everything(part) for part in build(CONTINUOUS, episodes=episodes)[1].split(0.2)]
    for batch in parts:
        first, supervised = batch.observations[:, 0, 0], batch.rewards[:, 0] % 40
        assert (batch.started == (first > 0)).all() and (first == (supervised - 3).clamp(min=0)).all()
    kept, held = (set(batch.rewards[batch.mask].tolist()) for batch in parts)
    assert held == {*range(16, 24), *range(52, 58)} and kept == set(range(70)) - held


def test_where_time_limits_differ_the_rewards_of_a_step_are_compared(rrl_command):
    status, out, err = rrl_command("train", *pendulum("out=run"))
    found = result_of("run")
    assert status == 0 and "after 200 steps, and the simulator's after 20" in out and "far below" not in err
    assert found["step_reward"] == pytest.approx(found["return_mean"] / 20)
    assert found["data_step_reward"] == pytest.approx(found["dataset"]["return_mean"] / 200)
    table = rrl_command("report", "runs=run")[1]
    assert "reward of a step" in table and "data return" not in table
    same = rrl_command("eval", "run=run", "env.kwargs.max_episode_steps=200")[1]
    assert "reward of a step" not in same and f"{found['dataset']['return_mean']:.2f}" in same
