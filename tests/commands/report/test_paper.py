"""A sweep's evaluation, the aggregate over tasks against plain loops, and the table and figures of a paper."""

import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.stats import mannwhitneyu, trim_mean

import rrl
from helpers import pendulum, result_of
from rrl.commands.report.aggregate import (
    aggregate,
    by_method_and_task,
    pooled_iqm,
    probability_of_improvement,
    profile,
    stratified_bootstrap,
)
from rrl.commands.report.groups import group_runs
from rrl.commands.report.runs import find_runs

RNG = np.random.default_rng(0)
OURS, THEIRS = (list((RNG.normal(np.c_[[shift, shift + 10, shift + 40]], 5, (3, 6))).round()) for shift in (54, 50))
NAMES = ["a_b & c", "50% #1 {x} $y$ ~^\\ <|> [z] é 漢"]


def test_the_statistics_and_their_intervals_equal_plain_loops():
    def improvement(ours, theirs):
        return np.mean([mannwhitneyu(*pair).statistic / 36 for pair in zip(ours, theirs, strict=True)])

    def wins(ours, theirs):
        pairs = (pair for both in zip(ours, theirs, strict=True) for pair in itertools.product(*both))
        return np.mean([(one > other) + (one == other) / 2 for one, other in pairs])

    draws = [[[RNG.choice(runs, 6) for runs in method] for method in (OURS, THEIRS)] for _ in range(1500)]
    value, *interval = stratified_bootstrap(pooled_iqm, OURS)
    assert value == pytest.approx(trim_mean(np.ravel(OURS), 0.25))
    assert interval == pytest.approx(
        np.percentile([trim_mean(np.ravel(it), 0.25) for it, _ in draws], [2.5, 97.5]), abs=0.4
    )
    value, *interval = stratified_bootstrap(probability_of_improvement, OURS, THEIRS)
    assert value == pytest.approx(improvement(OURS, THEIRS))
    assert interval == pytest.approx(np.percentile([wins(*it) for it in draws], [2.5, 97.5]), abs=0.03)
    assert profile(OURS, np.array([55, 70])) == pytest.approx([np.mean(np.array(OURS) > it) for it in (55, 70)])


@pytest.fixture
def report(rrl_command):
    for (method, scores), task, seed in itertools.product(zip(NAMES, (OURS, THEIRS), strict=True), range(3), range(6)):
        (folder := Path("runs", f"{NAMES.index(method)}-{task}-{seed}")).mkdir(parents=True)
        config = {"algo": {"name": method}, "env": {"dataset": f"set_{task}-{'long' * 12}"}, "seed": seed}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        result = {"status": "finished", "format_version": 5, "dataset": None, "device": "cpu", "steps": 9, "seconds": 9}
        result |= {"return_mean": 100 * scores[task][seed], "normalized_score": scores[task][seed]}
        (folder / "result.json").write_text(json.dumps(result))
    status, out, _ = rrl_command("report", "runs=runs")
    assert status == 0
    return out


def test_the_report_prints_the_aggregate_within_a_terminal_and_writes_latex_and_pdfs(report):
    summary, iqm, improvement = report.split("\n\n")[:3]
    assert summary.startswith("return") and max(map(len, summary.splitlines())) <= 120
    assert iqm.splitlines()[1].startswith(f"{pooled_iqm(OURS):.4g} (") and NAMES[0] in iqm.splitlines()[1]
    assert improvement.splitlines()[1].startswith(f"{probability_of_improvement(OURS, THEIRS):.4g} (")
    table = Path("runs/report.tex").read_text(encoding="utf-8")
    assert r"a\_b \& c" in table and r"Interquartile mean & " in table and f"boldmath${pooled_iqm(OURS):.4g}$" in table
    assert {row.replace(r"\&", "").count("&") for row in table.splitlines() if row.endswith(r"\\")} == {2}
    pdfs = {file.stem: file.read_bytes() for file in Path("runs/figures").iterdir()}
    assert pdfs.keys() == {"aggregate", "profiles", "improvement", "task-1", "task-2", "task-3"}
    assert all(it.startswith(b"%PDF") and b"/Type3" not in it for it in pdfs.values())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_table_compiles_alone_and_inside_a_paper(report):
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{runs/report.tex}\end{document}")
    for file in ("runs/report.tex", "paper.tex"):
        subprocess.run(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", file], check=True, timeout=60)


def test_a_sweep_is_evaluated_under_other_corruption_and_the_report_shows_both(rrl_command, inline_jobs):
    sweep = rrl.train(["-m", *pendulum("seed=0,1")])
    for _ in range(2):
        found = rrl.evaluate(sweep, {"env.corrupt.flicker": 1})["runs"]
    assert len(found) == 2 and "rrl report" in rrl_command("eval", f"run={sweep}")[1]
    out = rrl_command("report", f"runs={sweep}")[1]
    own, flickering = (row for row in out.splitlines() if "2 of 2" in row)
    assert flickering.startswith(f"{np.mean([it['return_mean'] for it in found.values()]):,.0f} (")
    assert "env.corrupt.flicker" in out and own.split()[0] != flickering.split()[0]
    Path(sweep, "figures/task-1.pdf").write_text("mine")
    assert "is not rrl's" in rrl_command("report", f"runs={sweep}")[2]


def test_evaluations_of_other_policies_or_episodes_are_not_pooled_and_survive_a_resume(rrl_command, inline_jobs):
    sweep = rrl.train(["-m", *pendulum("env.corrupt.flicker=0,0.3")])
    for keys in ({"env.corrupt.flicker": 0.6}, {"seed": 7}, {"seed": 8}):
        rrl.evaluate(sweep, keys)
    run = next(Path(sweep).glob("*/result.json")).parent
    assert rrl_command("resume", f"run={run}")[0] == 0
    assert [len(group.runs) for group in group_runs(find_runs(Path(sweep))).groups] == [1] * 8
    assert rrl_command("resume", f"run={run}", "train.steps=50")[0] == 0 and "evaluations" not in result_of(run)


def test_the_benchmark_has_three_methods_on_four_tasks_however_often_it_is_evaluated(rrl_command, inline_jobs):
    task = pendulum("env=pendulum", "env.d4rl_scale=hopper")
    sweep = rrl.train(["-m", "sweep=pomdp", "hydra/launcher=basic", "seed=0", *task])
    rrl.evaluate(sweep, {"eval.episodes": 3})
    overall = aggregate(by_method_and_task(group_runs(find_runs(Path(sweep)))))
    assert (len(overall.scores), len(overall.tasks), overall.left_out) == (3, 4, [])
    assert all("eval.episodes=3" in task and task.count("corrupt") <= 1 for task in overall.tasks)


def test_a_narrow_terminal_splits_no_number(report, rrl_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    numbers = [set(re.findall(r"\d\d\.\d+", it)) for it in (report, rrl_command("report", "runs=runs")[1])]
    assert numbers[0] == numbers[1]
