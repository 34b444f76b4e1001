"""Compares methods over several tasks by their normalised scores, as Agarwal et al. 2021 propose."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from rrl.commands.report.groups import RESAMPLES, Comparison, Estimate, Group, interquartile_mean

Scores: TypeAlias = Sequence[np.ndarray]
"""A method's runs on each task, `[..., runs]`. Leading axes are resamples."""
TASK_PREFIXES = ("env.", "dataset.", "eval", "trained.")
MAX_PAIRED = 8  # methods; those with the best aggregate


class Table(NamedTuple):
    """Each group, by its method and its task."""

    methods: list[str]
    tasks: list[str]
    groups: dict[tuple[str, str], Group]
    distinct: list[str]  # of tasks that differ only in how they were evaluated, the one with the most episodes


class Aggregate(NamedTuple):
    tasks: list[str]  # those with a normalised score
    scores: dict[str, Scores]  # of the methods that ran on all of them, the best first
    iqm: dict[str, Estimate]
    improvement: dict[tuple[str, str], Estimate]  # the probability that the first method beats the second
    left_out: list[str]


def by_method_and_task(comparison: Comparison) -> Table:
    """The `env.*` and `eval.*` keys make the task, and the others the method."""
    of_task = [key for key in comparison.naming if key.startswith(TASK_PREFIXES) and key != "env.privileged"]
    of_method, groups = [key for key in comparison.naming if key not in of_task], {}
    evaluations = defaultdict[tuple[str, ...], dict[str, int]](dict)
    for group in comparison.groups:
        task = comparison.label(group, of_method) if of_task else comparison.short_task(group)
        groups[comparison.label(group, of_task), task] = group
        same = tuple(group.settings[key] for key in of_task if not key.startswith("eval"))
        is_scored = bool(group.values("normalized_score"))
        evaluations[same][task] = is_scored * (group.runs[0].settings.get("eval.episodes") or 1)
    methods, tasks = (list(dict.fromkeys(key[at] for key in groups)) for at in (0, 1))
    return Table(methods, tasks, groups, [max(it, key=it.__getitem__) for it in evaluations.values()])


def pooled_iqm(scores: Scores) -> np.ndarray:
    return interquartile_mean(np.concatenate(scores, -1))


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """`[..., thresholds]`: the share of the runs above each, as a mean over the tasks."""
    return np.mean([(runs[..., None] > thresholds).mean(-2) for runs in scores], 0)


def probability_of_improvement(ours: Scores, theirs: Scores) -> np.ndarray:
    """That a run beats one of the other method on the same task, as a mean over the tasks. A tie counts half."""
    signs = (np.sign(one[..., None] - other[..., None, :]) for one, other in zip(ours, theirs, strict=True))
    return np.mean([(1 + it.mean((-2, -1))) / 2 for it in signs], 0)


def stratified_bootstrap(statistic: Callable[..., np.ndarray], *methods: Scores) -> np.ndarray:
    """`[3, ...]`: the value and its 95% interval. Runs are drawn again within each task, with a fixed seed."""
    rng = np.random.default_rng(0)
    resampled = ([rng.choice(np.sort(runs), (RESAMPLES, len(runs))) for runs in scores] for scores in methods)
    return np.stack([statistic(*methods), *np.percentile(statistic(*resampled), [2.5, 97.5], axis=0)])


def aggregate(table: Table) -> Aggregate | None:
    """None unless several tasks or several methods have a normalised score."""
    found = defaultdict[str, dict[str, np.ndarray]](dict)
    for (method, task), group in table.groups.items():
        if task in table.distinct and (values := group.values("normalized_score")):
            found[method][task] = np.array(values)
    tasks = [task for task in table.tasks if any(task in it for it in found.values())]
    scores = {method: [it[task] for task in tasks] for method, it in found.items() if len(it) == len(tasks)}
    if sum(map(len, found.values())) < 2:
        return None

    def estimate(statistic: Callable[..., np.ndarray], *methods: str) -> Estimate:
        value, low, high = stratified_bootstrap(statistic, *(scores[it] for it in methods)).tolist()
        has_seeds = any(len(runs) > 1 for it in methods for runs in scores[it])
        return Estimate(value, low, high) if has_seeds else Estimate(value, None, None)

    iqm = {method: estimate(pooled_iqm, method) for method in scores}
    order = sorted(iqm, key=lambda method: -iqm[method].value)
    pairs = {pair: estimate(probability_of_improvement, *pair) for pair in combinations(order[:MAX_PAIRED], 2)}
    ranked: tuple[dict, dict] = {it: scores[it] for it in order}, {it: iqm[it] for it in order}
    return Aggregate(tasks, *ranked, pairs, [method for method in found if method not in scores])
