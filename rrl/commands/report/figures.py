"""Draws a report's figures, for its page and as PDF files. Call everything here under `STYLE`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rrl.commands.report.aggregate import Aggregate, profile, stratified_bootstrap
from rrl.commands.report.groups import TASK_KEYS, Comparison, Estimate, Group
from rrl.commands.report.html import COLORS
from rrl.commands.report.runs import CURVES
from rrl.commands.report.text import ESTIMATED, format_number, printable

GREY = "#a0a0a0"  # for the groups after the best len(COLORS)
THRESHOLDS = 101  # of a performance profile


class Chart(NamedTuple):
    name: str  # of its file
    title: str
    caption: str
    figure: Figure


def draw_charts(comparison: Comparison, overall: Aggregate | None) -> list[Chart]:
    tasks = defaultdict(list)
    for group in comparison.groups:
        tasks[group.task, group.data_return].append(group)
    own = (_task_chart(f"task-{at}", comparison, groups) for at, groups in enumerate(tasks.values(), 1))
    return [*(_aggregate_charts(overall) if overall and overall.iqm else ()), *filter(None, own)]


def _aggregate_charts(overall: Aggregate) -> Iterator[Chart]:
    intervals = "Intervals are 95%, from a bootstrap of the runs within each task."
    yield Chart(
        "aggregate", "Over all tasks", intervals, _intervals(overall.iqm, "interquartile mean of the normalised scores")
    )
    every = np.concatenate([runs for scores in overall.scores.values() for runs in scores])
    margin, axes = 0.02 * np.ptp(every) + 0.01, (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
    thresholds = np.linspace(every.min() - margin, every.max() + margin, THRESHOLDS)
    for color, (method, scores) in zip(COLORS, overall.scores.items(), strict=False):
        share, low, high = stratified_bootstrap(partial(profile, thresholds=thresholds), scores)
        axes.step(thresholds, share, where="post", color=color, label=printable(method))
        axes.fill_between(thresholds, low, high, step="post", color=color, alpha=0.15, linewidth=0)
    axes.set(xlabel="normalised score", ylabel="share of the runs above it")
    axes.legend()
    yield Chart("profiles", "Performance profiles", intervals, figure)
    if pairs := {f"{one}  over  {other}": it for (one, other), it in overall.improvement.items()}:
        (figure := _intervals(pairs, "probability of improvement")).axes[0].axvline(0.5, color="0.2", linestyle="--")
        yield Chart("improvement", "Probability of improvement", intervals, figure)


def _intervals(estimates: Mapping[str, Estimate], title: str) -> Figure:
    axes = (figure := Figure(figsize=(6, 0.9 + 0.3 * len(estimates)))).subplots()
    value, low, high = np.array(list(estimates.values()), float).T
    axes.hlines(rows := np.arange(len(value)), low, high, color=COLORS[0], alpha=0.3, linewidth=10)
    axes.plot(value, rows, "|", color=COLORS[0], markersize=14, markeredgewidth=3)
    axes.set(xlabel=title, yticks=rows, yticklabels=list(map(printable, estimates)), ylim=(len(value) - 0.5, -0.5))
    axes.grid(axis="x", color="0.9")
    return figure


def _task_chart(name: str, comparison: Comparison, groups: list[Group]) -> Chart | None:
    """The chart of one task's groups, sorted with the best first. None if there is nothing to draw."""
    logged = {name for group in groups for run in group.runs for name, curve in run.curves.items() if curve}
    drawn = next((name for name in CURVES if name in logged), "return_mean")
    estimated = "gain" if any(group.values("gain") for group in groups) else "fqe_value"
    was_played = "return_mean" in logged or any(group.values("return_mean") for group in groups)
    final, reference = ("return_mean", groups[0].data_return) if was_played else (estimated, None)
    labels = [(comparison.label(it, omit=TASK_KEYS) + _caveat(it, final), it) for it in groups]
    series = [Series(label, it.curve(drawn), it.estimate(final), it.values(final)) for label, it in labels]
    series.sort(key=lambda it: -it.final.value if it.final else math.inf)
    if not any(it.curve or it.final for it in series):
        return None
    caption = f"{CURVES[drawn]} (left), and the final result (right). Bands are 95% intervals, and dots are seeds."
    caption += "" if reference is None else f" The dashed line is the data's return, {format_number(reference)}."
    caption += f" All but the best {len(COLORS)} groups are grey." * (len(series) > len(COLORS))
    return Chart(name, groups[0].task, caption, draw_task(series, reference, ESTIMATED[final]))


def _caveat(group: Group, metric: str) -> str:
    if metric == "gain":
        return f" ({', '.join(sorted({run.verdict for run in group.runs if run.verdict}) or ['not judged'])})"
    return " (with a warning)" * (metric == "fqe_value" and group.warned)


class Series(NamedTuple):
    label: str
    curve: dict[int, Estimate]
    final: Estimate | None
    seeds: list[float]  # each seed's final value


def draw_task(series: Sequence[Series], reference: float | None, final_title: str) -> Figure:
    """Curves are on the left. On the right, each coloured series has a row that also serves as its legend."""
    figure = Figure(figsize=(12, 3.8))
    curves, finals = figure.subplots(1, 2, gridspec_kw={"left": 0.06, "right": 0.98, "top": 0.97, "wspace": 0.08})
    for row, (label, curve, final, seeds) in enumerate(series):
        color = COLORS[row] if row < len(COLORS) else GREY
        if curve:
            middle, low, high = np.array(list(curve.values()), float).T
            zorder = 2 + 1 / (row + 1)  # better groups are drawn on top
            curves.plot(list(curve), middle, "o-", color=color, markevery=[-1], zorder=zorder, gid=f"curve-{row}")
            curves.fill_between(list(curve), low, high, color=color, alpha=0.2, linewidth=0, gid=f"band-{row}")
        if row < len(COLORS):
            text = finals.text(0.01, row - 0.3, printable(label), color=color, transform=finals.get_yaxis_transform())
            text.set_bbox({"color": "white", "pad": 0})  # hides the lines behind the label
            finals.plot(seeds, [row] * len(seeds), ".", color=color)
            if final:
                finals.plot(final.value, row, "|", color=color, markersize=14, markeredgewidth=3)
                finals.hlines(row, *np.array(final[1:], float), color=color, alpha=0.2, linewidth=10)
    if reference is not None:
        curves.axhline(reference, color="0.2", linestyle="--", linewidth=1)
        finals.axvline(reference, color="0.2", linestyle="--", linewidth=1)
    curves.set(xlabel="updates", xlim=(0, None))
    finals.set(xlabel=final_title, yticks=[], ylim=(max(4, min(len(series), len(COLORS))) - 0.5, -0.8))
    for axes in (curves, finals):
        axes.grid(color="0.9")
    return figure
