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
from rrl.evaluation.compare.verdict import Estimate, extrapolation_error, judge, lower_bound
from worlds import TASK, TINY, lagged_log

pytestmark = pytest.mark.usefixtures("no_world_pictures", "short_clone")
FAST = {"world.steps": 2, "device": "cpu", "seed": SEED}


@pytest.fixture
def short_clone(monkeypatch):
    monkeypatch.setattr("rrl.evaluation.compare.judge.CLONE_UPDATES", 40)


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
        assert found[name]["gain"] == pytest.approx(truth, rel=0.15) and low < found[name]["gain"] < high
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
    assert found["verdict"] == "unknown" and reason in found["reason"] and "; " in found["reason"]
    assert report["recommended"] is None and math.isfinite(found["gain"])


def test_a_world_that_misjudges_the_controller_gives_no_verdict(monkeypatch):
    monkeypatch.setattr("rrl.world.objective.Objective.rewards", lambda self, seen, *_: seen[:, 1:, 0])
    (found,) = rrl.compare(constant_run("one", 0.5, lagged_log()), FAST)["policies"]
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
    ("gain", "margin", "broken", "loses_warm", "verdict", "bound"),
    [
        (20, 5, 0.039, False, "better", 15),
        (20, 5, 0.041, False, "no_gain", 0),
        (20, 5, 0, True, "no_gain", 0),
        (20, 19.5, 0, False, "unknown", 0),
        (2, 3, 0, False, "no_gain", -1),
        (-2, 3, 0, False, "no_gain", -5),
        (-5, 3, 0, False, "worse", -8),
    ],
)
def test_the_rule_for_a_baseline_that_earns_100(gain, margin, broken, loses_warm, verdict, bound):
    constraints = {"warm": {"broken": broken, "broken_by_baseline": 0.03}}
    found = judge(Estimate(gain, margin, 100, 1), None, constraints, loses_warm)
    assert (found["verdict"], lower_bound(found)) == (verdict, bound)


@pytest.mark.parametrize(("bias", "distance", "error"), [(0.4, 0, 0), (-0.4, 4, 0.8), (0.4, 100, 1.2), (0, 100, 0)])
def test_a_networks_miss_on_the_controller_grows_with_the_distance_up_to_three_times(bias, distance, error):
    assert extrapolation_error(bias, distance) == pytest.approx(error)


@pytest.mark.slow
def test_a_policy_that_moves_an_action_that_the_log_never_varied_is_unknown_and_training_holds_it(monkeypatch):
    monkeypatch.setattr("rrl.algos.model_based.CRITIC_WARM_UP", 2)
    data = lagged_log()
    data["actions"] = np.hstack([data["actions"], np.ones_like(data["actions"])])
    task = TASK | TINY | {"env.reward": "-(next(obs[0]) - 1) ** 2 - action[1]", "world.steps": 2, "algo.actor_lr": 0.01}
    task |= {"algo.clone_steps": 100, "train.steps": 160}
    pumps = []
    for caution in (0, 1):
        policy = rrl.load_policy(rrl.train(task | {"algo.caution": caution, "out": f"runs/{caution}"}, data=data))
        pumps.append(policy.act([0.4, 0, 0], policy.initial_carry())[0][1])
    assert pumps[0] < 0 and pumps[1] == pytest.approx(1, abs=0.2)
    (found,) = rrl.compare("runs/0", FAST)["policies"]
    assert found["verdict"] == "unknown" and "varies actions[1] too little" in found["reason"]


@pytest.mark.slow
@pytest.mark.learning
def test_tripping_the_plant_is_no_saving():
    """Each step costs 1, and an action above 1.6 ends the episode."""
    data = lagged_log(100)
    data |= {"terminals": data["actions"][:, 0] > 1.6, "rewards": -1 - 0.1 * data["observations"][:, 1]}
    run = constant_run("trips", 1.95, data, **{"env.reward": None})
    (found,) = rrl.compare(run, FAST | {"world.steps": None})["policies"]
    assert found["verdict"] == "worse" and abs(found["gain"]) < 0.1
    assert found["ends"]["policy"] > 0.9 > 0.5 > found["ends"]["baseline"]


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
