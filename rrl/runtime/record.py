"""What is known of a run: its task, how far it has come, and the `result.json` made of the two."""

import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import distributions
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from rrl import ranks
from rrl.data.episodes import ScoreScale
from rrl.data.replay import Replay
from rrl.runtime.collector import Collector
from rrl.runtime.rollout import summarise
from rrl.types import Batch, Scales, Spec


@dataclass
class Task:
    """What a run learns from and is judged on."""

    spec: Spec
    scales: Scales
    device: torch.device
    envs: Sequence[gym.Env]  # empty when evaluation is off
    env_id: str | None
    replay: Replay | None = None  # of the logged data
    heldout: Replay | None = None  # the part of it that is not learned from
    dataset: dict[str, Any] | None = None  # as in result.json
    collector: Collector | None = None  # in an online run
    score_scale: ScoreScale | None = None
    precision: str = "float32"

    @property
    def data_return(self) -> float | None:
        return self.dataset["return_mean"] if self.dataset else None

    def sample(self, rows: int) -> Batch:
        if not self.collector:
            assert self.replay
            return self.replay.sample(rows)
        ring, share = self.collector.ring, self.collector.config.data_share or 0
        if not self.replay:
            return ring.sample(rows)
        if not ring.seq_len:  # in one batch, the source with the longer episodes would have nearly all the steps
            return (self.replay if torch.rand(()) < share else ring).sample(rows)
        fresh = math.ceil(rows * (1 - share))
        parts = [source.sample(count) for source, count in ((ring, fresh), (self.replay, rows - fresh)) if count]
        return Batch.combine(lambda *tensors: torch.cat(tensors), *parts)


@dataclass
class Progress:
    """The loop's own part of a checkpoint."""

    step: int = 0
    pending: int = 0  # updates since the last logged row
    sums: dict[str, Tensor] = field(default_factory=dict)  # of their metrics, kept on the device
    evaluated_step: int | None = None
    returns: list[float] = field(default_factory=list)  # of that evaluation
    heldout: dict[str, float] = field(default_factory=dict)  # and its errors on held-out steps
    best_step: int | None = None
    best_return: float | None = None
    seconds: float = 0.0
    update_seconds: float = 0.0  # without evaluation and saving


def describe(task: Task, progress: Progress) -> dict[str, Any]:
    """A return is given only where it is that of the present weights."""
    returns = progress.returns if progress.evaluated_step == progress.step else []
    return {
        "status": "running",
        "error": None,
        "steps": progress.step,
        "env_steps": task.collector.steps if task.collector else None,
        **summarise(returns, task.score_scale),
        "score_scale": task.score_scale._asdict() if task.score_scale else None,
        "episodes": len(returns),
        "heldout": progress.heldout if progress.heldout and progress.evaluated_step == progress.step else None,
        "fqe": None,
        "env_id": task.env_id,
        "best": {"step": progress.best_step, "return_mean": progress.best_return},
        "dataset": task.dataset,
        "seconds": round(progress.seconds, 3),
        "update_seconds": round(progress.update_seconds, 3),
        "device": str(task.device),
        "precision": task.precision,
        "threads": torch.get_num_threads(),
        "ranks": ranks.count(),
        "versions": _versions(),
    }


@cache
def _versions() -> dict[str, str]:
    names = ("rrl", "torch", "numpy", "gymnasium", "minari", "mujoco")
    installed = {name: found.version for name in names for found in distributions(name=name)}
    return {"python": platform.python_version(), **installed}
