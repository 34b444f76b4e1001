"""A comparison as a table for the terminal, and as CSV."""

import csv
import io
import operator
import re
import shutil
import statistics
import textwrap
from collections import Counter, defaultdict
from itertools import zip_longest
from typing import Any

from rrl.commands.report.aggregate import Aggregate, aggregate, by_method_and_task
from rrl.commands.report.groups import Comparison, Estimate, Group, as_text, heading
from rrl.commands.report.runs import Run

ESTIMATED = {"return_mean": "return", "normalized_score": "normalised score", "fqe_value": "FQE value"}
ESTIMATED |= {"gain": "gain", "step_reward": "reward of a step", "success_rate": "success rate"}
PER_RUN = ("steps", "return_mean", "return_std", "normalized_score", "fqe_value", "data_return", "seconds")
PER_RUN_IF_PRESENT = ("gain", "step_reward", "data_step_reward", "success_rate", "data_success_rate")
METHOD = "Each result is the interquartile mean over a group's finished runs, with its 95% bootstrap interval."
TERMINAL_WIDTH, NARROWEST = 120, 6  # if the output is no terminal; of a column
DISPENSABLE = ("runs", "scale", "time per run")
FEW_SEEDS, MAX_NAMES = 5, 2


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def format_interval(found: Estimate | None) -> str:
    if found is None or found.low is None:
        return format_number(found.value) if found else ""
    return f"{format_number(found.value)} ({format_number(found.low)} to {format_number(found.high)})"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def summary_rows(comparison: Comparison) -> list[list[str]]:
    """A header and a row for each group, without the columns that would be empty."""

    def cells(group: Group) -> dict[str, str]:
        finished, seconds = sum(run.finished for run in group.runs), group.values("seconds")
        names, verdicts = [run.name for run in group.runs], Counter(run.verdict for run in group.runs if run.verdict)
        shown = names if len(names) <= MAX_NAMES else [f"{names[0]} and {len(names) - 1} more"]
        return {
            **{title: format_interval(group.estimate(metric)) for metric, title in ESTIMATED.items()},
            "verdict": ", ".join(f"{it} ({count})" if len(names) > 1 else it for it, count in verdicts.most_common()),
            **dict(zip(map(heading, comparison.naming), comparison.names(group), strict=True)),
            "finished": f"{finished} of {len(group.runs)}",
            "scale": next((str(run.scale) for run in group.runs if "normalized_score" in run.metrics), ""),
            "data return": format_number(group.data_return),
            "in the data": format_number(group.runs[0].metrics.get("data_step_reward")),
            "data success": format_number(group.runs[0].metrics.get("data_success_rate")),
            "FQE warning": "yes, see below" * group.warned,
            "time per run": format_duration(statistics.mean(seconds)) if seconds else "",
            "runs": ", ".join(shown),
        }

    rows = list(map(cells, comparison.groups))
    titles = [title for title in (rows[0] if rows else []) if any(row[title] for row in rows)]
    return [titles, *([row[title] for title in titles] for row in rows)] if rows else []


def aggregate_rows(overall: Aggregate | None) -> list[list[list[str]]]:
    """Up to two tables, each with its header."""
    if not overall:
        return []
    iqm = [[format_interval(it), method] for method, it in overall.iqm.items()] * (len(overall.tasks) > 1)
    pairs = [[format_interval(it), *pair] for pair, it in overall.improvement.items()]
    headers = (
        [f"normalised score over {len(overall.tasks)} tasks", "method"],
        ["probability of improvement", "of", "over"],
    )
    return [[header, *rows] for header, rows in zip(headers, (iqm, pairs), strict=True) if rows]


def notes(comparison: Comparison, overall: Aggregate | None) -> list[str]:
    groups, found = comparison.groups, []
    if overall and overall.left_out:
        found.append(f"The aggregate leaves out what did not run on every task: {'; '.join(overall.left_out)}.")
    if overall and any(len({*map(len, scores)}) > 1 for scores in overall.scores.values()):
        found.append("Some tasks have more seeds than others, and so weigh more in the aggregate.")
    if any(len({run.rrl_code for run in group.runs} - {None}) > 1 for group in groups):
        found.append("Some groups pool runs that different versions of rrl's own code made.")
    if any(group.values(metric) for group in groups for metric in ESTIMATED):
        few = any(1 < len(group.values("steps")) < FEW_SEEDS for group in groups)
        found.append(METHOD + f" With fewer than {FEW_SEEDS} seeds, the interval is too narrow." * few)
    if others := [heading(key) for key in comparison.keys if key not in comparison.naming]:
        found.append(f"These settings also differ: {', '.join(others)}.")
    for group in groups:
        seeds = Counter(as_text(run.settings.get("seed")) for run in group.runs if run.finished)
        if max(seeds.values(), default=1) > 1:
            found.append(f"Runs share a seed, which narrows the interval, in: {comparison.label(group)}.")
    if any(run.intervals for run in comparison.runs):
        found.append("For an FQE value or a gain, the interval also covers each run's own.")
    if any(group.values("step_reward") for group in groups):
        found.append("Where the data's time limit differs from the simulator's, compare the reward of a step.")
    by_warning = defaultdict(list)
    for run in comparison.runs:
        for warning in [*run.warnings, *[f"The verdict is unknown. {run.reason}"] * (run.verdict == "unknown")]:
            by_warning[warning].append(run.name)
    found += [f"{', '.join(names)}: {warning}" for warning, names in by_warning.items()]
    return found + _best_of_many(groups)


def _best_of_many(groups: list[Group]) -> list[str]:
    """The best of N estimates is too high, so its interval is widened to hold for all N at once (Bonferroni)."""
    judged, found = defaultdict[str, list[Run]](list), []
    for group in groups:
        judged[group.task] += [run for run in group.runs if run.finished and run.verdict]
    for runs in judged.values():
        extra = statistics.NormalDist().inv_cdf(1 - 0.025 / max(len(runs), 1)) - statistics.NormalDist().inv_cdf(0.975)
        bounds = {
            run.name: run.intervals["gain"][0] - extra * run.metrics["gain_error"]
            for run in runs
            if run.verdict == "better"
        }
        if len(runs) > 1 and bounds:
            best = max(bounds, key=bounds.__getitem__)
            outcome = "so it is still better" if bounds[best] > 0 else "so it is not shown to be better"
            allowing = f"Allowing for that choice, its gain is at least {bounds[best]:.3g} a step, {outcome}"
            found.append(f"{best} is the best of {len(runs)} judged runs. {allowing}.")
    return found


def unfinished_rows(comparison: Comparison) -> list[list[str]]:
    """The name, status and error of each run that did not finish."""
    statuses = {"running": "running, or killed"}
    return [[it.name, statuses.get(it.status, it.status), it.error or ""] for it in comparison.runs if not it.finished]


def terminal_table(comparison: Comparison) -> str:
    overall = aggregate(by_method_and_task(comparison))
    tables = [_fitted(rows) for rows in (summary_rows(comparison), *aggregate_rows(overall)) if rows]
    blocks = (*tables, [[note] for note in notes(comparison, overall)], unfinished_rows(comparison))
    return "\n\n".join(_aligned(rows) for rows in blocks if rows) + "\n"


def _fitted(rows: list[list[str]]) -> list[list[str]]:
    """Drops the least needed columns, and then wraps the widest cells, until the rows fit the terminal."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size((TERMINAL_WIDTH, 0)).columns
    for title in DISPENSABLE:
        if sum(max(map(len, column)) + 2 for column in columns) - 2 > room:
            columns = [column for column in columns if column[0] != title]
    widths = [max(map(len, column)) for column in columns]
    words = [[word for cell in column for word in cell.split()] for column in columns]
    numbers = [[it for it in column if re.fullmatch(r"[-+(),.e\d]+", it)] for column in words]
    for whole in (words, numbers):  # a word is split only as a last resort, and a number never
        floors = [max([NARROWEST, *map(len, column)]) for column in whole]
        while sum(widths) + 2 * len(widths) - 2 > room and any(map(operator.gt, widths, floors)):
            widths[max(range(len(widths)), key=lambda at: widths[at] - floors[at])] -= 1
    wrapped = (
        [textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(row, widths, strict=True)]
        for row in zip(*columns, strict=True)
    )
    return [list(line) for row in wrapped for line in zip_longest(*row, fillvalue="")]


def printable(text: str) -> str:
    """Escapes terminal control codes and undecodable bytes, which a user's names may contain."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _aligned(rows: list[list[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def spreadsheet(comparison: Comparison) -> str:
    """A row for each run, with its own metrics and its group's estimates."""
    of_group: dict[int, dict[str, Any]] = {}
    for index, group in enumerate(comparison.groups, 1):
        intervals: dict[str, Any] = {"group": index}
        for metric in ESTIMATED:
            if found := group.estimate(metric):
                intervals |= {f"{metric}_{end}": it for end, it in zip(("iqm", "low", "high"), found, strict=True)}
        of_group |= dict.fromkeys(map(id, group.runs), intervals)
    rows = []
    for run in comparison.runs:
        row: dict[str, Any] = {"run": run.name, "status": run.status, "error": run.error}
        row |= {key: run.settings.get(key) for key in (*comparison.keys, "seed")}
        row |= {key: run.metrics.get(key) for key in PER_RUN}
        row |= {"score_scale": run.scale, **of_group.get(id(run), {"group": None})}
        row |= {key: run.metrics[key] for key in PER_RUN_IF_PRESENT if key in run.metrics}
        for metric, (low, high) in run.intervals.items():
            row |= {f"{metric}_run_low": low, f"{metric}_run_high": high}
        row |= {"fqe_warnings": " ".join(run.warnings)} if "fqe_value" in run.intervals else {}
        rows.append(row | ({"verdict": run.verdict, "reason": run.reason} if run.verdict else {}))
    titles = list(dict.fromkeys(title for row in rows for title in row))
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, row) for row in [titles, *(map(row.get, titles) for row in rows)])
    return text.getvalue()


def _cell(value: Any) -> str | float:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    if type(value) in (int, float):
        return value
    text = "" if value is None else printable(as_text(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
