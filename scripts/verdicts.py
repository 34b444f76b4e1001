"""Sets the verdicts of `rrl compare`, and FQE's values, beside the true gains of many policies.

python scripts/verdicts.py [TASK ...] [--seeds N ...] [--picture FILE]    # after scripts/plants.py, whose runs it uses

It can be stopped and run again, and several copies share the work. Its own runs stay in runs/verdicts.
"""

import argparse
import json
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure

import plants
import rrl
from harness import show
from rrl.envs import building

RUNS = Path("runs/verdicts")
TASKS = ["dmsd", "building", "industrial-bad", "industrial-mediocre", "halfcheetah"]
FQE = {"eval.method": "fqe", "eval.updates": 1_500, "algo.gamma": 0.97, "device": "cpu", "train.threads": 1}
CLEAR_GAIN = 0.08  # of the baseline's absolute mean reward
COLORS = {"better": "#009e73", "no_gain": "#555555", "worse": "#d55e00", "unknown": "#e69f00"}


def gather(name: str, seeds: list[int]) -> Path:
    """A folder with the plant's trained runs, undertrained ones, and a reckless one."""
    folder, seed = RUNS / name, seeds[0]
    folder.mkdir(parents=True, exist_ok=True)
    for run in (f"bc-{plants.BASELINE_SEED}", f"td3_bc-{plants.BASELINE_SEED}", *(f"model_based-{it}" for it in seeds)):
        with suppress(FileExistsError):
            (folder / run).symlink_to((plants.RUNS / f"{name}-{run}").resolve(strict=True))
    in_world = f"algo=model_based world.path={folder / f'model_based-{seed}' / 'world'} algo.clone_steps=1000"
    variants = {
        "bc-short": "algo=bc train.steps=200",
        "td3_bc-short": "algo=td3_bc train.steps=100",
        "model_based-short": f"{in_world} train.steps=1120",
        "reckless": f"{in_world} train.steps=1400 algo.caution=0",
    }
    for run, settings in variants.items():
        if not (folder / run / "curves.png").exists():
            plants.train(plants.PLANTS[name], folder / run, *settings.split(), f"seed={seed}")
    return folder


def true_rewards(name: str, runs: list[Path]) -> tuple[float, list[float]]:
    """The baseline's and each run's mean reward of a step in the true plant."""
    plant = plants.PLANTS[name]._replace(discount=1.0, score=float)
    # The Industrial Benchmark's fatigue sometimes locks at a high level, so few episodes would say little.
    plant = plant._replace(steps=1_000, episodes=60) if name.startswith("industrial") else plant
    data = json.loads((runs[0] / "result.json").read_text())["dataset"]
    steps = plant.steps if name == "building" else data["steps"] / data["episodes"]
    baseline = data["return_mean"]
    if name == "building":  # its log also has manual spells
        controllers = [building.pi_controller() for _ in range(plant.episodes)]
        baseline = plants.play(plant, lambda seen: [it(row) for it, row in zip(controllers, seen, strict=True)])[
            "score"
        ]
    return baseline / steps, [plants.play_policy(plant, run)["score"] / steps for run in runs]


def study(name: str, seeds: list[int]) -> None:
    folder, began = gather(name, seeds), time.process_time()
    found = rrl.compare(folder, {"device": "cpu", "train.threads": 1})["policies"]
    show(task=name, policies=len(found), compare_minutes=round((time.process_time() - began) / 60, 1))
    baseline, rewards = true_rewards(name, [Path(entry["run"]) for entry in found])
    for entry, reward in zip(found, rewards, strict=True):
        fqe = rrl.evaluate(entry["run"], FQE)
        entry |= {"task": name, "truth": reward - baseline, "baseline": baseline}
        entry["fqe"] = (fqe["value"] - fqe["behavior_value"]) * (1 - fqe["gamma"])
    (RUNS / f"{name}.json").write_text(json.dumps(found))


def summarise(rows: pd.DataFrame) -> dict[str, Any]:
    judged, clear = rows[rows.verdict != "unknown"], rows[rows.truth > CLEAR_GAIN * rows.baseline.abs()]
    low, high = np.array(judged.gain_interval.tolist()).T

    def rank_correlation(part: pd.DataFrame, estimate: str) -> float:
        return round(np.nanmean([it[estimate].rank().corr(it.truth.rank()) for _, it in part.groupby("task")]), 2)

    return {
        "verdicts": Counter(rows.verdict),
        "losses_called_better": f"{((rows.truth < 0) & (rows.verdict == 'better')).sum()} of {(rows.truth < 0).sum()}",
        "clear_gains_called_better": f"{(clear.verdict == 'better').sum()} of {len(clear)}",
        "rank_correlation": rank_correlation(judged, "gain"),
        "intervals_that_hold": f"{((low <= judged.truth) & (judged.truth <= high)).sum()} of {len(judged)}",
        "fqe_rank_correlation": rank_correlation(rows, "fqe"),
    }


def draw(rows: pd.DataFrame, path: str) -> None:
    figure = Figure(figsize=(2.9 * rows.task.nunique(), 5.4), layout="constrained")
    panels = figure.subplots(2, rows.task.nunique(), squeeze=False)
    for (ours, fqe), (name, part) in zip(panels.T, rows.groupby("task", sort=False), strict=True):
        scale = 100 / abs(part.baseline.iloc[0])
        for verdict, color in COLORS.items():
            own = part[part.verdict == verdict]
            margin = [scale * (high - low) / 2 for low, high in own.gain_interval]
            ours.errorbar(
                scale * own.truth, scale * own.gain, margin, fmt="o", markersize=4, color=color, label=verdict
            )
        fqe.plot(scale * part.truth, scale * part.fqe, "o", markersize=4)
        ours.set_title(str(name))
        fqe.set_xlabel("true gain, % of the baseline")
        for panel in (ours, fqe):
            if scale * part.truth.min() < -200:  # so that one large loss does not hide the rest
                panel.set_xscale("symlog", linthresh=10)
                panel.set_yscale("symlog", linthresh=10)
            ends = [min(scale * part.truth.min(), 0), max(scale * part.truth.max(), 0)]
            panel.plot(np.linspace(*ends, 200), np.linspace(*ends, 200), color="0.8", zorder=0)
    panels[0, 0].set_ylabel("gain by rrl compare, %")
    panels[1, 0].set_ylabel("gain by FQE, %")
    panels[0, 0].legend(fontsize=8)
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[3, 4, 5])
    parser.add_argument("--picture")
    options = parser.parse_args()
    torch.set_num_threads(1)
    RUNS.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        with suppress(Timeout), FileLock(RUNS / f"{name}.lock", blocking=False):
            if not (RUNS / f"{name}.json").exists():
                study(name, options.seeds)
    files = [file for name in options.tasks if (file := RUNS / f"{name}.json").exists()]
    rows = pd.DataFrame([row for file in files for row in json.loads(file.read_text())])
    print(
        rows.assign(run=[Path(it).name for it in rows.run])[
            ["task", "run", "verdict", "gain", "truth", "fqe"]
        ].to_string()
    )
    show(**summarise(rows))
    if options.picture:
        draw(rows, options.picture)
