"""Runs the sweeps in scripts/studies, and rewrites their tables and plot in docs/results.md.

python scripts/results.py [STUDY ...] [--no-training]

It can be stopped and run again. The runs stay in runs/results: remove that to measure changed code.
"""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from harness import peer_on_pendulum
from rrl.cli import main
from rrl.commands.report.groups import Estimate, Group, bootstrap_iqm, group_runs
from rrl.commands.report.runs import find_runs
from rrl.commands.report.text import format_interval, format_number
from rrl.core.storage import write_text
from rrl.data.sources.load import load_dataset

RUNS, PAGE, PLOT = Path("runs/results"), Path("docs/results.md"), Path("docs/pendulum.png")
EXPERT = Path("../shared/data/npz-sb-pendulum/expert_pendulum.npz")
DATA_NAMES = {  # by how `env.dataset` ends
    "random-v0": "Uniformly random",
    "mixed-v0": "`pendulum-mixed`",
    "expert_pendulum.npz": "One deterministic expert",
    "times-1000.npz": "Rewards × 1,000",  # noqa: RUF001
    "plus-100.npz": "Rewards + 100",
}
BASELINES = ("`bc`", "`mlp`")  # their columns come first


def data_name(settings: dict) -> str:
    return next(name for ending, name in DATA_NAMES.items() if settings["env.dataset"].endswith(ending))


def algo_name(settings: dict) -> str:
    return f"`{settings['algo.name']}`"


def model_name(settings: dict) -> str:
    if settings["model.name"] == "mlp" and (settings["model.differences"] or not settings["env.observe"]):
        return "`mlp` on two frames" if settings["model.differences"] else "`mlp` that sees the velocity"
    return f"`{settings['model.name']}`"


def task_name(settings: dict) -> str:
    return f"`{settings['env.dataset'].removeprefix('rrl/popgym/').removesuffix('-random-v0')}`"


def learner_name(settings: dict) -> str:
    return algo_name(settings) if settings["algo.name"] == "bc" else f"`{settings['model.name']}`"


class Study(NamedTuple):
    column: Callable[[dict], str]
    row: Callable[[dict], str] = data_name
    variants: tuple[str, ...] = ()  # each is an override, with which the sweep runs again
    digits: int | None = None  # after the decimal point


STUDIES = {
    "pendulum": Study(algo_name),
    "rewards": Study(algo_name),
    "models": Study(algo_name, model_name, ("sweep=sees_all",)),
    "popgym": Study(learner_name, task_name, digits=2),
}


def prepare_data() -> None:
    (folder := RUNS / "data").mkdir(parents=True, exist_ok=True)
    if EXPERT.exists():  # if not, its jobs fail, and say where to put it
        shutil.copy(EXPERT, folder)
    episodes = load_dataset("rrl/pendulum/mixed-v0").episodes
    frames = episodes.observations.reshape(len(episodes.lengths), -1, 3)
    columns = {
        "observations": frames[:, :-1].reshape(-1, 3),
        "next_observations": frames[:, 1:].reshape(-1, 3),
        "actions": episodes.actions,
        "terminated": episodes.terminated,
        "episode": np.repeat(np.arange(len(frames)), episodes.lengths),
    }
    for name, rewards in (("times-1000", 1000 * episodes.rewards), ("plus-100", episodes.rewards + 100)):
        np.savez(folder / f"{name}.npz", **columns, rewards=rewards)


def cells(name: str) -> dict[tuple[str, str], Group]:
    """The groups that have a finished run, by row and column."""
    study, found = STUDIES[name], {}
    for group in group_runs([run for run in find_runs(RUNS / name) if run.finished]).groups:
        place = study.row(group.runs[0].settings), study.column(group.runs[0].settings)
        if found.setdefault(place, group) is not group:
            sys.exit(f"{RUNS / name} has runs of {place} with different settings. Remove the outdated ones.")
    return dict(sorted(found.items(), key=lambda item: (item[1].data_return, item[0])))


def table(groups: dict[tuple[str, str], Group], digits: int | None) -> Iterator[str]:
    columns = sorted({column for _, column in groups}, key=lambda name: (name not in BASELINES, name))
    yield f"| | Data's return | {' | '.join(columns)} |"
    yield "|---" * (2 + len(columns)) + "|"
    for row, data_return in {row: group.data_return for (row, _), group in groups.items()}.items():
        found = (groups.get((row, column)) for column in columns)
        texts = [figure(group.values("return_mean"), digits) if group else "not run" for group in found]
        yield f"| {' | '.join([row, format_number(round(data_return, digits)), *texts])} |"


def figure(returns: list[float], digits: int | None = None) -> str:
    text = format_interval(Estimate(*(end and round(end, digits) for end in bootstrap_iqm(returns))))
    return text + f", {len(returns)} seed{'s' * (len(returns) > 1)}" * (len(returns) != 3)


def d3rlpy_table(train: bool) -> Iterator[str]:
    (folder := RUNS / "d3rlpy").mkdir(exist_ok=True)
    yield from ("| | Return |", "|---|---|")
    paths = [folder / f"seed-{seed}.json" for seed in range(3)]
    for seed, path in enumerate(paths):
        if train and not path.exists():
            write_text(path, json.dumps(peer_on_pendulum("d3rlpy", seed, 50, 6000)))
    if returns := [json.loads(path.read_text()) for path in paths if path.exists()]:
        yield f"| d3rlpy's CQL on two frames | {figure(returns)} |"


def draw(groups: dict[tuple[str, str], Group]) -> None:
    rows, columns = list(dict.fromkeys(row for row, _ in groups)), sorted({column for _, column in groups})
    picture = Figure(figsize=(10, 3.2), layout="constrained")
    panels = dict(zip(rows, picture.subplots(1, len(rows), sharey=True, squeeze=False)[0], strict=True))
    for (row, column), group in groups.items():
        curve, colour = group.curve("return_mean"), f"C{columns.index(column)}"
        middle, low, high = np.array(list(curve.values()), float).T
        panels[row].plot(list(curve), middle, color=colour, label=column.strip("`"))
        panels[row].fill_between(list(curve), low, high, color=colour, alpha=0.15, linewidth=0)
    for row, data_return in {row: group.data_return for (row, _), group in groups.items()}.items():
        panels[row].axhline(data_return, color="0.3", linestyle="--", label="data")
        panels[row].set(title=row.strip("`"), xlabel="updates")
    panels[rows[0]].set_ylabel("return, velocity hidden")
    panels[rows[-1]].legend(loc="lower right")
    picture.savefig(PLOT, dpi=90)


def study_table(name: str, train: bool) -> Iterator[str]:
    command = ["train", "-m", "--config-dir", "scripts/studies", f"sweep={name}", f"out={RUNS / name}"]
    for variant in ([], *([override] for override in STUDIES[name].variants)) if train else ():
        if status := main([*command, *variant]):
            sys.exit(status)
    if (groups := cells(name)) and name == "pendulum":
        draw(groups)
    return table(groups, STUDIES[name].digits)


def write_table(name: str, lines: list[str]) -> None:
    """A study with no finished run leaves its table as it is."""
    between = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    if len(lines) > 2:
        PAGE.write_text(between.sub("\n".join(["", *lines, "", ""]), PAGE.read_text(), count=1))


if __name__ == "__main__":
    names = [*STUDIES, "d3rlpy"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--no-training", action="store_true", help="publish the runs that have finished")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(names):
        parser.error(f"there is no study {unknown.pop()}")
    os.chdir(Path(__file__).resolve().parent.parent)
    prepare_data()
    for name in arguments.studies or names:
        train = not arguments.no_training
        write_table(name, list(d3rlpy_table(train) if name == "d3rlpy" else study_table(name, train)))
