"""`rrl compare`, on a plant whose true gains a plain loop gives."""

import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import rrl
from helpers import QUICK, ROOT, SEED, Page, jobs_of, play, result_of
from logs import write_tank
from rrl.evaluation.compare.verdict import judge, lower_bound
from rrl.sim.controller import StoredController
from worlds import TASK, first_order_log, lagged_log

pytestmark = pytest.mark.usefixtures("no_world_pictures")
FAST = {"world.steps": 2, "device": "cpu", "seed": SEED}


def constant_run(name, action, data, **task):
    """A run whose policy always takes `action`, within ±2."""
    run = rrl.train(TASK | task | {"algo": "bc", "model": "mlp", "train.steps": 1, "out": f"runs/{name}"}, data=data)
    stored = torch.load(run / "policy.pt")
    weight, bias = [tensor for key, tensor in stored["weights"].items() if key.startswith("head")][-2:]
    weight.zero_(), bias.fill_(math.atanh(action / 2))
    torch.save(stored, run / "policy.pt")
    return run


def true_reward(action):
    return np.mean([it.rewards for it in play(gym.make("toy_envs:Lagged-v0"), 100, lambda _: np.float32([action]))])


@pytest.mark.learning
def test_gains_match_the_true_plant_and_only_a_better_policy_is_recommended(rrl_command):
    data, actions = lagged_log(100), {"good": 0.4, "greedy": 0.58, "poor": -0.4}
    limit = {"env.constraints.low": "next(obs[0]) <= 1.2"}
    for name, action in actions.items():
        constant_run(name, action, data, **limit)
    Path("runs/loose").mkdir()
    shutil.copy("runs/good/policy.pt", "runs/loose/copy.pt")
    status, out, err = rrl_command("compare", "runs=runs", "json=true", "world.steps=2", "device=cpu", f"seed={SEED}")
    assert status == 0, err
    report = json.loads(out)
    found = {Path(entry["run"]).name: entry for entry in report["policies"]}
    for name, action in actions.items():
        (low, high), truth = found[name]["gain_interval"], true_reward(action) - data["rewards"].mean()
        assert found[name]["gain"] == pytest.approx(truth, rel=0.15) and low - 0.02 < truth < high + 0.02
    assert [found[name]["verdict"] for name in actions] == ["better", "no_gain", "worse"]
    assert "breaks low" in found["greedy"]["reason"] and found["greedy"]["constraints"]["low"]["broken"] > 0.3
    assert found["copy.pt"]["gain"] == found["good"]["gain"]  # every policy meets the same noise
    assert report["recommended"] == str(Path("runs/good").absolute()) and report["self_check"]["passed"]
    assert "good is the best of 3" in rrl_command("report", "runs=runs")[1]
    assert rrl.compare("runs", FAST) == report  # from the world that is kept


@pytest.mark.parametrize(
    ("episodes", "spread", "reason"), [(40, 0, "never varies"), (7, 0.6, "too short, with 273"), (2, 0.6, "too short")]
)
def test_a_log_that_cannot_tell_gives_unknown_and_says_what_would(episodes, spread, reason):
    report = rrl.compare(constant_run("one", 0.5, lagged_log(episodes, spread)), FAST | {"eval.updates": 40})
    (found,) = report["policies"]
    assert found["verdict"] == "unknown" and reason in found["reason"]
    assert report["recommended"] is None and math.isfinite(found["gain"])


def test_a_world_that_misjudges_the_controller_gives_no_verdict():
    """After one update, the model of the reward has not learned that the baseline's rows earn far more."""
    data = lagged_log() | {"mode": np.arange(1600) % 200 < 80}
    data["rewards"] = data["rewards"] + 9 * data["mode"]
    run = constant_run("one", 0.5, data, **{"env.reward": None, "env.baseline": "mode"})
    (found,) = rrl.compare(run, FAST)["policies"]
    assert found["verdict"] == "unknown" and "gives the controller" in found["reason"]


def test_columns_match_by_name_and_users_text_stays_text_in_the_page():
    log, names = lagged_log(), ["<script>x</script>", "$d$ & <img src=x>"]
    frame = pd.DataFrame(log["observations"][:, :2], columns=names).assign(
        action=log["actions"], timeout=log["timeouts"]
    )
    frame.to_csv("log.csv", index=False)
    task = {"env.dataset": "log.csv", "env.reward": f"-abs(next(`{names[0]}`) - 1) - 0.1 * action"}
    options = task | {"algo": "bc", "train.steps": 20, "device": "cpu", "env.columns.observation": names}
    run = rrl.train(options | {"out": "runs/<b>one"})
    same, swapped = (
        rrl.compare("runs", FAST | {"env.exogenous": [names[1]], "env.columns.observation": order})
        for order in (names, names[::-1])
    )
    assert swapped["policies"][0]["gain"] == pytest.approx(same["policies"][0]["gain"], abs=0.03)
    page = Page(swapped["page"])
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 2 and {names[0], "<b>one", "Where the gain comes from"} <= set(page.texts)
    with pytest.raises(ValueError, match="which the task lacks"):
        rrl.compare(run, FAST | {"env.columns.observation": names[:1]})


@pytest.mark.slow
def test_a_raw_log_with_a_category_is_compared_for_a_policy_file_alone(rrl_command):
    task = write_tank()
    shutil.copy(rrl.train([*QUICK, "algo=bc", f"env={task}"]) / "policy.pt", "alone.pt")
    assert "Name it: env=TASK.yaml" in rrl_command("compare", "runs=alone.pt")[2]
    status, out, _ = rrl_command("compare", "runs=alone.pt", f"env={task}", "world.steps=2", "out=here")
    assert status == 0 and "unknown" in out and "warm" in out and "keep the controller" in out
    Path("here/comparison.html").write_text("my own")
    assert "is not rrl's" in rrl_command("compare", "runs=alone.pt", f"env={task}", "out=here")[2]


def test_with_discrete_actions_fitted_q_evaluation_judges_and_says_so(rrl_command):
    rows = {"observations": np.zeros((1200, 1)), "actions": np.arange(1200) % 2, "terminals": np.ones(1200, bool)}
    options = {"algo.penalty_weight": 0.1, "train.steps": 60, "device": "cpu", "seed": SEED, "model": "mlp"}
    run = rrl.train(options, data=rows | {"rewards": 1.0 + rows["actions"]})
    report = rrl.compare(run, {"eval.updates": 300, "device": "cpu"})
    (found,) = report["policies"]
    assert (report["method"], found["verdict"], found["gain"]) == ("fqe", "better", pytest.approx(0.5, abs=0.1))
    assert "fitted Q evaluation" in found["reason"] and "fitted Q evaluation" in "".join(Page(report["page"]).texts)


@pytest.mark.slow
def test_a_search_maximises_the_lower_bound_of_the_gain(inline_jobs, capsys):
    search = [
        "-m",
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=1",
        "algo.actor_lr=interval(0.001,0.01)",
    ]
    task = [f"{key}={value}" for key, value in TASK.items()]
    options = ["algo=bc", "train.steps=30", "eval.method=compare", "world.steps=2", "out=search"]
    jobs = jobs_of(rrl.train([*search, *task, *options], data=lagged_log()))
    bounds = {job: lower_bound(result_of(job)["comparison"]) for job in jobs}
    assert len(bounds) == 2 and f"best  {max(bounds, key=bounds.get)}" in capsys.readouterr().out


def test_runs_on_different_tasks_need_a_named_one(rrl_command):
    task = write_tank()
    for name, reward in (("a", "-`TT-1.PV`"), ("b", "`TT-1.PV`")):
        rrl.train([*QUICK, "algo=bc", f"env={task}", f"env.reward={reward}", f"out=runs/{name}"])
    Path("empty").mkdir()
    for runs, message in (("runs", "differ in env.reward"), ("empty", "no runs"), ("absent", "does not exist")):
        status, _, err = rrl_command("compare", f"runs={runs}")
        assert status == 2 and message in err


@pytest.mark.parametrize(
    ("gain", "margin", "reasons", "verdict", "bound"),
    [
        (20, 5, {}, "better", 15),
        (20, 5, {"broken": "why"}, "no_gain", 0),
        (20, 5, {"doubt": "why"}, "unknown", 0),
        (20, 19.5, {}, "unknown", 0),
        (1, 3, {}, "no_gain", -2),
        (-2, 3, {}, "no_gain", -5),
        (-5, 3, {"doubt": "why"}, "worse", -8),
        (-5, 3, {"unknown": "why"}, "unknown", -8),
    ],
)
def test_the_rule_for_rewards_with_a_standard_deviation_of_100(gain, margin, reasons, verdict, bound):
    figures = {"gain": gain, "gain_interval": [gain - margin, gain + margin]}
    found = figures | judge(figures, 1, 100, **reasons)
    assert (found["verdict"], lower_bound(found)) == (verdict, bound)


@pytest.mark.learning
def test_an_offset_in_the_reward_changes_no_verdict_and_min_gain_does():
    data = lagged_log()
    for name, action in {"good": 0.4, "poor": -0.4}.items():
        constant_run(name, action, data)
    changes = {}, {"env.reward": f"200 {TASK['env.reward']}"}, {"env.min_gain": 100}
    verdicts = [[it["verdict"] for it in rrl.compare("runs", FAST | change)["policies"]] for change in changes]
    assert verdicts == [["better", "worse"], ["better", "worse"], ["no_gain", "no_gain"]]


@pytest.mark.learning
def test_a_saving_by_an_action_whose_effect_is_unknown_is_not_better():
    data = lagged_log()
    data["actions"] = np.hstack([data["actions"], np.full_like(data["actions"], 0.4)])
    run = constant_run("thrifty", 0.34, data, **{"env.reward": "-action[1] + 0.01 * next(obs[0])"})
    (found,) = rrl.compare(run, FAST)["policies"]
    assert found["verdict"] != "better" and found["gain"] > 0.05 > 0.01 > found["gain_interval"][0]


@pytest.mark.learning
@pytest.mark.parametrize(("unit", "offset"), [(1, 123_456_789), (1e-4, 101_325), (1000, 0)])
def test_a_columns_unit_and_offset_change_no_verdict(unit, offset):
    data, found = lagged_log(), []
    for scale, shift in ((1, 0), (unit, offset)):
        own = data | {"observations": data["observations"] * np.array([scale, 1, 1]) + [shift, 0, 0]}
        reward = {"env.reward": f"-((next(obs[0]) - {shift}) / {scale} - 1) ** 2"}
        run = constant_run(f"{scale}-{shift}", 0.4, {key: own[key] for key in own if "next" not in key}, **reward)
        found += rrl.compare(run, FAST)["policies"]
    assert [it["verdict"] for it in found] == ["better"] * 2
    assert found[1]["gain"] == pytest.approx(found[0]["gain"], rel=0.01)


def linear_run(name, gain, data, **task):
    """A run whose policy commands -`gain` times the reading, within ±8."""
    options = {"algo": "bc", "model": "mlp", "model.head_sizes": [2], "train.steps": 1, "out": f"runs/{name}"}
    run = rrl.train(options | {"env.limits.low": -8, "env.limits.high": 8, "device": "cpu"} | task, data=data)
    stored = torch.load(run / "policy.pt")
    first, bias, last, last_bias = (
        tensor.zero_() for key, tensor in stored["weights"].items() if key.startswith("head")
    )
    mean, std = stored["weights"]["encoder.frame_mean"][0], stored["weights"]["encoder.frame_std"][0]
    first[0, 0], bias[0], last[0, 0], last_bias[0] = std, mean + 50, -gain / 8, 50 * gain / 8
    torch.save(stored, run / "policy.pt")
    return run


@pytest.mark.learning
def test_a_policy_that_gains_on_the_fitted_plant_but_not_within_the_margins_is_not_better():
    """A gain of 4 is the best on the true plant, and one more step of delay makes it nearly unstable."""
    data = first_order_log(6000, lambda step, x, rng: 1.5 * rng.normal(), noise=0.3)
    for name, gain in {"gentle": 1, "sharp": 4}.items():
        linear_run(name, gain, data, **{"env.reward": "-next(obs) ** 2"})
    gentle, sharp = rrl.compare("runs", FAST)["policies"]
    assert (gentle["verdict"], sharp["verdict"]) == ("better", "unknown") and sharp["gain"] > gentle["gain"]
    assert "times the fitted gain" in sharp["reason"]


@pytest.mark.learning
def test_commands_that_the_log_never_shows_count_as_leaving_the_data():
    data = first_order_log(3000, lambda step, x, rng: rng.choice([-1, 1]) * rng.uniform(2.2, 5))
    run = linear_run("between", 1, data, **{"env.reward": "-next(obs) ** 2"})
    (found,) = rrl.compare(run, FAST)["policies"]
    assert found["verdict"] == "unknown" and "takes action to values" in found["reason"] and found["gain"] > 0
    policy = rrl.load_policy(run)
    assert [policy.act_guarded([x], policy.initial_carry())[2] for x in (0.1, 2.5)] == [2, 0]


@pytest.mark.learning
def test_tripping_the_plant_is_no_saving():
    """Each step costs about 1, and an action above 1.6 ends the episode."""
    data = lagged_log(100)
    data |= {"terminals": data["actions"][:, 0] > 1.6, "rewards": -1 - 0.1 * data["observations"][:, 1]}
    run = constant_run("trips", 1.95, data, **{"env.reward": None})
    (found,) = rrl.compare(run, FAST | {"world.steps": 600})["policies"]
    assert found["verdict"] == "worse" and found["gain"] < 0
    assert found["ends"]["policy"] > 0.9 > 0.5 > found["ends"]["baseline"] > 0.1  # 28% of the logged episodes trip


def test_columns_with_nearly_the_same_name_are_not_swapped():
    log = lagged_log()
    frame = pd.DataFrame(log["observations"][:, 1::-1], columns=["Temp %", "Temp"])
    frame.assign(action=log["actions"], timeout=log["timeouts"]).to_csv("log.csv", index=False)
    task = {"env.dataset": "log.csv", "env.columns.observation": ["Temp %", "Temp"], "env.exogenous": ["Temp %"]}
    run = rrl.train(task | {"algo": "bc", "train.steps": 1, "env.reward": "-abs(next(Temp))", "device": "cpu"})
    policy, seen = rrl.load_policy(run), torch.randn(5, 1, 2)
    controller = StoredController(policy.network(), policy.spec, torch.device("cpu"))
    commands = controller.act(seen, torch.zeros(5, 1, 1), controller.initial_carry(5))[0]
    expected = policy.act(seen[:, 0].numpy(), policy.initial_carry(5))[0]
    np.testing.assert_allclose(policy.spec.actions.decode(commands[:, 0].numpy()), expected, atol=1e-4)


def test_the_runs_names_do_not_decide_the_limits():
    data, gains = lagged_log(), []
    for name, rate in {"a": 0.01, "b": 4}.items():
        constant_run(name, 0.4, data, **{"env.limits.rate": rate})
    for _ in range(2):
        gains.append({Path(it["run"]).name: it["gain"] for it in rrl.compare("runs", FAST)["policies"]})
        if Path("runs/a").exists():
            Path("runs/a").rename("runs/c")
    assert (gains[0]["a"], gains[0]["b"]) == (gains[1]["c"], gains[1]["b"])


def test_a_policy_or_a_world_from_another_period_is_refused(rrl_command):
    data = first_order_log(1500, lambda step, x, rng: rng.normal())
    pd.DataFrame(data).assign(time=pd.date_range("2026-01-01", periods=1500, freq="10min")).to_csv(
        "log.csv", index=False
    )
    task = ["env.dataset=log.csv", "env.reward=-abs(next(obs))", "env.limits={low: -5, high: 5}", "device=cpu"]
    rrl.train([*task, "algo=bc", "train.steps=1", "out=run"]), rrl.fit([*task, "world.steps=2", "out=world"])
    for command in (["compare", "runs=run"], ["train", *task, "algo=model_based", "world.path=world"]):
        status, _, err = rrl_command(*command, "env.period=1h")
        assert status == 2 and "steps of 600 seconds, and this task's are 3600" in err
    assert "comparison" not in result_of("run")


def test_the_page_shows_logged_beside_simulated_figures_and_is_marked_once_the_run_trains_on(rrl_command):
    data = lagged_log()
    run = constant_run("one", 0.4, data, **{"env.constraints.low": "next(obs[0]) <= 1"})
    report = rrl.compare("runs", FAST)
    logged = rrl.inspect({"env": run / "config.yaml"})["constraints"]["low"]["broken_by_baseline"]
    assert {"Controller, logged", f"{logged:.1%}", "Identified"} <= set(Page(report["page"]).texts)
    assert "Outdated." not in Page(report["page"]).texts
    assert rrl_command("resume", f"run={run}", "train.steps=2")[0] == 0
    assert "Outdated." in Page(report["page"]).texts and "comparison" not in result_of(run)
    assert json.loads(Path("runs/compare/comparison.json").read_text())["recommended"] is None


@pytest.mark.slow
def test_a_bad_policy_in_a_folder_is_skipped_and_another_reward_does_not_replace_a_runs_verdict(capsys):
    data = lagged_log(30)
    good, damaged = (constant_run(name, 0.4, data) for name in ("good", "damaged"))
    (damaged / "policy.pt").write_bytes(b"cut")
    shutil.copy(ROOT / "tests/stored/v1-discrete/policy.pt", "runs/other.pt")
    report = rrl.compare("runs", FAST)
    assert [Path(it).name for it in report["skipped"]] == ["damaged", "other.pt"] and len(report["policies"]) == 1
    assert "damaged is not judged" in capsys.readouterr().err
    rrl.compare(good, FAST | {"env.reward": "next(next(obs[0]))"})
    assert "The world learns the reward" in capsys.readouterr().err
    assert result_of(good)["comparison"]["gain"] == report["policies"][0]["gain"]
