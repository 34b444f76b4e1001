"""Measures the defaults, their ablations, two recipes and partial observability on D4RL-like data, for docs/results.md.

python scripts/locomotion.py FOLDER [TABLE ...] [--no-training]

FOLDER holds the samples of D4RL's sets (NAME-v2-sample.npz) and `replica.py ROBOT OUT.hdf5`, which writes a replica.
Start it once for each core: the copies share the runs in runs/locomotion. It can be stopped and run again.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from matplotlib.figure import Figure

from rehearsal import record_sets
from results import write_table
from rrl.data.sources.d4rl import SCALES
from rrl.runs import RunFolder

RUNS, PLOT = Path("runs/locomotion").absolute(), Path("docs/recipes.png")
ABLATION_UPDATES, ABLATED = 10_000, ("cheetah", "positions", "walker")


class Data(NamedTuple):
    title: str
    robot: str
    source: str  # `replica`, a sample's name, or the id of a set from rehearsal.py
    options: tuple[str, ...] = ()


DATA = {
    "cheetah": Data("HalfCheetah replica", "halfcheetah", "replica"),
    "positions": Data("The same, velocities hidden", "halfcheetah", "replica", ("env.observe=positions",)),
    "medium": Data("Real `halfcheetah-medium-v2`, 9 episodes", "halfcheetah", "halfcheetah-medium"),
    "replay": Data("Real `halfcheetah-medium-replay-v2`, 10 episodes", "halfcheetah", "halfcheetah-medium-replay"),
    "expert": Data(
        "Real `halfcheetah-expert-v2`, 9 episodes", "halfcheetah", "halfcheetah-expert", ("eval.episodes=100",)
    ),
    "walker": Data("Walker2d replica", "walker2d", "replica"),
    "hopper": Data("Hopper replica", "hopper", "replica"),
    "sampled": Data("A strong cheetah, sampled", "halfcheetah", "rehearsal/halfcheetah/sampled-v0"),
    "greedy": Data("A strong cheetah, greedy", "halfcheetah", "rehearsal/halfcheetah/greedy-v0"),
}
PARTLY_OBSERVED = {  # the rows of sweep=pomdp
    name: Data(title, "halfcheetah", "replica", (f"pomdp={name}",))
    for name, title in (
        ("positions", "Velocities hidden"),
        ("flicker", "Flicker of 0.2"),
        ("noise", "Noise of 0.2"),
        ("delay", "Delay of 2"),
    )
}
ALL_DATA = PARTLY_OBSERVED | DATA
ABLATIONS = {
    "no-penalty": ("No penalty", "algo.penalty_weight=0"),
    "no-imitation": ("No imitation", "algo.imitation=0"),
    "no-memory": ("No memory", "model=mlp"),
}
RECIPES = {  # each with CORL's last score on the real set, after a million updates
    "recipe-cql": (47.0, "recipe=cql algo.penalty=sampled train.steps=40000"),
    "recipe-rebrac": (64.0, "recipe=rebrac train.steps=27000"),
}
LEARNERS = {name: f"algo={name}" for name in ("cql", "td3_bc")} | {
    it: f"algo={it} eval.every=100000" for it in ("bc", "model_based")
}
LEARNERS |= {
    name: f"{change} train.steps={ABLATION_UPDATES} eval.every=10000" for name, (_, change) in ABLATIONS.items()
}
LEARNERS |= {name: options for name, (_, options) in RECIPES.items()}
LEARNERS |= {"mlp": "model=mlp", "privileged": "env.privileged=true", "dt": "algo=dt eval.every=100000"}


def jobs(table: str) -> Iterator[tuple[str, str, int]]:
    """The runs that `table` shows, as (data, learner, seed)."""
    if table == "locomotion":
        yield from ((data, learner, 0) for data in DATA for learner in ("cql", "bc"))
        yield from ((data, "cql", seed) for data in ("positions", "medium", "cheetah") for seed in (1, 2))
        yield from (("hopper", learner, seed) for learner in ("cql", "bc") for seed in (1, 2))  # the closest comparison
        yield from ((data, "td3_bc", 0) for data in ("cheetah", "walker", "expert"))
        yield from ((data, "model_based", 0) for data in ("cheetah", "positions"))
    elif table == "ablations":
        yield from ((data, name, 0) for data in ABLATED for name in ("cql", *ABLATIONS))
        yield from (("positions", name, seed) for name in ("cql", "no-penalty") for seed in (1, 2))
    elif table == "recipes":
        yield from (("cheetah", name, 0) for name in ("cql", *RECIPES))
    elif table == "pomdp":
        yield from ((data, learner, 0) for data in PARTLY_OBSERVED for learner in ("cql", "mlp", "bc"))
        yield from ((data, "cql", 1) for data in PARTLY_OBSERVED)
    else:
        yield from (("positions", "privileged", seed) for seed in range(3))
        yield "cheetah", "dt", 0


def dataset(data: Data, samples: Path) -> str:
    if data.source.startswith("rehearsal/"):
        record_sets(data.source)
        return data.source
    if data.source != "replica":
        return str(samples / f"{data.source}-v2-sample.npz")
    with FileLock(RUNS / f"{data.robot}.lock"):
        if not (path := RUNS / f"{data.robot}-replica.hdf5").exists():
            subprocess.run([sys.executable, samples / "replica.py", data.robot, f"{path}.part"], check=True, cwd=RUNS)
            Path(f"{path}.part").rename(path)
    return str(path)


def train(name: str, learner: str, seed: int, samples: Path) -> None:
    data, run = ALL_DATA[name], RunFolder(RUNS / f"{name}_{learner}_{seed}")
    with suppress(Timeout), FileLock(f"{run.path}.lock", blocking=False):
        if run.status() == "finished":
            return
        task = [f"env={data.robot}-medium", f"env.dataset={dataset(data, samples)}", f"env.d4rl_scale={data.robot}"]
        options = [*task, *data.options, *LEARNERS[learner].split(), f"seed={seed}", "device=cpu", "train.threads=1"]
        command = ["resume", f"run={run.path}"] if run.checkpoint.exists() else ["train", *options, f"out={run.path}"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, "-m", "rrl", *command], check=True)
        print(
            f"{run.path.name}: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.0f} CPU seconds",
            flush=True,
        )


def finished(name: str, learner: str) -> list[RunFolder]:
    return [run for run in map(RunFolder, sorted(RUNS.glob(f"{name}_{learner}_*[0-9]"))) if run.status() == "finished"]


def curve(name: str, run: RunFolder) -> dict[int, float]:
    rows, scale = map(json.loads, run.metrics.read_text().splitlines()), SCALES[DATA[name].robot]
    return {row["step"]: scale.score(row["return_mean"]) for row in rows if "return_mean" in row}


def cell(name: str, learner: str) -> str:
    return mean_and_each([run.read_result()["normalized_score"] for run in finished(name, learner)])


def mean_and_each(scores: list[float]) -> str:
    each = f" ({', '.join(f'{score:.1f}' for score in scores)})" * (len(scores) > 1)
    return f"{np.mean(scores):.1f}{each}" if scores else ""


def defaults_table() -> Iterator[str]:
    yield from (
        "| Data | Its score | `bc` | `cql` | `td3_bc` | `model_based` | Headroom | Noise | Radius |",
        "|---" * 9 + "|",
    )
    for name, data in DATA.items():
        for result in (run.read_result() for run in finished(name, "cql")[:1]):
            logged = SCALES[data.robot].score(result["dataset"]["return_mean"])
            scores = " | ".join(cell(name, learner) for learner in ("bc", "cql", "td3_bc", "model_based"))
            region = "{headroom:.2f} | {unexplained:.1%} | {radius:.2f}".format(**result["trust_region"])
            yield f"| {data.title} | {logged:.1f} | {scores} | {region} |"


def ablations_table() -> Iterator[str]:
    yield from (f"| `cql` | {' | '.join(DATA[name].title for name in ABLATED)} |", "|---" * 4 + "|")
    titles = {"cql": "The defaults"} | {key: f"{title}: `{change}`" for key, (title, change) in ABLATIONS.items()}
    for learner, title in titles.items():
        scores = [[curve(name, run)[ABLATION_UPDATES] for run in finished(name, learner)] for name in ABLATED]
        if all(scores):
            yield f"| {title} | {' | '.join(map(mean_and_each, scores))} |"


def recipes_table() -> Iterator[str]:
    """Also draws their curves."""
    yield from ("| Command | Score on the replica | Published, on the real set after 1M updates |", "|---" * 3 + "|")
    axes = (picture := Figure(figsize=(6.5, 3.4), layout="constrained")).subplots()
    for index, (learner, (published, options)) in enumerate((RECIPES | {"cql": (None, "algo=cql")}).items()):
        for points in (curve("cheetah", run) for run in finished("cheetah", learner)[:1]):
            axes.plot(list(points), list(points.values()), ".-", color=f"C{index}", label=options.split()[0])
            if published:
                axes.axhline(published, color=f"C{index}", linestyle="--", label="published, real set, 1M updates")
                yield f"| `{options}` | {cell('cheetah', learner)} | {published} |"
    axes.set(xlabel="updates", ylabel="D4RL score", title="A replica of halfcheetah-medium-v2, seed 0")
    axes.legend(fontsize=8, loc="lower right")
    picture.savefig(PLOT, dpi=90)


def pomdp_table() -> Iterator[str]:
    yield from ("| HalfCheetah replica | `bc` | `cql` with `mlp` | `cql` with `lstm` |", "|---" * 4 + "|")
    for name, data in PARTLY_OBSERVED.items():
        yield f"| {data.title} | {' | '.join(cell(name, learner) for learner in ('bc', 'mlp', 'cql'))} |"


def others_table() -> Iterator[str]:
    yield from ("| HalfCheetah replica | Score |", "|---|---|")
    yield f"| `cql` with the velocities hidden and `env.privileged=true` | {cell('positions', 'privileged')} |"
    yield f"| `dt` with nothing hidden | {cell('cheetah', 'dt')} |"


TABLES = {"locomotion": defaults_table, "ablations": ablations_table, "recipes": recipes_table}
TABLES |= {"pomdp": pomdp_table, "others": others_table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", metavar="FOLDER", type=lambda text: Path(text).absolute())
    parser.add_argument("tables", metavar="TABLE", nargs="*", help=f"any of {', '.join(TABLES)}; the default is all")
    parser.add_argument("--no-training", action="store_true", help="publish the runs that have finished")
    arguments = parser.parse_args()
    tables = {name: TABLES[name] for name in arguments.tables or TABLES}
    RUNS.mkdir(parents=True, exist_ok=True)
    for job in () if arguments.no_training else (job for name in tables for job in jobs(name)):
        train(*job, arguments.samples)
    os.chdir(Path(__file__).resolve().parent.parent)
    for marker, table in tables.items():
        write_table(marker, list(table()))
