"""From a task file to a deployed policy."""

import json
import shutil
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import rrl
from helpers import QUICK, config_of, result_of
from logs import HEADER, TASK, read_task, tank_rows, write_csv, write_tank
from rrl.commands.job.inputs import fitted_to
from rrl.config.arguments import parse
from rrl.evaluation.fqe.estimate import policy_actions_on_logs
from rrl.runs import RunFolder


@pytest.fixture
def no_probe(monkeypatch):
    monkeypatch.setattr("rrl.commands.inspect.measure_memory", lambda *_: ({}, None))
    monkeypatch.setattr("rrl.commands.inspect.draw_data", lambda *_: None)


def test_raw_rows_give_trainings_actions_in_python_and_in_onnx():
    task, rows = write_tank(), tank_rows()
    run = rrl.train([f"env={task}", "algo=bc", *QUICK])
    policy, episodes = rrl.load_policy(run), read_task(task).episodes
    valve = episodes.observations[:, 2]
    low, high = np.maximum(valve - 10, 0), np.minimum(valve + 10, 100)
    expected = low + (policy_actions_on_logs(policy, episodes)[:, 0].numpy() + 1) / 2 * (high - low)

    session = onnxruntime.InferenceSession(rrl.export(run, guard=False))
    labels = json.loads(session.get_modelmeta().custom_metadata_map["categories"])["Weather"]
    assert [port.name for port in session.get_inputs() + session.get_outputs()] == [
        "observation",
        "carry",
        "first",
        "action",
        "next_carry",
    ]
    carry, flat, ours, exported = policy.initial_carry(), np.zeros((1, session.get_inputs()[1].shape[1]), "f4"), [], []
    for index, row in enumerate(rows):
        first, is_lost = index in (0, 100), 182 <= index < 185
        with (
            pytest.warns(UserWarning, match="TT-1.PV has had no reading")
            if is_lost
            else warnings.catch_warnings(action="error")
        ):
            action, carry = policy.act(dict(zip(HEADER, row, strict=True)), carry, first)
        numbers = [np.nan if row[1] in ("", "Bad") else row[1], labels.index(row[2]) if row[2] else np.nan, row[3]]
        (other,), flat = session.run(None, {"observation": np.float32([numbers]), "carry": flat, "first": [first]})
        assert abs(action - row[3]) <= 10 + 1e-4 and 0 <= action <= 100
        ours, exported = (ours, exported) if is_lost else ([*ours, action], [*exported, other])
    assert_allclose(ours, expected, atol=1e-4)
    assert_allclose(exported, expected, atol=1e-4)


def test_a_reading_may_come_in_any_of_its_forms_and_a_wrong_one_is_named():
    policy = rrl.load_policy(rrl.train([f"env={write_tank()}", "algo=bc", *QUICK]))

    def act(reading, *batch):
        return policy.act(reading, policy.initial_carry(*batch))[0]

    reading = {"TT-1.PV": 19.5, "Weather": "mild", "FV-1.ZT": 40}
    forms = [
        {"tt_1_pv": "19,5", "WEATHER": " Mild", "FV-1.ZT": "40", "other": None},
        pd.Series(reading),
        [19.5, "mild", 40],
        np.array([19.5, 1, 40]),
    ]
    assert [act(form) for form in forms] == [act(reading)] * 4 != [act(reading | {"Weather": "cold"})] * 4
    assert act(pd.DataFrame([reading] * 2), 2) == pytest.approx(float(act(reading)))
    for change, message in [
        ({"Weather": "hail"}, "saw only cold, mild, warm"),
        ({"TT-1.PV": "hot"}, "number is needed"),
        ({"Weather": 3}, "no category"),
    ]:
        with pytest.raises(ValueError, match=message):
            act(reading | change)
    with pytest.raises(ValueError, match="needs one column Weather"):
        act({"TT-1.PV": 19.5, "FV-1.ZT": 40})


@pytest.mark.parametrize("algo", ["cql", "td3_bc"])
def test_a_run_resumes_and_is_evaluated_after_its_task_has_moved(algo, rrl_command):
    run = rrl.train({"env": Path(write_tank()), "algo": algo, "env.limits.rate": 12} | parse(QUICK))
    assert config_of(run)["env"]["limits"] == {"low": 0, "high": 100, "rate": 12}
    Path("plant/tank.yaml").unlink()
    assert rrl_command("resume", f"run={run}", "train.steps=5")[0] == 0
    shutil.move("plant", "moved")
    Path("moved/tank.yaml").write_text(TASK)
    status, _, err = rrl_command("resume", f"run={run}", "env=moved/tank.yaml", "train.steps=6")
    assert status == 2 and "changes env.limits.rate" in err
    Path("moved/tank.yaml").write_text(TASK.replace("rate: 10", "rate: 12"))
    assert rrl_command("resume", f"run={run}", "env=moved/tank.yaml", "train.steps=6")[0] == 0
    assert result_of(run)["steps"] == 6


def test_another_log_with_fewer_categories_keeps_the_runs_numbering():
    task = write_tank()
    run = rrl.train([f"env={task}", "algo=bc", *QUICK])
    write_csv([HEADER, *tank_rows()[10:21]], "other.csv")  # mild, and then warm
    found = fitted_to(read_task(task, **{"env.dataset": "other.csv"}), rrl.load_policy(run).spec, RunFolder(run))
    assert found.episodes.observations[:, 1].tolist() == [1] * 4 + [2] * 7
    assert (
        rrl.evaluate(run, {"env": task, "env.dataset": "other.csv", "eval.method": "fqe", "eval.updates": 40})[
            "episodes"
        ]
        == 1
    )


def test_inspect_shows_the_tasks_figures(no_probe):
    report, frame = rrl.inspect({"env": write_tank()}), pd.DataFrame(tank_rows(), columns=HEADER)
    level = pd.to_numeric(frame["TT-1.PV"], errors="coerce").ffill(limit=2)
    steps = frame.assign(after=level.shift(-1))[level.notna() & (frame.index != 99)].dropna(subset="after")
    steps["reward"], auto = -0.01 * steps["FV-1.OP"] - (steps.after - 20).abs(), steps.Mode == "AUTO"
    assert report["baseline"] == pytest.approx({"share": auto.mean(), "reward_mean": steps.reward[auto].mean()})
    assert 0 < report["constraints"]["warm"]["broken_by_baseline"] == (steps.after[auto] < 19).mean()
    assert report["action_variation"]["FV-1.OP"]["std"] == pytest.approx(steps["FV-1.OP"].std(ddof=0))
    assert report["missing"] == {"TT-1.PV": frame["TT-1.PV"].isin(["", "Bad"]).sum(), "Weather": 1}
    assert report["ends"]["terminated"] == 0


def test_inspect_counts_undeclared_missing_cells_and_names_the_key(no_probe):
    report = rrl.inspect({"env": write_tank(), "env.missing.markers": None, "env.missing.hold": None})
    assert report["missing"] == rrl.inspect({"env": write_tank()})["missing"]
    assert "has Bad" in report["warnings"][0] and "env.missing.hold" in report["warnings"][1]


@pytest.mark.parametrize("form", ["wide", "long"])
def test_inspect_drafts_a_task_file_that_works_for_an_unknown_log(form, rrl_command):
    rows = [HEADER, *tank_rows()]
    if form == "long":
        rows = [
            ["Timestamp", "TagName", "Value"],
            *([row[0], tag, row[at]] for row in rows[1:] for at, tag in enumerate(HEADER) if at),
        ]
    report = rrl.inspect({"env.dataset": write_csv(rows)})
    assert (report["time"]["step"], report["time"]["holes"], report["time"]["longest_hole"]) == (600, 1, 21 * 600)
    assert report["table"]["Weather"] == {
        "kind": "category",
        "missing": 1 / 280,
        "values": ["cold", "mild", "warm"],
        "rows": 280,
    }
    assert report["table"]["FV-1.OP"]["max"] == max(row[4] for row in tank_rows())
    Path("draft.yaml").write_text(report["draft_task"].replace("# reward", "reward"))
    found = read_task("draft.yaml")
    assert (found.table.observation, found.table.action) == (("TT-1.PV", "Weather", "FV-1.ZT"), ("FV-1.OP",))
    assert found.has_rewards and 0.7 < found.baseline.mean() < 0.9
    status, out, _ = rrl_command("inspect", "env.dataset=log.csv")
    assert status == 0 and "10min" in out and out.endswith(report["draft_task"])


def test_formulas_and_names_are_taken_as_typed():
    typed = {
        "env.reward": "-max(0, `a b`) ** 2",
        "env.baseline": "'a' == m or m == 'b'",
        "env.columns.action": "Heater 1 (%)",
    }
    typed |= {"env.constraints.low": "x <= 1", "env.time_format": "%d.%m.%Y %H:%M"}
    assert parse([f"{key}={text}" for key, text in typed.items()]) == typed
    assert parse(["env.exogenous=[T (°C), flow [l/s]]"]) == {"env.exogenous": ["T (°C)", "flow [l/s]"]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("exogenous:", "exogenus:", "Did you mean env.exogenous"),
        ("rate: 10", "rat: 10", "no key env.limits.rat"),
        ("rate: 10", "rate: 0", "rate must be above 0"),
        ("rate: 10", "rate: [1, 2]", "has 2 entries, but the action has 1"),
        ("low: 0", "low: 200", "lower bounds"),
        ("hold: 2", "hold: -1", "env.missing.hold must"),
        ("[Bad]", "[Off]", "Put each in quotes"),
        ("actuator: [FV-1.ZT]", "actuator: [FV-1.ZX]", "Did you mean FV-1.ZT"),
        ("actuator: [FV-1.ZT]", "period: often", "env.period must be a length of time"),
        ("actuator: [FV-1.ZT]", "period: 0.000001ms", "env.period"),
        ("\"Mode == 'AUTO'\"", "`Mode` == 1", "needs quotes"),
        (">= 19", "> 19", "one comparison"),
        ("dataset: tank.csv", "a: &a [1, *a]", "Remove its aliases"),
        ("tank.csv", "tank*.xlsx", "No table matches"),
    ],
)
def test_a_mistake_in_a_task_file_is_named_before_a_run_is_made(old, new, message, rrl_command):
    Path(task := write_tank()).write_text(TASK.replace(old, new))
    status, _, err = rrl_command("train", f"env={task}", "out=run", *QUICK)
    assert status == 2 and message in err and not Path("run").exists()


def test_the_formula_replaces_a_simulators_reward_too():
    task = ["env.id=Pendulum-v1", "env.kwargs.max_episode_steps=5", "env.reward=next(obs[0]) ** 2 + next(obs[1]) ** 2"]
    run = rrl.train(["algo=sac", *task, *QUICK, "online.warmup=20"])
    assert result_of(run)["return_mean"] == pytest.approx(5)
    rewards = torch.load(run / "checkpoint.pt")["collector"]["ring"]["columns"][2]
    assert_allclose(rewards[rewards != 0], 1, atol=1e-5)
    with pytest.raises(ValueError, match="looks further ahead"):
        rrl.train(["algo=sac", *task, "env.reward=next(action)", *QUICK])


def test_fine_tuning_takes_the_new_tasks_rules_for_gaps():
    source = rrl.train([f"env={write_tank()}", "algo=bc", *QUICK])
    options = [f"train.init_from={source}", "env.missing.hold=9", "env.missing.markers=[Bad,Lost]", "train.steps=2"]
    table = rrl.load_policy(rrl.train([f"env={write_tank()}", "algo=bc", *options])).spec.table
    assert (table.hold, table.markers) == (9, ("bad", "lost"))


def test_the_draft_resamples_tags_that_are_logged_moments_apart():
    rows = ([row[0] + timedelta(seconds=at), HEADER[at], row[at]] for row in tank_rows() for at in range(1, 6))
    report = rrl.inspect({"env.dataset": write_csv([["Timestamp", "Tag", "Value"], *rows])})
    Path("draft.yaml").write_text(report["draft_task"])
    assert "period: 10min" in report["draft_task"] and len(read_task("draft.yaml").episodes.actions) > 270
