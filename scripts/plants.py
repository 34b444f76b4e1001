"""Trains `algo=model_based` and its baselines on one controller's logs, and scores them in the true plants.

python scripts/plants.py [TASK ...] [--algos ALGO ...] [--seeds N ...]    # prints a row for each run, then the means
python scripts/plants.py --retune                                         # the best PI controller on the true building

The baselines run with one seed. It can be stopped and run again, and several copies share the work.
The runs stay in runs/plants.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout

import rrl
from harness import show
from rehearsal import record_sets
from rrl.envs import building

RUNS, SHARED = Path("runs/plants"), Path("../shared/data")
FIRST_SEED = 7_000  # of the scoring episodes, which no log holds
BASELINE_SEED = 1


class Plant(NamedTuple):
    settings: str
    simulator: str
    episodes: int
    steps: int = 1_000
    discount: float = 1.0
    score: Callable[[float], float] = float
    baseline_steps: int = 4_000  # of bc and td3_bc
    recorded: str | None = None  # the start of the id of a set from rehearsal.py


def cheetah(*settings: str, **options: Any) -> Plant:
    return Plant(
        " ".join(["env=halfcheetah-medium-local env.observe=positions", *settings]), "HalfCheetah-v5", 10, **options
    )


PLANTS = {
    "dmsd": Plant(
        f"env=dmsd env.dataset={SHARED / 'neorl2-dmsd'}", "rrl/DMSD-v0", 200, score=lambda it: (it - 30.6) / 8.1891
    ),
    "building": Plant("env=building", "rrl/Building-v0", 24, building.STEPS_IN_WEEK),
    "halfcheetah": cheetah(),
    "industrial-bad": Plant("env=industrial-bad", "rrl/Industrial-v0", 30, 100, 0.97),
    "industrial-mediocre": Plant("env=industrial-mediocre", "rrl/Industrial-v0", 30, 100, 0.97),
    "pendulum": Plant(
        f"env=pendulum-mixed env.observe=positions env.dataset={SHARED / 'npz-sb-pendulum'}", "Pendulum-v1", 100
    ),
    "greedy": cheetah(
        "env.dataset=rehearsal/halfcheetah/greedy-v0", baseline_steps=16_000, recorded="rehearsal/halfcheetah/greedy"
    )._replace(episodes=50),  # a clone stumbles in a few episodes, so ten say little
    "hopper": Plant(
        "env=hopper-medium env.observe=positions env.dataset=rehearsal/hopper/sampled-v0",
        "Hopper-v5",
        200,
        baseline_steps=16_000,
        recorded="rehearsal/hopper",
    ),
    "undisturbed": Plant(
        "env=building env.dataset=rrl/building/undisturbed-v0", "rrl/Building-v0", 24, building.STEPS_IN_WEEK
    ),
}


def play(plant: Plant, act: Callable[[np.ndarray], Any]) -> dict[str, float]:
    """`act` takes the observations of all episodes. For the building, `broken` is its constraint's share of steps."""
    envs = [gym.make(plant.simulator) for _ in range(plant.episodes)]
    observations = np.array([env.reset(seed=FIRST_SEED + index)[0] for index, env in enumerate(envs)])
    running, total, broken = set(range(len(envs))), 0.0, 0
    for step in range(plant.steps):
        for row, action in enumerate(act(observations) if running else ()):
            if row in running:
                following, reward, *over, _ = envs[row].step(np.reshape(action, -1))
                broken += "Building" in plant.simulator and following[0] < 15 + 4.5 * observations[row, 4]
                observations[row], total = following, total + plant.discount**step * float(reward)
                running -= {row} if any(over) else set()
    return {
        "score": round(plant.score(total / len(envs)), 2),
        "broken": round(int(broken) / len(envs) / plant.steps, 4),
    }


def play_policy(plant: Plant, run: Path) -> dict[str, float]:
    policy = rrl.load_policy(run)
    carry = policy.initial_carry(plant.episodes)

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal carry
        actions, carry = policy.act(observations, carry)
        return actions

    return play(plant, act)


def train(plant: Plant, run: Path, *settings: str) -> float:
    """Trains in a process of its own, or finishes a run that was stopped. Returns the CPU minutes."""
    if plant.recorded:
        record_sets(plant.recorded)
    command = ["train", *plant.settings.split(), *settings, f"out={run}", "device=cpu", "train.threads=1"]
    command = ["resume", f"run={run}"] if (run / "checkpoint.pt").exists() else [*command, "eval.episodes=0"]
    before = sum(getrusage(RUSAGE_CHILDREN)[:2])
    with run.with_suffix(".log").open("w") as log:
        subprocess.run([sys.executable, "-m", "rrl", *command], check=True, stdout=log, stderr=log)
    return round((sum(getrusage(RUSAGE_CHILDREN)[:2]) - before) / 60, 1)


def measure(name: str, algo: str, seed: int) -> None:
    plant, run = PLANTS[name], RUNS / f"{name}-{algo}-{seed}"
    length = [f"train.steps={plant.baseline_steps}"] * (algo != "model_based")
    minutes = train(plant, run, f"algo={algo}", f"seed={seed}", *length)
    kept_clone = (json.loads((run / "result.json").read_text()).get("improvement") or {}).get("kept_clone")
    row = {
        "task": name,
        "algo": algo,
        "seed": seed,
        **play_policy(plant, run),
        "minutes": minutes,
        "kept_clone": kept_clone,
    }
    (run / "score.json").write_text(json.dumps(row))
    show(**row)


def retune() -> None:
    for gain, hours in [(8, 6), *product((1, 2, 4, 6, 12), (3, 6, 12, 24, 48))]:
        controllers = [building.pi_controller(gain, hours) for _ in range(PLANTS["building"].episodes)]
        found = play(
            PLANTS["building"], lambda seen, own=controllers: [it(row) for it, row in zip(own, seen, strict=True)]
        )
        show(gain=gain, hours=hours, **found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(PLANTS), help=", ".join(PLANTS))
    parser.add_argument("--algos", nargs="+", default=["model_based", "bc", "td3_bc"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[3, 4, 5], help="the defaults were chosen on others")
    parser.add_argument("--retune", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.retune:
        sys.exit(retune())
    RUNS.mkdir(parents=True, exist_ok=True)
    jobs = [
        (name, algo, seed)
        for algo, name in product(options.algos, options.tasks)
        for seed in (options.seeds if algo == "model_based" else [BASELINE_SEED])
    ]
    for name, algo, seed in jobs:
        with suppress(Timeout), FileLock(RUNS / f"{name}-{algo}-{seed}.lock", blocking=False):
            if not (RUNS / f"{name}-{algo}-{seed}" / "score.json").exists():
                measure(name, algo, seed)
    scores = defaultdict(list)
    for row in (json.loads(file.read_text()) for file in sorted(RUNS.glob("*/score.json"))):
        scores[row["task"], row["algo"]].append(row["score"])
    for (name, algo), found in scores.items():
        show(task=name, algo=algo, mean=round(float(np.mean(found)), 1), seeds=found)
