"""A comparison as one HTML page, with no script and nothing to fetch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

from rrl.commands.report.groups import TASK_KEYS, Comparison, Estimate, Group, as_text, heading
from rrl.commands.report.html import COLORS, STYLE, render, to_svg
from rrl.commands.report.runs import CURVES
from rrl.commands.report.text import (
    ESTIMATED,
    format_duration,
    format_number,
    notes,
    printable,
    summary_rows,
    unfinished_rows,
)

GREY = "#a0a0a0"  # for the groups after the best len(COLORS)


def render_page(comparison: Comparison, title: str) -> str:
    tasks = defaultdict(list)
    for group in comparison.groups:
        tasks[group.task, group.data_return].append(group)
    labels = {id(run): comparison.label(group) for group in comparison.groups for run in group.runs}
    every_run = [
        [run.name, labels.get(id(run), ""), as_text(run.settings.get("seed", "")), run.status]
        + [format_number(run.metrics.get(key)) for key in ("steps", "return_mean", "seconds")]
        for run in comparison.runs
    ]
    charts = list(filter(None, (_chart(comparison, groups) for groups in tasks.values())))
    spent = format_duration(sum(run.metrics.get("seconds", 0) for run in comparison.runs))
    tables = {"summary": summary_rows(comparison), "unfinished": unfinished_rows(comparison), "every_run": every_run}
    tables["settings"] = [[*map(heading, comparison.keys)], *(list(it.settings.values()) for it in comparison.groups)]
    return render(
        "page.html", title=title, runs=comparison.runs, spent=spent, notes=notes(comparison), charts=charts, **tables
    )


def _chart(comparison: Comparison, groups: list[Group]) -> dict[str, Any] | None:
    """The chart of one task's groups, sorted with the best first. None if there is nothing to draw."""
    logged = {name for group in groups for run in group.runs for name, curve in run.curves.items() if curve}
    drawn = next((name for name in CURVES if name in logged), "return_mean")
    estimated = "gain" if any(group.values("gain") for group in groups) else "fqe_value"
    final, reference = ("return_mean", groups[0].data_return) if "return_mean" in logged else (estimated, None)
    labels = [(comparison.label(it, omit=TASK_KEYS) + _caveat(it, final), it) for it in groups]
    series = [Series(label, it.curve(drawn), it.estimate(final), it.values(final)) for label, it in labels]
    series.sort(key=lambda it: -it.final.value if it.final else math.inf)
    if not any(it.curve or it.final for it in series):
        return None
    caption = f"{CURVES[drawn]} (left), and the final result (right). Bands are 95% intervals, and dots are seeds."
    caption += "" if reference is None else f" The dashed line is the data's return, {format_number(reference)}."
    caption += f" All but the best {len(COLORS)} groups are grey." * (len(series) > len(COLORS))
    return {"task": groups[0].task, "caption": caption, "svg": draw_task(series, reference, ESTIMATED[final])}


def _caveat(group: Group, metric: str) -> str:
    if metric == "gain":
        return f" ({', '.join(sorted({run.verdict for run in group.runs if run.verdict}) or ['not judged'])})"
    return " (with a warning)" * (metric == "fqe_value" and group.warned)


class Series(NamedTuple):
    label: str
    curve: dict[int, Estimate]
    final: Estimate | None
    seeds: list[float]  # each seed's final value


@rc_context(STYLE)
def draw_task(series: Sequence[Series], reference: float | None, final_title: str) -> Markup:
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
    return to_svg(figure)
