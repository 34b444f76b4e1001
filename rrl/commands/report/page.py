"""A comparison as one HTML page, with no script and nothing to fetch."""

from rrl.commands.report.aggregate import Aggregate
from rrl.commands.report.figures import Chart
from rrl.commands.report.groups import Comparison, as_text, heading
from rrl.commands.report.html import render, to_svg
from rrl.commands.report.text import (
    aggregate_rows,
    format_duration,
    format_number,
    notes,
    summary_rows,
    unfinished_rows,
)


def render_page(comparison: Comparison, overall: Aggregate | None, charts: list[Chart], title: str) -> str:
    """Call it under `STYLE`."""
    labels = {id(run): comparison.label(group) for group in comparison.groups for run in group.runs}
    every_run = [
        [run.name, labels.get(id(run), ""), as_text(run.settings.get("seed", "")), run.status]
        + [format_number(run.metrics.get(key)) for key in ("steps", "return_mean", "seconds")]
        for run in comparison.runs
    ]
    spent = format_duration(sum(run.metrics.get("seconds", 0) for run in comparison.runs))
    tables = {"summary": summary_rows(comparison), "unfinished": unfinished_rows(comparison), "every_run": every_run}
    tables["settings"] = [[*map(heading, comparison.keys)], *(list(it.settings.values()) for it in comparison.groups)]
    drawn = [chart._asdict() | {"svg": to_svg(chart.figure)} for chart in charts]
    own = [run for run in comparison.runs if "evaluation" not in run.settings]
    about = {"title": title, "runs": own, "spent": spent, "notes": notes(comparison, overall)}
    return render("page.html", charts=drawn, aggregates=aggregate_rows(overall), **about, **tables)
