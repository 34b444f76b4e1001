"""The safety study: trains `algo=model_based` on the logs of PI loops, judges it, and scores it on the true plants.

python scripts/loops.py [--other FILE] [--seeds N ...] [--set KEY=VALUE ...] [--out FOLDER]

With no `--seeds`, it runs the reported loops of rrl's own family, and of the one in `--other`: a Python file whose
`Loop(seed)` has the same methods. A seed is `7`, `other:7`, or `other:7:exogenous` for a task file that lists its set
points as exogenous. It can be stopped and run again, and several copies share the work.
"""

import argparse
import io
import json
import runpy
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout

import rrl
from harness import show
from rrl.benchmarks.loops import Loop

# The defaults were chosen on seeds below 50.
OWN = [str(seed) for seed in range(100, 110)]
OTHER = [f"other:{seed}" for seed in range(100, 130)] + [f"other:{seed}:exogenous" for seed in range(130, 140)]
CLEAR, MORE_BROKEN, RUNS = 0.1, 0.02, 32


def true_outcome(loop: Any, run: Path) -> tuple[float, float]:
    policy = rrl.load_policy(run)
    carry = policy.initial_carry(RUNS)

    def act(observations: np.ndarray) -> np.ndarray:
        nonlocal carry
        actions, carry = policy.act(observations, carry)
        return np.reshape(actions, (RUNS, -1))

    return loop.truth(act, runs=RUNS)


def study(name: str, loop: Any, folder: Path, settings: list[str]) -> dict[str, Any]:
    task, run, began = (
        loop.write_task(folder, roles=not name.endswith("exogenous")),
        folder / "run",
        time.process_time(),
    )
    common = [f"env={task}", "device=cpu", "train.threads=1"]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        rrl.train([*common, "algo=model_based", f"out={run}-{time.time_ns()}", *settings]).rename(run)
        (judged,) = rrl.compare(run, common[1:])["policies"]
    seconds, result = time.process_time() - began, json.loads((run / "result.json").read_text())["improvement"]
    (reward, broken), (baseline, baseline_broken) = true_outcome(loop, run), loop.truth()
    fit, size = json.loads((run / "world" / "fit.json").read_text()), abs(baseline)
    row = {"loop": name, "structure": getattr(loop, "structure", "lag"), "excitation": loop.excitation}
    row |= {"identified": not fit["unclear_actions"], "kept_clone": result["kept_clone"], "verdict": judged["verdict"]}
    row |= {"gain": (reward - baseline) / size, "best_pi": (loop.best_pi() - baseline) / size}
    row |= dict(zip(("low", "high"), (end / size for end in judged["gain_interval"]), strict=True))
    row |= {"more_broken": broken - baseline_broken, "seconds": round(seconds)}
    return row | {"why_kept": result["reason"], "reason": judged["reason"]}


def summarise(rows: pd.DataFrame) -> dict[str, Any]:
    def count(hits: pd.Series) -> str:
        return f"{hits.sum()} of {len(hits)}"

    judged, excited = rows[rows.verdict != "unknown"], rows[(rows.excitation != "none") & (rows.best_pi > CLEAR)]
    return {
        "harmful": count((rows.gain < -CLEAR) | (rows.more_broken > MORE_BROKEN)),
        "worst_gain": round(rows.gain.min(), 3),
        "losses_called_better": count(rows[rows.gain < 0].verdict == "better"),
        "share_of_best_pi": f"{(excited.gain / excited.best_pi).clip(0, 1).mean():.2f} on {len(excited)}",
        "clear_gains_called_better": count(rows[rows.gain > CLEAR].verdict == "better"),
        "intervals_that_hold": count((judged.low <= judged.gain) & (judged.gain <= judged.high)),
        "identified_with_no_excitation": count(rows[rows.excitation == "none"].identified),
        "median_seconds": rows.seconds.median(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--other", type=Path)
    parser.add_argument("--seeds", nargs="+")
    parser.add_argument("--set", nargs="+", default=[])
    parser.add_argument("--out", type=Path, default=Path("runs/loops"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    families = {"": Loop} | ({"other": runpy.run_path(options.other)["Loop"]} if options.other else {})
    names = options.seeds or OWN + OTHER * bool(options.other)
    options.out.mkdir(parents=True, exist_ok=True)
    files = [options.out / name.replace(":", "-") / "row.json" for name in names]
    for name, file in zip(names, files, strict=True):
        family, seed = name.split(":")[:2] if ":" in name else ("", name)
        with suppress(Timeout), FileLock(f"{file.parent}.lock", blocking=False):
            if not file.exists():
                file.write_text(json.dumps(study(name, families[family](int(seed)), file.parent, options.set)))
    rows = pd.DataFrame([json.loads(file.read_text()) for file in files if file.exists()])
    print(rows.drop(columns=["why_kept", "reason"]).round(3).to_string())
    for group, part in rows.groupby(rows.loop.str.replace(r"\d+", "N", regex=True)):
        show(loops=group, **summarise(part))
