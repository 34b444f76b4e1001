"""Times `rrl train` itself on random data, on one thread. docs/performance.md has the figures.

python scripts/benchmark.py peers     # workloads R, M and D beside TorchRL and d3rlpy, in turns
python scripts/benchmark.py rate      # workload R, with each penalty
python scripts/benchmark.py startup   # one update on a million steps, as HDF5 and as a Minari set
python scripts/benchmark.py scale     # ten times the data, and ten times the sequence length
python scripts/benchmark.py tables    # loading ten million rows of CSV, Parquet and NPZ
python scripts/benchmark.py plant     # reading one and ten years of the building's log, wide and long
python scripts/benchmark.py gpu       # each workload on a GPU, with each of its options
"""

import argparse
import contextlib
import csv
import io
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import chain, product
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import torch
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import csv as arrow_csv
from pyarrow import parquet
from torch.utils.flop_counter import FlopCounterMode

import rrl
from harness import SCRIPTS, peak_flops, peer, show, spread, train
from rrl.envs import building
from rrl.training.updater import has_bfloat16
from workloads import EPISODES, LENGTH, WORKLOADS, Workload, random_episodes

TURNS, WARM_UP, CPU = 3, 15, torch.device("cpu")
READ_TASK = """
import sys, time, workloads
from rrl.config.arguments import parse
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.data.sources import load_dataset
env = check(Composer().compose(parse(sys.argv[1:]))).env
seconds, megabytes = time.process_time(), workloads.peak_mb()
load_dataset(env.dataset, None, env)
print([time.process_time() - seconds, workloads.peak_mb() - megabytes])
"""
# (workload, penalty): updates that take a few seconds
UPDATES = {("R", "exact"): 55, ("R", "sampled"): 150, ("M", "sampled"): 200, ("D", "exact"): 250}


def write_hdf5(path: Path, work: Workload, episodes: int = EPISODES, successors: bool = True) -> Path:
    frames, actions, rewards = random_episodes(work, episodes)
    with h5py.File(path, "w") as file:
        columns = {"observations": frames[:, :-1], "actions": actions, "rewards": rewards}
        for name, column in (columns | ({"next_observations": frames[:, 1:]} if successors else {})).items():
            file[name] = column.reshape(-1, *column.shape[2:])
        file["terminals"] = np.zeros(rewards.size, dtype=bool)
        file["timeouts"] = np.tile(np.arange(LENGTH) == LENGTH - 1, episodes)
    return path


def write_minari(path: Path, work: Workload, episodes: int) -> Path:
    observations = gym.spaces.Box(-np.inf, np.inf, (work.observation,), np.float64)
    storage = MinariStorage.new(path, observations, gym.spaces.Box(-1, 1, (work.action,)))
    ends = {"terminations": np.zeros(LENGTH, dtype=bool), "truncations": np.arange(LENGTH) == LENGTH - 1}
    storage.update_episodes(
        EpisodeBuffer(observations=frames.astype(np.float64), actions=actions, rewards=rewards, **ends)
        for frames, actions, rewards in zip(*random_episodes(work, episodes), strict=True)
    )
    storage.update_metadata({"dataset_id": "random-v0", "minari_version": minari.__version__})
    return path


def settings(data: Path, name: str, penalty: str) -> list[str]:
    """LayerNorm, differences and imitation are on."""
    work = WORKLOADS[name]
    memory = ["model.hidden_size=128"] if work.memory else ["model=mlp", "model.num_layers=0", "model.differences=true"]
    batch = [f"train.batch_size={work.rows}", f"train.seq_len={work.steps}", "train.burn_in=0"]
    return [
        f"env.dataset={data}",
        *memory,
        f"model.head_sizes={work.head}",
        *batch,
        f"algo.penalty={penalty}",
        "algo.num_repeat_actions=10",  # as the peers have it
        "eval.episodes=0",
    ]


def rate(data: Path, name: str, penalty: str, *overrides: str) -> dict[str, Any]:
    """Supervised steps a second. A window that hangs over an episode's end is partly padding, which is not counted."""
    work = WORKLOADS[name]
    result = train(*settings(data, name, penalty), f"train.steps={UPDATES[name, penalty]}", *overrides)
    first = train(*settings(data, name, penalty), *overrides, f"train.steps={WARM_UP}")  # left out, as for the peers
    updates = (result["steps"] - WARM_UP) / (result["update_seconds"] - first["update_seconds"])
    return result | {"updates": updates, "rate": updates * work.rows * work.steps * LENGTH / (LENGTH + work.steps - 1)}


def update_flops(arguments: list[str]) -> int:
    """In matrix products. Without oneDNN the LSTM's are visible to the counter."""
    with (
        tempfile.TemporaryDirectory() as out,
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        FlopCounterMode(display=False) as counter,
    ):
        rrl.train([*arguments, "train.steps=1", "train.precision=float32", "device=cpu", f"out={out}"])
    return counter.get_total_flops()


def beside_peers(scratch: Path) -> None:
    """Each row has one precision for both sides, and the peer's fastest set-up at that precision."""
    precisions = {"float32": ["float32"]} | ({"bfloat16": ["onednn", "bfloat16"]} if has_bfloat16(CPU) else {})
    print("| Workload | Precision | rrl | The fastest peer | Ratio | Peak MB: rrl, peer | Share of the peak rate |")
    for name, precision in product("RDM", precisions):
        data, penalties = write_hdf5(scratch / "data.hdf5", WORKLOADS[name]), [p for w, p in UPDATES if w == name]
        setups = [(library, "--precision", it) for library in ("torchrl", "d3rlpy") for it in precisions[precision]]
        setups += [("torchrl", "--precision", precision, "--compile")]
        best = max(setups, key=lambda setup: peer(setup[0], name, *setup[1:])["rate"])
        runs = {penalty: partial(rate, data, name, penalty, f"train.precision={precision}") for penalty in penalties}
        turns = [{"peer": peer(best[0], name, *best[1:])} | {it: runs[it]() for it in runs} for _ in range(TURNS)]
        for penalty in penalties:
            ours, theirs = ([turn[key] for turn in turns] for key in (penalty, "peer"))
            flops = update_flops(settings(data, name, penalty)) * median(run["updates"] for run in ours)
            cells = [
                f"{name}, {penalty}" + " (the peer's is exact)" * (penalty == "sampled"),
                precision,
                f"{median(run['rate'] for run in ours):,.0f}",
                f"{median(run['rate'] for run in theirs):,.0f} ({' '.join(best)})",
                spread([a["rate"] / b["rate"] for a, b in zip(ours, theirs, strict=True)]),
                ", ".join(str(max(run["peak_mb"] for run in side)) for side in (ours, theirs)),
                f"{flops / peak_flops(precision):.0%} of {peak_flops(precision) / 1e9:.0f} GFLOP/s",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def alone(scratch: Path) -> None:
    data = write_hdf5(scratch / "data.hdf5", WORKLOADS["R"])
    for penalty in ("sampled", "exact"):
        show(penalty=penalty, transitions_per_s=round(rate(data, "R", penalty)["rate"]))


def startup(scratch: Path) -> None:
    for name, write in [("data.hdf5", write_hdf5), ("minari", write_minari)]:
        data = write(scratch / name, WORKLOADS["R"], 1000)
        result = train(f"env.dataset={data}", "train.steps=1", "env.id=HalfCheetah-v5", "eval.episodes=0")
        show(data=name, **{key: result[key] for key in ("process_seconds", "peak_mb")})


def scale(scratch: Path) -> None:
    for episodes in (10, 1000, 10_000):
        data = write_hdf5(scratch / f"{episodes}.hdf5", WORKLOADS["R"], episodes, successors=False)
        result = rate(data, "R", "sampled")
        figures = {"arrays_mb": data.stat().st_size >> 20, "peak_mb": result["peak_mb"]}
        show(steps=episodes * LENGTH, update_ms=round(1000 / result["updates"], 1), **figures)
    data = write_hdf5(scratch / "data.hdf5", WORKLOADS["D"])
    for model in ("lstm", "gru", "mingru"):
        for steps in (100, 1000):
            sizes = ["model.hidden_size=32", "train.batch_size=8", f"train.seq_len={steps}", "train.burn_in=0"]
            result = train(f"env.dataset={data}", f"model={model}", *sizes, f"train.steps={30_000 // steps}")
            show(model=model, seq_len=steps, update_ms=round(1000 * result["update_seconds"] / result["steps"], 1))


def tables(scratch: Path) -> None:
    """Of Pendulum's shape, where the ids and times weigh most, and of HalfCheetah's. Episodes are interleaved."""
    for name in ("pendulum", "R"):
        base = 0
        for episodes, suffix in [(1, "csv"), *((10_000, suffix) for suffix in ("csv", "parquet", "npz"))]:
            frames, actions, rewards = (
                part.swapaxes(0, 1)[:LENGTH] for part in random_episodes(WORKLOADS[name], episodes)
            )
            steps, ids = np.indices(rewards.shape)
            columns = {f"obs_{i}": frames[..., i] for i in range(frames.shape[-1])}
            columns |= {f"action_{i}": actions[..., i] for i in range(actions.shape[-1])}
            columns = {
                key: part.ravel()
                for key, part in (columns | {"reward": rewards, "episode": ids, "step": steps}).items()
            }
            table, path = pa.table(columns), scratch / f"log.{suffix}"
            if suffix == "npz":
                np.savez(path, **columns)
            else:
                (arrow_csv.write_csv if suffix == "csv" else parquet.write_table)(table, path)
            result = train(f"env.dataset={path}", "train.steps=1", "eval.episodes=0")
            base = base or result["peak_mb"]
            figures = {
                "seconds": result["process_seconds"],
                "cpu_seconds": result["cpu_seconds"],
                "above_start_mb": result["peak_mb"] - base,
            }
            show(
                shape=name,
                rows=len(table),
                format=suffix,
                file_mb=path.stat().st_size >> 20,
                arrays_mb=table.nbytes >> 20,
                **figures,
            )
            path.unlink()


def plant_logs(scratch: Path) -> None:
    """Reads one and ten years of the building's log with its task file, each in a new process. Costs omit start-up."""
    task = shutil.copy(Path(__file__).parents[1] / "examples" / "building.yaml", scratch)
    for form in ("wide", "long"):
        costs = []
        for years in (1, 10):
            rows = list(building.historian_rows(years * building.STEPS_IN_YEAR, 0, operators=True))
            with (scratch / "historian.csv").open("w", newline="") as file:
                tags = list(enumerate(building.HEADER))[1:]
                long = ([row[0], tag, row[column]] for row in rows for column, tag in tags)
                table = (
                    chain([building.HEADER], rows) if form == "wide" else chain([("Timestamp", "Tag", "Value")], long)
                )
                csv.writer(file).writerows(table)
            keys = ["env.columns.tag=Tag", "env.columns.value=Value"] * (form == "long")
            command = [sys.executable, "-c", READ_TASK, f"env={task}", *keys]
            runs = [subprocess.run(command, cwd=SCRIPTS, capture_output=True, check=True) for _ in range(TURNS)]
            costs.append(np.median([json.loads(run.stdout) for run in runs], 0))
            show(form=form, years=years, seconds=round(costs[-1][0], 2), above_start_mb=costs[-1][1])
        show(
            form=form, time_ratio=round(costs[1][0] / costs[0][0], 1), memory_ratio=round(costs[1][1] / costs[0][1], 1)
        )


def gpu(scratch: Path) -> None:
    low, graph = "train.precision=bfloat16", "train.cuda_graph=true"
    for name, penalty in UPDATES:
        data = write_hdf5(scratch / "data.hdf5", WORKLOADS[name])
        for options in ([], [low], [graph], [low, graph], [low, graph, "train.stream=true"]):
            result = rate(data, name, penalty, "device=cuda", "train.steps=2000", *options)
            # The host runs ahead of a GPU, so only the whole loop's time counts.
            real = result["rate"] * result["update_seconds"] / result["seconds"]
            show(workload=name, penalty=penalty, options=options, transitions_per_s=round(real))
    for device in ("cpu", "cuda"):
        result = train("env=dmsd", "algo=model_based", f"device={device}")
        show(
            workload="dmsd, model_based", device=device, seconds=result["process_seconds"], score=result["return_mean"]
        )


if __name__ == "__main__":
    commands = {"peers": beside_peers, "rate": alone, "startup": startup, "scale": scale, "tables": tables, "gpu": gpu}
    commands["plant"] = plant_logs
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=commands)
    with tempfile.TemporaryDirectory() as folder:
        commands[parser.parse_args().what](Path(folder))
