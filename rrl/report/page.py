"""A comparison as one HTML page, with no script and nothing to fetch."""

from collections import defaultdict
from itertools import chain, repeat
from xml.etree.ElementTree import Element, tostring

from rrl.report.charts import Series, add, draw_curves, draw_intervals
from rrl.report.groups import Comparison, Group, heading, shown
from rrl.report.runs import CURVES
from rrl.report.text import ESTIMATED, duration, notes, number, summary, unfinished

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
OTHERS = "#a0a0a0"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white }
body { max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1, h2 { overflow-wrap: anywhere } h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 2em }
p { color: #555; margin: .4em 0 } summary { cursor: pointer; font-weight: 600; margin: 1.5em 0 .5em }
.table { overflow-x: auto; margin-bottom: 1em } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3em 1.4em .3em 0; border-bottom: 1px solid #ddd }
.charts { display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start } svg { flex: 1 1 420px; max-width: 580px }
svg text { font-size: 12px; fill: #333 } .grid { stroke: #e6e6e6 } .data { stroke: #333; stroke-dasharray: 6 4 }
.series { fill: currentColor } polygon, .band { opacity: .2 }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } .series:hover polyline { stroke-width: 4 }
"""


def page(comparison: Comparison, title: str) -> str:
    html = Element("html", lang="en")
    head, body = add(html, "head"), add(html, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'")
    add(head, "title", f"rrl report: {title}")
    add(head, "style").text = STYLE

    runs = comparison.runs
    spent = duration(sum(run.figures.get("seconds", 0) for run in runs))
    add(body, "h1", title)
    add(body, "p", f"{sum(run.finished for run in runs)} of {len(runs)} runs finished, after {spent} of training.")
    _table(body, summary(comparison))
    for note in notes(comparison):
        add(body, "p", note)
    if lost := unfinished(comparison):
        add(body, "h2", "Runs that did not finish")
        _table(body, [["run", "status", "cause"], *lost])

    tasks = defaultdict(list)
    for group in comparison.groups:
        tasks[group.task, group.data_return].append(group)
    for (task, data_return), groups in tasks.items():
        _charts(body, comparison, task, groups, data_return)

    if comparison.keys:
        rows = [list(group.settings.values()) for group in comparison.groups]
        _folded(body, "All settings that differ", [list(map(heading, comparison.keys)), *rows])
    labels = {id(run): comparison.label(group) for group in comparison.groups for run in group.runs}
    rows = [
        [run.name, labels.get(id(run), ""), shown(run.settings.get("seed", "")), run.status]
        + [number(run.figures.get(key)) for key in ("steps", "return_mean", "seconds")]
        for run in runs
    ]
    _folded(body, "Every run", [["run", "group", "seed", "status", "updates", "return", "seconds"], *rows])
    return f"<!doctype html>\n{tostring(html, encoding='unicode', method='html')}\n"


def _charts(body: Element, comparison: Comparison, task: str, groups: list[Group], data_return: float | None) -> None:
    logged = {name for group in groups for run in group.runs for name, curve in run.curves.items() if curve}
    drawn = next((name for name in CURVES if name in logged), "return_mean")
    played = "return_mean" in logged
    final = "return_mean" if played else "fqe_value"
    finals = [(group, group.estimate(final)) for group in groups]
    finals.sort(key=lambda pair: (pair[1] is None, -pair[1].value if pair[1] else 0))
    series = [
        Series(comparison.label(group), colour, group.curve(drawn), found, group.values(final))
        for (group, found), colour in zip(finals, chain(COLOURS, repeat(OTHERS)), strict=False)
    ]
    if not any(it.curve or it.final for it in series):
        return
    reference = data_return if played else None
    add(body, "h2", task)
    caption = f"{CURVES[drawn]}, and the last checkpoint's figure. Bands are the intervals, and dots the seeds."
    caption += "" if reference is None else f" The dashed line is the data's return, {number(reference)}."
    add(body, "p", caption + f" All but the best {len(COLOURS)} groups are grey." * (len(series) > len(COLOURS)))
    charts = add(body, "div", class_="charts")
    draw_curves(charts, series, reference)
    draw_intervals(charts, series[: len(COLOURS)], reference, ESTIMATED[final])


def _folded(body: Element, title: str, rows: list[list[str]]) -> None:
    add(details := add(body, "details"), "summary", title)
    _table(details, rows)


def _table(parent: Element, rows: list[list[str]]) -> None:
    table = add(add(parent, "div", class_="table"), "table")
    for index, cells in enumerate(rows):
        row = add(table, "tr")
        for cell in cells:
            add(row, "td" if index else "th", cell)
