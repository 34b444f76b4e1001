import csv
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import rrl
from helpers import ROOT, Page, pendulum
from rrl.commands.report.groups import bootstrap_iqm

STORED = ROOT / "tests" / "stored"


def fake(name, final, status="finished", error=None, **changes):
    """A run folder's text files. `changes` are keys of the config, with _ for the first dot."""
    config, result = (
        yaml.safe_load((STORED / "v1-continuous" / it).read_text()) for it in ("config.yaml", "result.json")
    )
    for key, value in changes.items():
        section, _, inner = key.partition("_")
        config[section] = config[section] | {inner: value} if inner else value
    result |= {"status": status, "error": error, "return_mean": final, "seconds": 30}
    result["dataset"]["return_mean"] = -5
    (folder := Path("runs", name)).mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "result.json").write_text(json.dumps(result))
    rows = [{"step": step, "return_mean": final * step / 4} for step in (2, 4)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def sheet(path="runs/report.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("values", "middle"), [([7], 7), ([1, 2, 6], 3), ([100, 2, 4, -50], 3), ([0, 1, 2, 3, 4, 9, 50, 900], 4.5)]
)
def test_the_interquartile_mean_by_hand(values, middle):
    assert bootstrap_iqm(values).value == middle


def test_the_interval_is_that_of_all_possible_resamples():
    values = [1, 4, 5, 9, 30]
    every = [np.mean(sorted(drawn)[1:-1]) for drawn in itertools.product(values, repeat=5)]
    _, low, high = bootstrap_iqm(values)
    assert np.percentile(every, 1.5) <= low <= np.percentile(every, 3.5)
    assert np.percentile(every, 96.5) <= high <= np.percentile(every, 98.5)
    assert bootstrap_iqm([3])[1:] == (None, None) and bootstrap_iqm(values[::-1]) == bootstrap_iqm(values)


def test_seeds_are_grouped_by_what_else_differs(rrl_command):
    for seed, final in enumerate([10, 20, 30, 1000]):
        fake(f"a/{seed}", final, seed=seed, out=f"x{seed}", device=f"cuda:{seed}", algo_gamma=0.9)
        fake(f"b/deep/{seed}", -final, seed=seed, algo_gamma=0.5)
    fake("crashed", 9999, "failed", "RuntimeError: the gearbox jammed", seed=4, algo_gamma=0.9)
    status, out, _ = rrl_command("report", "runs=runs")
    heading, low, high = (line.split() for line in out.splitlines()[:3])
    assert status == 0 and heading[:3] == ["return", "algo.gamma", "finished"]
    assert [low[0], *low[4:8]] == ["-25", "0.5", "4", "of", "4"] and [high[0], *high[4:8]] == [
        "25",
        "0.9",
        "4",
        "of",
        "5",
    ]
    assert high[-7:] == ["-5", "30", "s", "a/0", "and", "4", "more"]

    rows, page = {row["run"]: row for row in sheet()}, Page()
    assert len(rows) == 9 and (rows["a/3"]["return_mean"], rows["a/3"]["return_mean_iqm"]) == ("1000", "25.0")
    for text in (out, "".join(page.texts), rows["crashed"]["error"]):
        assert "the gearbox jammed" in text
    assert sorted(re.findall(r'id="((?:curve|band)-\d)"', Path("runs/report.html").read_text())) == [
        "band-0",
        "band-1",
        "curve-0",
        "curve-1",
    ]


def test_copies_of_one_data_set_are_one_group(rrl_command):
    fake("here", 1, env_dataset="/a/logs.hdf5")
    fake("there", 2, env_dataset="/b/copy.hdf5", seed=1)
    rrl_command("report", "runs=runs")
    assert [row["group"] for row in sheet()] == ["1", "1"]


def test_runs_on_changed_data_are_not_one_group(rrl_command):
    fake("old", 1)
    result = (folder := fake("new", 2, seed=1)) / "result.json"
    changed = json.loads(result.read_text())
    changed["dataset"]["sha256"] = "f" * 64
    result.write_text(json.dumps(changed))
    rrl_command("report", f"runs={folder.parent}")
    assert {row["group"] for row in sheet()} == {"1", "2"}


@pytest.mark.parametrize("text", ["<script>", "=1+1", "@SUM(1)", "-2+3", '"><img src=x onerror=alert(1)>', "a,\nb"])
def test_users_text_stays_text(text, rrl_command):
    fake(text, 1, env_id=text)
    fake("other", 2, "failed", text)
    assert rrl_command("report", "runs=runs")[0] == 0
    page, shown = Page(), text.replace("\n", "\\n")
    assert shown in page.texts and not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    cells = [cell for row in sheet() for cell in row.values() if shown in cell]
    assert cells == [f"'{shown}" if text[0] in "=@-" else shown] * 3


@pytest.mark.parametrize("file", ["config.yaml", "result.json", "metrics.jsonl"])
@pytest.mark.parametrize(
    "content", ['{"return_mean": [\n', '["return_mean"]\n', "!!python/name:os.system return_mean\n"]
)
def test_a_damaged_run_is_named_and_stops_nothing(file, content, rrl_command):
    fake("good", 3)
    (fake("bad", 1) / file).write_text(content)
    assert rrl_command("report", "runs=runs")[0] == 0
    assert [(row["run"], row["status"]) for row in sheet()] == [("bad", "unreadable"), ("good", "finished")]


def test_every_stored_version_is_reported(rrl_command):
    assert rrl_command("report", f"runs={STORED}", "out=here")[0] == 0
    statuses = {row["run"]: row["status"] for row in sheet("here/report.csv")}
    assert statuses.pop("v3-failed-early") == "failed" and set(statuses.values()) == {"finished"} and len(statuses) > 4


def test_mistakes_are_refused_and_nothing_is_lost(rrl_command):
    fake("one", 1)
    assert [rrl_command("report", "runs=runs")[0] for _ in range(2)] == [0, 0]
    Path("runs/report.csv").write_text("my own")
    assert "is not rrl's" in rrl_command("report", "runs=runs")[2] and Path("runs/report.csv").read_text() == "my own"
    shutil.rmtree("runs/one")
    for arguments, message in [([], "runs=FOLDER"), (["runs=runs"], "no runs"), (["runs=absent"], "not a folder")]:
        status, _, err = rrl_command("report", *arguments)
        assert status == 2 and message in err


def add_result(folder, **entries):
    path = folder / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def test_an_estimates_interval_and_warning_reach_the_table_the_page_and_the_sheet(rrl_command):
    for name, gamma, warnings in (("reckless", 0.5, ["The policy leaves the data: often."]), ("careful", 0.9, [])):
        fqe = {"value": 7.0, "value_interval": [5.5, 8.5], "warnings": warnings}
        add_result(folder := fake(name, 1, algo_gamma=gamma), fqe=fqe, return_mean=None)
        (folder / "metrics.jsonl").write_text("")
    out, rows = rrl_command("report", "runs=runs")[1], {row["run"]: row for row in sheet()}
    for text in (out, "".join(Page().texts)):
        assert "7 (5.5 to 8.5)" in text and "reckless: The policy leaves the data: often." in text
    assert ["yes" in line for line in out.splitlines()[1:3]] == [True, False]
    assert "algo.gamma=0.5 (with a warning)" in Page().texts and "algo.gamma=0.9" in Page().texts
    assert (rows["reckless"]["fqe_warnings"], rows["careful"]["fqe_warnings"]) == (
        "The policy leaves the data: often.",
        "",
    )
    assert (rows["careful"]["fqe_value_run_low"], rows["careful"]["fqe_value_run_high"]) == ("5.5", "8.5")


@pytest.mark.parametrize(
    ("error", "outcome"), [(0.1, "0.415 a step, so it is still"), (1, "-0.347 a step, so it is not")]
)
def test_the_best_of_many_verdicts_needs_a_wider_margin(error, outcome, rrl_command):
    """The normal quantile of 1 - 0.025 / 10 is 2.807, which is 0.847 more than that of one run."""
    for at in range(10):
        found = {"gain": 1 - at, "gain_interval": [0.5 - at, 1.5 - at], "gain_error": error, "reason": "Because."}
        add_result(fake(f"r{at}", 1, algo_gamma=at / 10), comparison=found | {"verdict": "worse" if at else "better"})
    out = rrl_command("report", "runs=runs")[1]
    assert "r0 is the best of 10" in out and outcome in out and re.search(r"1 \(0.5 to 1.5\).* better ", out)
    assert [row["verdict"] for row in sheet()] == ["better"] + ["worse"] * 9


def test_a_row_has_its_runs_name_and_every_setting_that_the_user_changed(rrl_command):
    fake("long", 1, train_steps=20, algo_gamma=0.5)
    fake("short", 1, train_steps=10, algo_gamma=0.9)
    heading, *rows = (line.split() for line in rrl_command("report", "runs=runs")[1].splitlines()[:3])
    assert {"train.steps", "algo.gamma"} <= set(heading) and {row[-1] for row in rows} == {"long", "short"}
    rrl.train(pendulum("algo=cql", "algo.gamma=0.5", "out=other/cql"))
    rrl.train(pendulum("algo=bc", "out=other/bc"))
    assert re.match(r"return +reward of a step +algo +algo.gamma +finished", rrl_command("report", "runs=other")[1])


def test_a_closed_pipe_ends_in_one_line_and_the_files_are_written():
    shutil.copytree(ROOT / "tests/stored/v3-bc", "runs/one")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "rrl", "report", "runs=runs"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "Stopped, because a pipe was closed.\n")
    assert Path("runs/report.html").exists()
