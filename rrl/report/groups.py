"""Groups the runs that differ only by their seed, and estimates each group's figures with a bootstrap interval.

Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rrl.report.runs import Run

RESAMPLES = 2_000
# These say where a run was made and how it was watched, not what it learned.
INCIDENTAL = (
    *("seed", "out", "device", "logger.", "env.vectorization", "env.observe_sets.", "model.state_shape"),
    *("train.threads", "train.log_every", "train.checkpoint_every", "train.cuda_graph", "train.stream"),
    *("eval.every", "eval.num_envs", "plugins"),
)
# These bring other values along, so they come first to name a group.
LEADING = ("env.dataset", "env.id", "algo.name", "model.name", "env.observe", "train.seq_len", "train.env_steps")
MAX_POINTS = 60  # of a curve


class Estimate(NamedTuple):
    value: float
    low: float | None  # one run has no interval
    high: float | None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without its lowest and highest quarters. Of three values or fewer, it is the mean."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_iqm(values: ArrayLike) -> Estimate:
    """Of `[N]` values, with the middle 95% of its resamples. The same values always give the same interval."""
    ordered = np.sort(np.asarray(values, dtype=float))
    value = float(interquartile_mean(ordered))
    if len(ordered) == 1:
        return Estimate(value, None, None)
    resamples = np.random.default_rng(0).choice(ordered, (RESAMPLES, len(ordered)))
    return Estimate(value, *np.percentile(interquartile_mean(resamples), [2.5, 97.5]).tolist())


@dataclass
class Group:
    settings: dict[str, str]  # those that differ among the groups
    runs: list[Run] = field(default_factory=list)

    def values(self, figure: str) -> list[float]:
        """An unfinished run has not had the same training, so it counts in no figure."""
        return [run.figures[figure] for run in self.runs if run.finished and figure in run.figures]

    def estimate(self, figure: str) -> Estimate | None:
        return bootstrap_iqm(values) if (values := self.values(figure)) else None

    def curve(self, figure: str) -> dict[int, Estimate]:
        """At the steps that all finished runs have; while there are none, all that have begun."""
        runs = [run for run in self.runs if run.finished] or self.runs
        curves = [run.curves[figure] for run in runs if run.curves.get(figure)]
        steps = sorted(set.intersection(*map(set, curves))) if curves else []
        kept = steps[:: -(1 + len(steps) // MAX_POINTS)][::-1]  # always with the last
        return {step: bootstrap_iqm([curve[step] for curve in curves]) for step in kept}

    @property
    def data_return(self) -> float | None:
        return self.runs[0].figures.get("data_return")

    @property
    def task(self) -> str:
        """Returns are comparable only within one."""
        settings = self.runs[0].settings
        names = [as_text(settings[key]) for key in ("env.dataset", "env.id") if settings.get(key)]
        options = [
            f"{key.split('.')[-1]}={as_text(it)}" for key, it in settings.items() if key.startswith("env.kwargs.")
        ]
        return ", ".join(names + options)


@dataclass
class Comparison:
    runs: list[Run]
    groups: list[Group]
    keys: list[str]  # every setting that differs
    naming: list[str]  # enough of them to tell the groups apart
    short: dict[str, str]  # by path, its end where that is unique

    def names(self, group: Group) -> list[str]:
        """The group's values of `naming`, for a person to read."""
        texts = (group.settings[key] for key in self.naming)
        return [f"{float(it):.4g}" if _LONG_NUMBER.fullmatch(it) else self.short.get(it, it) for it in texts]

    def label(self, group: Group) -> str:
        pairs = zip(self.naming, self.names(group), strict=True)
        return ", ".join(f"{heading(key)}={name}" for key, name in pairs if name) or "all runs"


_LONG_NUMBER = re.compile(r"-?\d+\.\d{9,}(e-?\d+)?")


def heading(key: str) -> str:
    return key.removesuffix(".name")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def group_runs(runs: list[Run]) -> Comparison:
    runs = _one_name_for_copies(runs)
    trained = [run for run in runs if run.trained]
    every = dict.fromkeys([*LEADING, *(key for run in trained for key in run.settings)])
    keys = [key for key in every if not key.startswith(INCIDENTAL) and len({_text(run, key) for run in trained}) > 1]
    groups: dict[tuple[str, ...], Group] = {}
    for run in trained:
        texts = {key: _text(run, key) for key in keys}
        groups.setdefault(tuple(texts.values()), Group(texts)).runs.append(run)
    for run in runs:  # a job that failed early still counts against the one group that it would have joined
        early = run.settings and not run.trained
        if early and len(fitting := [group for group in groups.values() if _would_join(run, group.runs[0])]) == 1:
            fitting[0].runs.append(run)

    naming: list[str] = []
    for key in keys:
        if _distinct(groups, [*naming, key]) > _distinct(groups, naming):
            naming.append(key)
    ordered = sorted(groups.values(), key=lambda group: [_order(group.settings[key]) for key in naming])
    return Comparison(runs, ordered, keys, naming, _short_paths(ordered))


def _one_name_for_copies(runs: list[Run]) -> list[Run]:
    """Runs from two machines have the same data under two paths."""
    names: dict[str, Any] = {}

    def renamed(run: Run) -> Run:
        name = names.setdefault(run.settings["dataset.sha256"], run.settings.get("env.dataset"))
        return replace(run, settings=run.settings | {"env.dataset": name})

    return [renamed(run) if "dataset.sha256" in run.settings else run for run in runs]


def _text(run: Run, key: str) -> str:
    """A key that a run lacks, as one of an earlier release does, is null in it."""
    return "" if run.settings.get(key) is None else as_text(run.settings[key])


def _would_join(failed: Run, member: Run) -> bool:
    chosen = [key for key in failed.settings if _text(failed, key) and not key.startswith(INCIDENTAL)]
    # Training makes a path absolute.
    return all(
        _text(member, key) == _text(failed, key) or _text(member, key).endswith(f"/{_text(failed, key)}")
        for key in chosen
    )


def _distinct(groups: dict[tuple[str, ...], Group], keys: list[str]) -> int:
    return len({tuple(group.settings[key] for key in keys) for group in groups.values()})


def _order(text: str) -> tuple[int, float, str]:
    try:
        return 0, float(text), ""
    except ValueError:
        return 1, 0, text


def _short_paths(groups: list[Group]) -> dict[str, str]:
    paths = defaultdict(set)
    for text in (text for group in groups for text in group.settings.values() if PurePath(text).is_absolute()):
        paths[PurePath(text).name].add(text)
    return {text: name for name, texts in paths.items() if len(texts) == 1 for text in texts}
