"""Groups the runs that differ only by their seed, and estimates each group's metrics with a bootstrap interval.

Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import json
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rrl.commands.report.runs import Run
from rrl.config.schema import ADDED_DEFAULTS

RESAMPLES = 2_000
TASK_KEYS = ("env.dataset", "env.id")
# These settings say where a run was made and how it was monitored. They do not split groups.
IGNORED_KEYS = (
    *("seed", "out", "device", "logger.", "env.vectorization", "env.observe_sets.", "model.state_shape"),
    *("train.threads", "train.log_every", "train.checkpoint_every", "train.trace", "train.cuda_graph", "train.stream"),
    *("eval.every", "eval.num_envs", "plugins", "train.memory_steps"),
)
# These settings change the defaults of others, so they are preferred for naming a group.
MAIN_KEYS = (
    *TASK_KEYS,
    "algo.name",
    "model.name",
    "env.observe",
    *(key for key in ADDED_DEFAULTS if key.startswith("env.corrupt.")),
    "train.seq_len",
    "train.env_steps",
    "code",
    "evaluation",
)
MAX_POINTS = 60  # on a curve
LONG_NUMBER = re.compile(r"-?\d+\.\d{9,}(e-?\d+)?")


class Estimate(NamedTuple):
    value: float
    low: float | None  # one run has no interval
    high: float | None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half of the last axis. With three values or fewer, it is the plain mean."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_iqm(values: ArrayLike) -> Estimate:
    """The interquartile mean of `[N]` values, with its 95% bootstrap interval. The interval is deterministic."""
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

    def values(self, metric: str) -> list[float]:
        """The metric of each finished run. Unfinished runs have trained for less time, so they are left out."""
        return [run.metrics[metric] for run in self.runs if run.finished and metric in run.metrics]

    def estimate(self, metric: str) -> Estimate | None:
        """If each run's metric is itself an estimate, the interval covers the runs' own intervals too."""
        if not (values := self.values(metric)):
            return None
        value, low, high = found = bootstrap_iqm(values)
        if not (own := [run.intervals[metric] for run in self.runs if run.finished and metric in run.intervals]):
            return found
        lowest, highest = interquartile_mean(np.array(own).T).tolist()
        return Estimate(
            value, min(lowest, value if low is None else low), max(highest, value if high is None else high)
        )

    @property
    def warned(self) -> bool:
        return any(run.warnings for run in self.runs)

    def curve(self, metric: str) -> dict[int, Estimate]:
        """Estimates at the steps that all finished runs logged. If none has finished, all runs are used."""
        runs = [run for run in self.runs if run.finished] or self.runs
        curves = [run.curves[metric] for run in runs if run.curves.get(metric)]
        steps = sorted(set.intersection(*map(set, curves))) if curves else []
        kept = steps[:: -(1 + len(steps) // MAX_POINTS)][::-1]  # counted from the end, to keep the last step
        return {step: bootstrap_iqm([curve[step] for curve in curves]) for step in kept}

    @property
    def data_return(self) -> float | None:
        return self.runs[0].metrics.get("data_return")

    @property
    def task(self) -> str:
        """The data set and the environment. Returns are comparable only within one task."""
        settings = self.runs[0].settings
        names = [as_text(settings[key]) for key in TASK_KEYS if settings.get(key)]
        kwargs = [(key.split(".")[-1], value) for key, value in settings.items() if key.startswith("env.kwargs.")]
        return ", ".join(names + [f"{key}={as_text(value)}" for key, value in kwargs])


@dataclass
class Comparison:
    runs: list[Run]
    groups: list[Group]
    keys: list[str]  # every setting that differs
    naming: list[str]  # those that the user changed, and enough to tell the groups apart
    short: dict[str, str]  # maps a path to its file name, where that name is unique

    def names(self, group: Group) -> list[str]:
        """The group's values for the keys in `naming`, with long numbers and paths shortened."""
        texts = (group.settings[key] for key in self.naming)
        return [f"{float(it):.4g}" if LONG_NUMBER.fullmatch(it) else self.short.get(it, it) for it in texts]

    def label(self, group: Group, omit: Container[str] = ()) -> str:
        """A feature that is off goes unnamed, unless nothing else is left."""
        named = {key: it for key, it in zip(self.naming, self.names(group), strict=True) if it and key not in omit}
        used = {key: it for key, it in named.items() if key not in ADDED_DEFAULTS or it != as_text(ADDED_DEFAULTS[key])}
        return ", ".join(f"{heading(key)}={name}" for key, name in (used or named).items()) or "all runs"

    def short_task(self, group: Group) -> str:
        settings = group.runs[0].settings
        return PurePath(as_text(settings.get("env.dataset") or settings.get("env.id"))).name


def heading(key: str) -> str:
    return key.removesuffix(".name")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def group_runs(runs: list[Run]) -> Comparison:
    _unify_dataset_names(runs)
    trained = [run for run in runs if run.trained]
    every = dict.fromkeys([*MAIN_KEYS, *(key for run in trained for key in run.settings)])
    keys = [key for key in every if not key.startswith(IGNORED_KEYS) and len({_text(run, key) for run in trained}) > 1]
    groups: dict[tuple[str, ...], Group] = {}
    for run in trained:
        texts = {key: _text(run, key) for key in keys}
        groups.setdefault(tuple(texts.values()), Group(texts)).runs.append(run)
    for run in runs:  # a job that failed before training is counted in a group, if exactly one matches it
        failed_early = run.settings and not run.trained
        if failed_early and len(matches := [it for it in groups.values() if _would_join(run, it.runs[0])]) == 1:
            matches[0].runs.append(run)

    def distinct(keys: list[str]) -> int:
        return len({tuple(group.settings[key] for key in keys) for group in groups.values()})

    naming: list[str] = []
    for key in keys:
        if distinct([*naming, key]) > distinct(naming):
            naming.append(key)
    # What the user changed is shown too. Runs of earlier releases did not record it, so it is also inferred: a key
    # that differs where the main keys agree cannot be a default.
    changed = {key for run in trained for key in run.changed}
    seen: dict[tuple[str, ...], dict[str, str]] = {}
    for group in groups.values():
        first = seen.setdefault(tuple(group.settings.get(key, "") for key in MAIN_KEYS), group.settings)
        changed |= {key for key in keys if first[key] != group.settings[key]}
    naming = [key for key in keys if key in naming or key in changed]
    ordered = sorted(groups.values(), key=lambda group: [_numbers_first(group.settings[key]) for key in naming])
    return Comparison(runs, ordered, keys, naming, _short_paths(ordered))


def _unify_dataset_names(runs: list[Run]) -> None:
    """Gives copies of a data set one name, since runs from two machines may have it under different paths."""
    names: dict[str, Any] = {}
    for run in runs:
        if checksum := run.settings.get("dataset.sha256"):
            run.settings["env.dataset"] = names.setdefault(checksum, run.settings.get("env.dataset"))


def _text(run: Run, key: str) -> str:
    """A missing key counts as null, because runs from earlier releases lack the newer keys."""
    return "" if run.settings.get(key) is None else as_text(run.settings[key])


def _would_join(failed: Run, member: Run) -> bool:
    chosen = {key: text for key in failed.settings if (text := _text(failed, key)) and not key.startswith(IGNORED_KEYS)}
    # Training makes paths absolute, so the failed job's path may be only the end of the member's.
    return all(_text(member, key) == text or _text(member, key).endswith(f"/{text}") for key, text in chosen.items())


def _numbers_first(text: str) -> tuple[int, float, str]:
    try:
        return 0, float(text), ""
    except ValueError:
        return 1, 0, text


def _short_paths(groups: list[Group]) -> dict[str, str]:
    paths = defaultdict(set)
    for text in (text for group in groups for text in group.settings.values() if PurePath(text).is_absolute()):
        paths[PurePath(text).name].add(text)
    return {text: name for name, texts in paths.items() if len(texts) == 1 for text in texts}
