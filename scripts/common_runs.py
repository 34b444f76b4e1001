"""Times the runs that people make, on one thread. docs/performance.md has the figures.

python scripts/common_runs.py small      # whole processes beside those of the first release, in turns
python scripts/common_runs.py waits      # acting, tiny runs and a wide table, in CPU time beside the last release
python scripts/common_runs.py imagine    # imagined rollouts on HalfCheetah, beside the processor's peak rate
python scripts/common_runs.py plant      # each command from the building's raw log to the verdict
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from torch.utils.flop_counter import FlopCounterMode

import rrl
from harness import SCRIPTS, peak_flops, show, spread
from rrl.algos.common.improver import CRITIC_WARM_UP, Improver
from rrl.data.sources import load_dataset

FIRST_RELEASE, LAST_RELEASE, TURNS = "652d566", "8dfe0bb", 3
PENDULUM = "train env=pendulum-mixed env.observe=positions train.steps=3000 train.threads=1 device=cpu out=run"
SMALL = {
    "cql": f"{PENDULUM} algo=cql",
    "td3_bc": f"{PENDULUM} algo=td3_bc",
    "td3_bc with gru": f"{PENDULUM} algo=td3_bc model=gru",
    "inspect": "inspect env.dataset=log.csv",
}
WAITS = {
    "act": "acting",
    "sweep": f"rrl {PENDULUM} -m train.steps=100 seed=range(10)",
    "inspect": "rrl inspect env.dataset=wide.csv",
}
ACTING = """
import numpy as np, rrl
policy, observation = rrl.load_policy("policy"), np.ones(3, np.float32)
carry = policy.initial_carry()
for _ in range(100_000):
    action, carry = policy.act(observation, carry)
"""


def seconds(source: Path, folder: Path, *command: str) -> float:
    """Of a whole Python process in `folder`, with rrl from `source`."""
    variables, began = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}, time.perf_counter()
    subprocess.run([sys.executable, "-m", *command], cwd=folder, env=variables, check=True, capture_output=True)
    return time.perf_counter() - began


def unpack(commit: str, scratch: Path) -> None:
    subprocess.run(["git", "archive", f"--output={scratch / 'release.tar'}", commit], cwd=SCRIPTS.parent, check=True)
    shutil.unpack_archive(scratch / "release.tar", scratch / "release")


def beside_release(name: str, scratch: Path, timed: Callable[[Path], float]) -> None:
    turns = np.array([[timed(it) for it in (scratch / "release", SCRIPTS.parent)] for _ in range(TURNS)])
    before, now = np.median(turns, 0).round(1)
    show(run=name, release_seconds=before, seconds=now, ratio=spread(list(turns[:, 0] / turns[:, 1])))


def waits(scratch: Path, names: list[str]) -> None:
    unpack(LAST_RELEASE, scratch)
    seconds(scratch / "release", scratch, "rrl", *f"{PENDULUM} train.steps=1 out=policy".split())
    (scratch / "acting.py").write_text(ACTING)
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(100_000, 2))
    readings = lfilter([1], [1, -0.9], actions @ rng.normal(size=(2, 57)) + rng.normal(size=(100_000, 57)), axis=0)
    header = [*(f"obs_{at}" for at in range(57)), "action_0", "action_1", "reward"]
    table = pd.DataFrame(np.column_stack([readings, actions, -(readings[:, 0] ** 2)]).round(4), columns=header)
    table.to_csv(scratch / "wide.csv", index=False)

    def timed(command: str, source: Path) -> float:
        shutil.rmtree(scratch / "run", ignore_errors=True)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds(source, scratch, *command.split())
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    for name in names or WAITS:
        beside_release(name, scratch, partial(timed, WAITS[name]))


def small(scratch: Path) -> None:
    unpack(FIRST_RELEASE, scratch)
    episodes = load_dataset("rrl/pendulum/mixed-v0").episodes
    frames = episodes.observations.reshape(len(episodes.lengths), -1, 3)[:, :-1].reshape(-1, 3)
    columns = {"episode": np.repeat(np.arange(len(episodes.lengths)), episodes.lengths), "obs_0": frames[:, 0]}
    columns |= {"obs_1": frames[:, 1], "action": episodes.actions[:, 0], "reward": episodes.rewards}
    pd.DataFrame(columns).head(10_000).to_csv(scratch / "log.csv", index=False)

    def timed(source: Path, command: str) -> float:
        shutil.rmtree(scratch / "run", ignore_errors=True)
        return seconds(source, scratch, "rrl", *command.split())

    timed(scratch / "release", f"{PENDULUM} train.steps=1")  # so that its modules are compiled
    for name, command in SMALL.items():
        beside_release(name, scratch, partial(timed, command=command))


@contextmanager
def watched_updates() -> Iterator[dict[str, Any]]:
    """Counts the matrix products of the first update that moves the actor, and times the later ones."""
    found, update = dict[str, Any](seconds=[]), Improver.update

    def watched(improver: Improver) -> Any:
        moves_actor = improver.count >= CRITIC_WARM_UP
        if moves_actor and "flops" not in found:
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
                metrics = update(improver)
            found["flops"] = counter.get_total_flops()
            return metrics
        began, metrics = time.perf_counter(), update(improver)
        found["seconds"] += [time.perf_counter() - began] * moves_actor
        return metrics

    with patch.object(Improver, "update", watched):
        yield found


def imagine(scratch: Path) -> None:
    """A briefly fitted world costs as much to imagine in as a finished one."""
    task = ["env=halfcheetah-medium-local", "env.observe=positions", "algo=model_based", "eval.episodes=0"]
    lengths = ["world.steps=2000", "algo.clone_steps=10", f"train.steps={10 + CRITIC_WARM_UP + 100}", "algo.horizon=16"]
    with watched_updates() as found:
        rrl.train([*task, *lengths, "algo.caution=0", "device=cpu", "train.threads=1", f"out={scratch / 'run'}"])
    each, peak = float(np.median(found["seconds"])), peak_flops("float32")
    rates = {"gflop": found["flops"] / 1e9, "peak_gflops": peak / 1e9, "share": found["flops"] / each / peak}
    show(update_ms=round(1000 * each), **{name: round(value, 2) for name, value in rates.items()})


def plant(scratch: Path) -> None:
    shutil.copy(SCRIPTS.parent / "examples" / "building.yaml", scratch / "plant.yaml")
    seconds(SCRIPTS.parent, scratch, "rrl.envs.building", "historian.csv")
    for command in (
        "inspect env=plant.yaml",
        "fit env=plant.yaml out=world train.threads=1",
        "train env=plant.yaml algo=model_based world.path=world out=policy train.threads=1",
        "compare runs=policy train.threads=1",
    ):
        show(command=command.split()[0], seconds=round(seconds(SCRIPTS.parent, scratch, "rrl", *command.split())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["small", "waits", "imagine", "plant"])
    parser.add_argument("rows", nargs="*", help=f"for waits, any of {', '.join(WAITS)}")
    options = parser.parse_args()
    commands = {"small": small, "waits": partial(waits, names=options.rows), "imagine": imagine, "plant": plant}
    with tempfile.TemporaryDirectory() as folder:
        commands[options.what](Path(folder))
