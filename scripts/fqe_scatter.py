"""Fitted Q evaluation against rollouts, for policies from bad to good: those of a run as it learns.

python scripts/fqe_scatter.py pendulum|halfcheetah PICTURE.png [SEED]
"""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
from matplotlib.figure import Figure

from harness import show
from rrl.cli import main

# The settings, and for each model the updates after which its policy is judged.
TASKS = {
    "pendulum": (
        ["env=pendulum-mixed", "env.observe=positions", "eval.episodes=100", "algo.actor_lr=1e-3"],
        {"lstm": [1, 100, 200, 300, 400, 600, 900, 2500], "mlp": [1000]},
    ),
    "halfcheetah": (
        ["env=halfcheetah-medium-local", "eval.episodes=10", "algo.actor_lr=3e-4", "algo.gamma=0.99"],
        {"lstm": [100, 1000, 1300, 1600, 2000, 4000]},
    ),
}


def rrl(*arguments: str) -> str:
    with redirect_stdout(StringIO()) as out:
        if status := main([*arguments, "device=cpu"]):
            sys.exit(status)
    return out.getvalue()


def judge(run: str) -> dict:
    began = time.process_time()
    fitted = json.loads(rrl("eval", run, "eval.method=fqe", "json=true"))
    return fitted | {
        "seconds": round(time.process_time() - began),
        "played": json.loads(rrl("eval", run, "json=true"))["return_mean"],
    }


if __name__ == "__main__":
    (settings, stages), found = TASKS[sys.argv[1]], []
    settings = [*settings, "train.threads=1", "eval.num_envs=100", "algo.average_policy=false"]
    settings.append(f"seed={sys.argv[3] if sys.argv[3:] else 0}")
    for model, updates in stages.items():
        with tempfile.TemporaryDirectory() as folder:
            for steps in updates:
                start = ["train", *settings, f"model={model}", f"out={folder}"]
                rrl(*(start if steps == updates[0] else ["resume", f"run={folder}"]), f"train.steps={steps}")
                found.append(judge(f"run={folder}"))
                show(model=model, steps=steps, **found[-1] | {"history": np.round(found[-1]["history"][3::4]).tolist()})
    played, value, interval = (np.array([it[key] for it in found]) for key in ("played", "value", "value_interval"))
    correlation = np.corrcoef(played.argsort().argsort(), value.argsort().argsort())[0, 1]
    show(rank_correlation=correlation)

    figure = Figure(figsize=(4.6, 3.6), layout="constrained")
    axes, warned = figure.subplots(), np.array([bool(it["warnings"]) for it in found])
    for label, marker, chosen in (("no warning", "o", ~warned), ("with a warning", "x", warned)):
        if chosen.any():
            axes.errorbar(played[chosen], value[chosen], (interval[:, 1] - value)[chosen], fmt=marker, label=label)
    axes.axhline(np.mean([it["behavior_value"] for it in found]), color="grey", linestyle=":", label="the behaviour")
    axes.set(
        title=f"{sys.argv[1]}: rank correlation {correlation:.2f}",
        xlabel="Return in the simulator",
        ylabel="Discounted value by FQE",
    )
    axes.legend()
    figure.savefig(sys.argv[2], dpi=100)
