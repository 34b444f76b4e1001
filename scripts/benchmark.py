"""Times `rrl train` itself on random data of HalfCheetah's shape, and prints one JSON object a line.

python scripts/benchmark.py rate      # workload R, with each penalty
python scripts/benchmark.py startup   # one update on a million steps, as HDF5 and as a Minari set
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

LENGTH, OBSERVATION, ACTION = 1000, 17, 6
ROWS, STEPS = 16, 32
WORKLOAD_R = [
    *(f"train.batch_size={ROWS}", f"train.seq_len={STEPS}", "train.burn_in=0", "train.threads=1"),
    *("model=lstm", "model.hidden_size=128", "model.head_sizes=[256,256]"),
]
# A window that hangs over an episode's end is partly padding, which is not counted.
SUPERVISED = ROWS * STEPS * LENGTH / (LENGTH + STEPS - 1)


def random_episode(rng: np.random.Generator) -> EpisodeBuffer:
    return EpisodeBuffer(
        observations=rng.normal(size=(LENGTH + 1, OBSERVATION)),
        actions=rng.uniform(-1, 1, (LENGTH, ACTION)).astype(np.float32),
        rewards=rng.normal(size=LENGTH),
        terminations=np.zeros(LENGTH, dtype=bool),
        truncations=np.arange(LENGTH) == LENGTH - 1,
    )


def write_hdf5(path: Path, episodes: int) -> Path:
    rng, steps = np.random.default_rng(0), episodes * LENGTH
    with h5py.File(path, "w") as file:
        frames = rng.standard_normal((episodes, LENGTH + 1, OBSERVATION), dtype=np.float32)
        file["observations"] = frames[:, :-1].reshape(steps, -1)
        file["next_observations"] = frames[:, 1:].reshape(steps, -1)
        file["actions"] = rng.uniform(-1, 1, (steps, ACTION)).astype(np.float32)
        file["rewards"] = rng.normal(size=steps)
        file["terminals"] = np.zeros(steps, dtype=bool)
        file["timeouts"] = np.arange(steps) % LENGTH == LENGTH - 1
    return path


def write_minari(path: Path, episodes: int) -> Path:
    rng = np.random.default_rng(0)
    observations = gym.spaces.Box(-np.inf, np.inf, (OBSERVATION,), np.float64)
    storage = MinariStorage.new(path, observations, gym.spaces.Box(-1, 1, (ACTION,)))
    storage.update_episodes(random_episode(rng) for _ in range(episodes))
    storage.update_metadata({"dataset_id": "random-v0", "minari_version": minari.__version__})
    return path


def train(data: Path, *overrides: str) -> dict[str, Any]:
    """The run's result, with the whole process's seconds and peak memory (as Linux counts it)."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "rrl", "train", f"env.dataset={data}", f"out={out}", *overrides]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("rrl train failed")
        measured = {"process_seconds": round(time.perf_counter() - began, 1), "peak_mb": usage.ru_maxrss // 1024}
        return json.loads(Path(out, "result.json").read_text()) | measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["rate", "startup"])
    what = parser.parse_args().what
    with tempfile.TemporaryDirectory() as scratch:
        if what == "rate":
            data = write_hdf5(Path(scratch, "data.hdf5"), 100)
            for penalty, steps in [("sampled", 150), ("exact", 30)]:
                result = train(data, *WORKLOAD_R, "device=cpu", f"algo.penalty={penalty}", f"train.steps={steps}")
                rate = steps * SUPERVISED / result["update_seconds"]
                print(json.dumps({"penalty": penalty, "transitions_per_s": round(rate)}))
        else:
            for name, write in [("data.hdf5", write_hdf5), ("minari", write_minari)]:
                result = train(
                    write(Path(scratch, name), 1000),
                    "device=cpu",
                    "train.steps=1",
                    "env.id=HalfCheetah-v5",
                    "eval.episodes=0",
                )
                print(json.dumps({"data": name, **{key: result[key] for key in ("process_seconds", "peak_mb")}}))


if __name__ == "__main__":
    main()
