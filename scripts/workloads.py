"""What is timed, for rrl and its peers alike. It imports nothing that a peer's environment lacks."""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LENGTH, EPISODES, CANDIDATES = 1000, 100, 10


class Workload(NamedTuple):
    observation: int
    action: int  # dimensions, or labels
    discrete: bool
    rows: int
    steps: int
    memory: int  # the LSTM's width; 0 for none
    head: list[int]


WORKLOADS = {
    "R": Workload(17, 6, False, rows=16, steps=32, memory=128, head=[256, 256]),
    "M": Workload(17, 6, False, rows=256, steps=1, memory=0, head=[256, 256, 256]),
    "D": Workload(4, 2, True, rows=32, steps=64, memory=128, head=[128]),
    "pendulum": Workload(2, 1, False, rows=32, steps=8, memory=64, head=[64, 64]),
}


def random_episodes(work: Workload, count: int = EPISODES) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frames `[E, L+1, O]`, actions `[E, L, A]` or `[E, L]`, and rewards `[E, L]`."""
    rng, shape = np.random.default_rng(0), (count, LENGTH)
    frames = rng.standard_normal((count, LENGTH + 1, work.observation), dtype=np.float32)
    if work.discrete:
        actions = rng.integers(work.action, size=shape)
    else:
        actions = 1.98 * rng.random((*shape, work.action), dtype=np.float32) - 0.99
    return frames, actions, rng.standard_normal(shape, dtype=np.float32)


def pendulum_inputs(logged: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From frames `[E, T, 2]` to `[E, T, 4]`: standardised as `logged` gives it, with their changes, as rrl does."""
    mean, std, change = logged.mean((0, 1)), logged.std((0, 1)), np.diff(logged, axis=1).std((0, 1))
    return lambda it: np.concatenate([(it - mean) / std, np.diff(it, axis=1, prepend=it[:, :1]) / change], -1)


def scaled_rewards(rewards: np.ndarray) -> np.ndarray:
    return (0.3 * (rewards - rewards.mean()) / rewards.std()).astype(np.float32)


def peak_mb() -> int:
    """Of this process, on Linux. `getrusage` would count the peak of the one that started it too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def peer_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--precision", choices=["float32", "onednn", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=3)
    return parser


def time_peer(update: Callable[[], Any], transitions: int, seconds: float) -> None:
    """Print the rate of `update`, which samples its own batch, once it is warm."""
    for _ in range(12):  # torch.compile starts over up to eight times
        update()
    count, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < seconds:
        update()
        count += 1
    print(json.dumps({"rate": count * transitions / spent, "peak_mb": peak_mb()}))
