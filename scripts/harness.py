"""What the measuring scripts share: running `rrl train` and the peers, each in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rrl.data.sources.load import load_dataset
from rrl.training.play.player import episode_seeds

SCRIPTS = Path(__file__).resolve().parent
RRL = "import sys, rrl.cli, workloads; status = rrl.cli.main(); print(workloads.peak_mb()); sys.exit(status)"


def train(*overrides: str) -> dict[str, Any]:
    """The run's result and `metrics`, with the whole process's seconds and peak memory."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-c", RRL, "train", "device=cpu", "train.threads=1", f"out={out}", *overrides]
        began = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log, cwd=SCRIPTS).pid, 0)
        log.seek(0)
        if status:
            sys.exit(log.read())
        return json.loads(Path(out, "result.json").read_text()) | {
            "metrics": [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()],
            "process_seconds": round(time.perf_counter() - began, 1),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_mb": int(log.readlines()[-1]),
        }


def peer(name: str, *arguments: object) -> Any:
    """What the peer's driver prints last. `make bench` makes its environment, inside rrl's."""
    python = Path(sys.prefix, "peers", name, "bin", "python")
    if not python.exists():
        sys.exit(f"{name} is not installed. Run: make peers")
    command = [python, SCRIPTS / "peers" / f"with_{name}.py", *map(str, arguments)]
    variables = os.environ | {"PYTHONPATH": str(SCRIPTS), "OMP_NUM_THREADS": "1"}
    variables |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}  # as rrl sets them
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def peer_on_pendulum(name: str, seed: int, episodes: int, *arguments: object) -> Any:
    """The peer learns from `pendulum-mixed`, and plays the `episodes` that rrl would with this seed."""
    data = load_dataset("rrl/pendulum/mixed-v0").episodes
    columns = {"frames": data.observations, "actions": data.actions, "rewards": data.rewards}
    arrays = {key: part.reshape(len(data.lengths), -1, *part.shape[1:]) for key, part in columns.items()}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "data.npz"), **arrays, seeds=episode_seeds(seed, episodes))
        return peer(name, "pendulum", "--learn", path, seed, *arguments)


@cache
def peak_flops(precision: str) -> float:
    """The rate of one large matrix product, on one thread."""
    torch.set_num_threads(1)
    square = torch.randn(1024, 1024, dtype=getattr(torch, precision))
    return 2 * 1024**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=30))


def spread(values: list[float]) -> str:
    return f"{np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def show(**figures: object) -> None:
    print(json.dumps(figures), flush=True)
