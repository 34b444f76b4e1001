import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import rrl
from helpers import SEED, assert_same_training, on_call, result_of, sending
from logs import write_tank
from rrl.algos.common.improver import Improver
from rrl.core import Interrupted
from rrl.losses import lambda_returns
from rrl.world.identify import Identification
from worlds import TASK, TINY, acting, first_order_log, lagged_log, loop_task, report_of

pytestmark = pytest.mark.usefixtures("no_world_pictures")
LEARNING = TASK | TINY | {"algo.clone_steps": 30, "train.steps": 300, "algo.actor_lr": 0.03, "algo.gamma": 0.8}
LEARNING |= {"env.id": "toy_envs:Lagged-v0", "eval.episodes": 50, "eval.num_envs": 50}


BRIEF = TINY | {"algo.clone_steps": 10, "train.steps": 260, "algo.horizon": 16, "algo.actor_lr": 0.01, "world.steps": 2}
BRIEF |= {"device": "cpu", "seed": SEED}


@pytest.mark.learning
def test_the_policy_nears_the_optimum_that_is_known_by_hand():
    result = result_of(rrl.train(LEARNING, data=lagged_log()))
    best, steps = -1 / 48, 40
    assert (
        result["dataset"]["return_mean"] / steps < 30 * best and 2 * best < result["return_mean"] / steps < 0.8 * best
    )
    assert not result["improvement"]["kept_clone"] and result["improvement"]["gain"] > 0.2


@pytest.mark.learning
def test_a_constraint_is_kept_at_a_cost_in_reward():
    """The best policy is above 1 half of the time, and the controller is so about a tenth of the time."""
    run = rrl.train(LEARNING | {"env.constraints.low": "next(obs[0]) <= 1"}, data=lagged_log(spread=0.4))
    envs, act = gym.make_vec("toy_envs:Lagged-v0", 100), acting(run)
    seen = [envs.reset(seed=0)[0]]
    for _ in range(39):
        seen.append(envs.step(act(seen[-1]))[0])
    level = np.array(seen)[3:, :, 0]
    assert (level > 1).mean() < 0.12 and level.mean() > 0.6 and not result_of(run)["improvement"]["kept_clone"]


@pytest.mark.learning
def test_a_pi_loop_is_improved_on_the_true_plant_and_the_interval_holds_the_gain():
    loop, task = loop_task("lag", "manual", 12_000, seed=21)
    run = rrl.train(task | BRIEF)
    ours, theirs = loop.truth(acting(run)), loop.truth()
    (found,) = rrl.compare(run, {"device": "cpu", "seed": SEED})["policies"]
    assert ours.reward - theirs.reward > 0.25 * abs(theirs.reward) and ours.broken <= theirs.broken
    assert (
        found["verdict"] == "better"
        and found["gain_interval"][0] < ours.reward - theirs.reward < found["gain_interval"][1]
    )


@pytest.mark.learning
@pytest.mark.parametrize(("excitation", "roles"), [("none", True), ("setpoints", False)])
def test_where_the_effect_is_not_identified_the_policy_is_the_clone_and_no_gain_is_claimed(excitation, roles, capsys):
    loop, task = loop_task("lag", excitation, 4000, roles=roles)
    run = rrl.train(task | BRIEF | {"train.steps": 70})
    assert "the controller's clone. Only feedback moved OP" in capsys.readouterr().out
    assert "gain" not in result_of(run)["improvement"]
    assert loop.truth(acting(run), steps=300).reward > 1.15 * loop.truth(steps=300).reward
    (found,) = rrl.compare(run, {"device": "cpu"})["policies"]
    assert found["verdict"] == "unknown" and "step test" in found["reason"]


def test_only_a_caution_of_zero_leaves_the_clone_with_no_evidence():
    options, data = TASK | TINY | {"algo.clone_steps": 5, "world.steps": 2}, lagged_log(spread=0)
    run, clone = (rrl.train(options | {"train.steps": steps}, data=data) for steps in (60, 5))
    assert_close(*(torch.load(it / "policy.pt")["weights"] for it in (run, clone)), atol=0, rtol=0)
    reckless = rrl.train(options | {"train.steps": 60, "algo.caution": 0}, data=data)
    assert not result_of(reckless)["improvement"]["kept_clone"]


@pytest.mark.learning
def test_an_action_whose_effect_is_not_identified_is_held_while_another_improves():
    data = lagged_log()
    data["actions"] = np.hstack([data["actions"], np.ones_like(data["actions"])])
    task = LEARNING | {"env.reward": "-(next(obs[0]) - 1) ** 2 - action[1]", "env.id": None, "eval.episodes": 0}
    task |= {"algo.clone_steps": 100, "train.steps": 250, "algo.actor_lr": 0.01}
    reckless, careful = (rrl.train(task | {"algo.caution": it, "out": f"runs/{it}"}, data=data) for it in (0, 1))
    actions = [acting(run)(np.array([[0.4, 0, 0]]))[0] for run in (reckless, careful)]
    assert actions[0][1] < 0 and actions[1][1] == pytest.approx(1, abs=0.2) and actions[1][0] > 0.3
    (found,) = rrl.compare(reckless, {"world.steps": 2, "device": "cpu"})["policies"]
    assert found["verdict"] == "unknown" and "actions[1] never varies" in found["reason"]


@pytest.mark.learning
@pytest.mark.parametrize(
    "hold", [lambda x: x[::40].repeat(40), lambda x: (x / 1.5).round() * 1.5], ids=["lab", "coarse"]
)
def test_a_rarely_changing_reading_in_a_formula_is_never_replayed_on_a_guess(hold):
    data = first_order_log(4000, lambda step, x, rng: rng.normal() - x)
    table = pd.DataFrame(data).assign(obs_purity=hold(pd.Series(data["obs"]).ewm(alpha=0.003).mean().to_numpy() * 30))
    task = {"env.reward": "-action - max(0, -next(obs_purity))", "env.columns.observation": ["obs*"], "train.steps": 70}
    run = rrl.train(BRIEF | task, data=table)
    (found,) = rrl.compare(run, {"world.steps": 2, "device": "cpu"})["policies"]
    assert (
        found["verdict"] == "unknown"
        and "obs_purity" in found["reason"]
        and result_of(run)["improvement"]["kept_clone"]
    )


@pytest.mark.learning
@pytest.mark.parametrize("weight", [0, 1])
def test_nor_is_one_that_a_learned_reward_depends_on(weight):
    data = first_order_log(4000, lambda step, x, rng: rng.normal() - x)
    purity = 10 * pd.Series(data["obs"]).ewm(alpha=0.01).mean().to_numpy()[::40].repeat(40)
    table = pd.DataFrame(data).assign(obs_purity=purity, reward=weight * purity - data["action"])
    world = rrl.fit(
        {"env.columns.observation": ["obs*"], "world.steps": 600, "device": "cpu", "seed": SEED}, data=table
    )
    assert any("obs_purity, which the reward" in it for it in report_of(world)["warnings"]) == bool(weight)


@pytest.mark.learning
def test_weights_that_no_check_has_seen_are_never_saved(monkeypatch):
    on_call(monkeypatch, Improver, "update", 175, sending(signal.SIGINT))
    with pytest.raises(Interrupted):
        rrl.train(LEARNING | {"eval.every": 200, "out": "run"}, data=lagged_log())
    assert "between two checks" in result_of(Path("run"))["improvement"]["reason"]
    saved, passed = (acting(it)(np.array([[0.4, 0, 0]]))[0, 0] for it in ("run/policy.pt", "run/best.pt"))
    assert saved < 0.3 < passed


def tripping_log():
    """One long log with a cost at each step. An action above 1.5 trips the plant half of the time."""
    rng, data = np.random.default_rng(SEED), first_order_log(6000, lambda step, x, rng: 0.6 * rng.normal(), noise=0)
    return data | {"terminated": (data["action"] > 1.5) & (rng.random(6000) < 0.5)}


@pytest.mark.learning
@pytest.mark.parametrize(("cost", "trips"), [(None, False), (50, False), (0, True)])
def test_tripping_the_plant_is_no_saving_unless_the_task_says_that_an_end_is_free(cost, trips):
    task = {
        "env.reward": "-3 - 10 * (next(obs) - 0.4) ** 2",
        "env.terminal_cost": cost,
        "env.limits.low": -2,
        "env.limits.high": 2,
    }
    run = rrl.train(BRIEF | task | {"world.steps": 800, "algo.horizon": 8, "algo.caution": 0.01}, data=tripping_log())
    act, x, actions = acting(run), np.linspace(-0.5, 0.5, 8)[:, None], []
    for _ in range(20):
        actions.append(np.reshape(act(x), (8, 1)))
        x = 0.8 * x + 0.2 * actions[-1]
    assert (np.mean(np.array(actions) > 1.5) > 0.1) == trips and (trips or x.mean() > 0.25)


def test_a_run_on_a_task_file_resumes_exactly_from_any_phase(rrl_command, monkeypatch):
    options = TINY | {"env": write_tank(), "algo.clone_steps": 3, "world.steps": 4, "device": "cpu", "algo.caution": 0}
    whole = rrl.train(options | {"train.steps": 58, "out": "whole"})
    on_call(monkeypatch, Identification, "fit_transfer", 1, sending(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="saved at update 0"):
        rrl.train(options | {"train.steps": 58, "out": "parts"})
    for steps in (2, 7, 55, 58):
        assert rrl_command("resume", "run=parts", f"train.steps={steps}")[0] == 0
    assert_same_training("parts", whole)
    policy = rrl.load_policy(whole)
    assert 40 <= policy.act([20, "cold", 50], policy.initial_carry())[0] <= 60


def test_a_fitted_world_is_used_and_copied_if_it_suits_the_task():
    data, world = lagged_log(), rrl.fit(TASK | {"out": "world"}, data=lagged_log(20))
    options = TASK | TINY | {"world.path": "world", "train.steps": 4}
    assert rrl.load_world(rrl.train(options, data=data)).key == rrl.load_world(world).key
    for change, message in [
        ({"env.observe": None}, "leaves out"),
        ({"env.limits.high": 3}, "other actions"),
        ({"env.reward": None}, "another reward"),
        ({"env.setpoints": [1]}, r"observations\[1\] is in env.setpoints"),
        ({"env.exogenous": None}, r"observations\[1\] is in env.exogenous"),
    ]:
        with pytest.raises(ValueError, match=message):
            rrl.train(options | change, data=data)
    with pytest.raises(ValueError, match="applies to algo=model_based"):
        rrl.train({"world.path": "world"}, data=data)


def test_lambda_returns_equal_those_worked_by_hand():
    rewards, values = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])
    assert lambda_returns(rewards, torch.tensor([0.5, 0.0, 0.5]), values, 0.5).tolist() == [4, 2, 18]
    assert lambda_returns(rewards, torch.full((3,), 0.5), values, 1).tolist() == [6.5, 11, 18]
