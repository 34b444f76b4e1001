"""Drafts a task file from a survey of a table's columns, and shows that survey as text."""

import json
import re
from typing import Any

from rrl.core import aligned_rows, format_names, normalize_name
from rrl.data.prepare.table import LONG_GAP
from rrl.data.readers.tables.columns import conventional_roles

# Words in the names of a controller's outputs. The first pattern that matches any column is used.
ACTION_WORDS = ("op|mv|cv|co|cmd|command|action|act", "out|output|control|valve|heater|throttle|torque|[uq][0-9]*")
SETPOINT_WORDS = "(^|_)(sp|sv|set_?point|target|ref|reference|price|tariff)[0-9]*(_|$)"
HOLD = 3


def format_span(seconds: float, in_seconds: bool = True) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60)) if in_seconds else ()
    seconds = rounded if abs((rounded := float(f"{seconds:.2g}")) - seconds) < 0.005 * seconds else seconds  # jitter
    unit, size = next((it for it in units if seconds >= it[1]), ("s" * in_seconds, 1))
    return f"{seconds / size:.4g}{unit}"


def _quoted(value: Any) -> str:
    """JSON is valid YAML, and keeps any name on its own line."""
    return json.dumps(value, ensure_ascii=False)


def draft_task(dataset: str, survey: dict[str, Any]) -> str:
    columns, time = survey["table"], survey["time"]
    known = conventional_roles(list(columns))
    taken = {
        *(time["columns"] if time else ()),
        *(it for role in known if role not in ("observation", "time") for it in known[role]),
    }
    numbers = [name for name, it in columns.items() if it.get("min") != it.get("max") and name not in taken]
    guesses = (
        [it for it in numbers if re.search(f"(^|_)({words})(_|$)", normalize_name(it))] for words in ACTION_WORDS
    )
    action = known["action"] or next(filter(None, guesses), [])
    modes = [
        (name, value)
        for name, it in columns.items()
        for value in it.get("values", ())
        if re.fullmatch("(?i)auto(matic)?", value)
    ]
    usable = [
        name for name, it in columns.items() if name in numbers or (len(it.get("values", ())) > 1 and name not in taken)
    ]
    observation = known["observation"] or [name for name in usable if name not in (*action, *dict(modes))]

    lines = [f"dataset: {_quoted(dataset)}", "columns:"]
    lines += [f"  {role}: {_quoted(name)}" for role, name in (survey["long"] or {}).items()]
    lines += [f"  time: {_quoted(time['columns'])}"] if time else []
    lines.append(f"  observation: {_quoted(observation)}")
    remark = "a guess from the names: check it" if action else "move the controller's outputs here from the observation"
    lines.append(f"  action: {_quoted(action)}  # {remark}")
    if time and not time["step"]:
        lines.append("# time_format: '%d/%m/%Y %H:%M'  # the dates could not be read without it")
    elif time and not time["regular"]:
        lines.append(f"period: {format_span(time['step'], time['in_seconds'])}  # the steps are irregular")
    used = [columns[name] for name in (*observation, *action)]
    if any(it["missing"] for it in used):
        markers = sorted({marker for it in used for marker in it.get("markers", ())})
        lines.append(f"missing: {{markers: {_quoted(markers)}, hold: {HOLD}}}")
    if modes:
        condition = f"`{modes[0][0]}` == '{modes[0][1]}'"
        lines.append(f"baseline: {_quoted(condition)}  # the rows of the controller to beat")
    first, lever = (f"`{names[0]}`" if names else "x" for names in (observation, action))
    if not known["reward"]:
        example = f"-0.01 * {lever} - abs(next({first}) - 20)"
        lines.append(f"# reward: {_quoted(example)}  # write your own; only algo=bc needs none")
    targets = [name for name in observation if re.search(SETPOINT_WORDS, normalize_name(name))]
    bounds = {end: [columns[name].get(key) for name in action] for end, key in (("low", "min"), ("high", "max"))}
    return "\n".join([
        *lines,
        f"# setpoints: {_quoted(targets)}  # only the controller and the formulas read these: targets, prices",
        "# exogenous: []  # the observations that act on the plant, and that no action affects, such as the weather",
        "# actuator: []  # the observations that show where the actuators stand",
        f"# limits: {{low: {_quoted(bounds['low'])}, high: {_quoted(bounds['high'])}, rate: null}}",
        f"# constraints: {{high_enough: {_quoted(f'next({first}) >= 0')}}}",
    ]) + "\n"  # fmt: skip


def describe_table(report: dict[str, Any]) -> str:
    def column(found: dict[str, Any]) -> str:
        span = "{min:.6g} to {max:.6g}".format(**found) if "min" in found else format_names(found.get("values", []), 6)
        words = f" ({format_names(found['markers'], 4)})" if "markers" in found else ""
        return f"{found['kind']:<9} {span:<24} {100 * found['missing']:.3g}% missing{words}"

    rows = {"data": report["dataset"], "rows": f"{max((it['rows'] for it in report['table'].values()), default=0):,}"}
    if (time := report["time"]) and time["step"]:
        rows["step"] = format_span(time["step"], time["in_seconds"]) + ", irregular" * (not time["regular"])
        rows["gaps"] = (
            f"{time['holes']:,} holes of more than {LONG_GAP} steps, and {time['short_holes']:,} shorter ones"
        )
        rows["gaps"] += (
            f"; the longest is {format_span(time['longest_hole'], time['in_seconds'])}" if time["holes"] else ""
        )
        rows |= {"clock": f"steps back {time['steps_back']:,} times"} if time["steps_back"] else {}
    columns = aligned_rows({format_names([name]): column(found) for name, found in report["table"].items()})
    advice = "Save this draft as plant.yaml, edit it (see docs/tasks.md), and run: rrl inspect env=plant.yaml"
    return f"{aligned_rows(rows)}\n\nColumns\n{columns}\n\n{advice}\n\n{report['draft_task']}".rstrip()
