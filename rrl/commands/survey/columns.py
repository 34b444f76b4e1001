"""Describes each column of a table that rrl knows nothing about yet, and its time steps."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.config import EnvConfig
from rrl.config.env import LONG_TABLE_ROLES
from rrl.core import MISSING_WORDS, UserError, collect_warnings, normalize_name, warn
from rrl.data.prepare.order import CLOCK_SHARE
from rrl.data.prepare.table import LONG_GAP, usual_step
from rrl.data.readers.tables.cells import (
    Column,
    holds_categories,
    is_text,
    trim_text,
    uses_decimal_commas,
    without_markers,
)
from rrl.data.readers.tables.columns import index_roles
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.data.readers.tables.long_form import is_quality
from rrl.data.readers.tables.read import as_user_error, as_wide, open_files
from rrl.data.readers.tables.times import TimeReader

DATE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/., ]+\d{2,4}(?!\d)|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}")
CLOCK = re.compile(r"\d{1,2}:\d\d")
LONG_NAMES = {
    "tag": "(.*(tag|var|variable|sensor|signal|point|metric|channel|entity|item|field)_?(name|id)?|name|key)",
    "value": "(var|tag|sensor|raw)?_?(value|val|reading|wert)",
}
ABOUT_READINGS = ".*(time|date|updated|changed).*|units?|uom|description|id|index|"  # in a long table
MAX_TEXTS = 20  # a column with more different texts is free text, and no category


class _ColumnStats:
    def __init__(self, name: str) -> None:
        self.parser, self.kind = Column("", name, False), "empty"
        self.rows, self.missing, self.low, self.high = 0, 0, np.inf, -np.inf
        self.texts: set[str] = set()

    def add(self, cells: Any, markers: tuple[str, ...]) -> None:
        cells = without_markers(cells, (*markers, *MISSING_WORDS))
        self.rows += len(cells)
        if self.kind == "empty" and (isinstance(cells, np.ndarray) or cells.null_count < len(cells)):
            self.kind, self.parser.decimal_comma = _kind(cells), uses_decimal_commas(cells)
        if self.kind == "number":
            try:
                with collect_warnings():  # words among the numbers are then counted as missing
                    values = self.parser.numbers(cells).reshape(len(cells), -1)
                    finite = values[np.isfinite(values)].astype(float)
                    self.missing += int(np.count_nonzero(~np.isfinite(values).all(1)))
                    self.low, self.high = finite.min(initial=self.low), finite.max(initial=self.high)
                    return
            except UserError as error:
                warn(str(error).removeprefix(", "))
            self.kind = "other"
        self.missing += getattr(cells, "null_count", 0)
        if self.kind == "category":
            self.texts |= set(pc.unique(trim_text(cells)).drop_null()[: MAX_TEXTS + 1].to_pylist())
            self.kind = "text" if len(self.texts) > MAX_TEXTS else self.kind

    def describe(self) -> dict[str, Any]:
        found: dict[str, Any] = {"kind": self.kind, "missing": self.missing / max(self.rows, 1)}
        if self.kind == "number" and self.low <= self.high:
            found |= {"min": float(self.low), "max": float(self.high)}
            found |= {"markers": sorted(self.parser.not_numbers)[:MAX_TEXTS]} if self.parser.not_numbers else {}
        return found | ({"values": sorted(self.texts)} if self.kind == "category" else {})


def _kind(cells: Any) -> str:
    if isinstance(cells, pa.Array) and pa.types.is_temporal(cells.type):
        return "clock" if pa.types.is_time(cells.type) else "time"
    if not is_text(cells):
        return "number"
    first = trim_text(cells).drop_null()[0].as_py()
    if DATE.search(first[:30]) and "[" not in first:
        return "time" if CLOCK.search(first) else "date"
    return "clock" if CLOCK.match(first) else "category" if holds_categories(cells) else "number"


def survey_columns(path: Path, env: EnvConfig) -> dict[str, Any]:
    """`rows`; `table`, each column's kind, range and missing share; `time`; and for a long table its `long` columns."""
    files, env = open_files(path, env)
    columns, mapping = _describe_columns(files, env), env.mapping
    time = index_roles(list(columns), mapping, str(path))["time"][:2]
    if mapping.get("time") is None:
        first = {kind: [it for it in columns if columns[it]["kind"] == kind][:1] for kind in ("time", "date", "clock")}
        time = first["time"] or first["date"] + first["clock"] or time[:1]
    steps = _describe_time(files, time, env)
    if time == ["T"] and steps and steps.get("steps_back", 0) > CLOCK_SHARE * columns["T"]["rows"]:  # a temperature
        return {"table": columns, "time": None, "long": None}
    long = {role: mapping[role] for role in LONG_TABLE_ROLES if role in mapping} or _long_columns(columns, time)
    if not (time and long):
        return {"table": columns, "time": steps, "long": None}
    is_implied = "tag" in next(iter(files.values())).columns
    files, _, wide = as_wide(path, files, replace(env, columns=env.mapping | long | {"time": time}))
    chunk = next(files[path].read(files[path].names))  # a long table can be read only once
    files = {path: files[path]._replace(read=lambda used: iter([{name: chunk[name] for name in used}]))}
    seconds = chunk[time[0]].to_numpy(False)
    seconds = seconds.astype("M8[us]").astype(float) / 1e6 if seconds.dtype.kind == "M" else seconds
    # Tags may be logged moments apart, so the step is that of a tag's own readings.
    own = [
        usual_step(np.diff(seconds[cells.is_valid().to_numpy(False)]))
        for name, cells in chunk.items()
        if name != time[0]
    ]
    steps = _describe_time(files, time[:1], wide, float(np.median([it for it in own if it] or [0])))
    return {
        "table": _describe_columns(files, env),
        "time": steps and steps | {"columns": time},
        "long": None if is_implied else long,
    }


def _long_columns(columns: dict[str, dict[str, Any]], time: list[str]) -> dict[str, str]:
    """The tag and the value, by their names, or because the table has no other column that varies."""
    others = {name: normalize_name(name) for name in columns if name not in time and columns[name]["kind"] != "empty"}
    others = {name: key for name, key in others.items() if not (is_quality(key) or re.fullmatch(ABOUT_READINGS, key))}
    texts = [
        name
        for name in others
        if len(columns[name].get("values", "..")) > 1 and columns[name]["kind"] in ("category", "text")
    ]
    named = {role: [it for it in others if re.fullmatch(words, others[it])] for role, words in LONG_NAMES.items()}
    tags = [it for it in named["tag"] if it in texts] or texts * (len(others) == 2)
    values = named["value"] or [it for it in others if it not in tags[:1]] * (len(others) == 2)
    return {"tag": tags[0], "value": values[0]} if tags and values and tags[0] != values[0] else {}


def _chunks(files: dict[Path, TableFile], names: list[str] | None = None) -> Iterator[tuple[Path, int, ColumnChunk]]:
    for path, file in files.items():
        used, row = [name for name in dict.fromkeys(names or file.names) if name and name in file.names], file.first_row
        with as_user_error(path):
            for chunk in file.read(used) if used else ():
                yield path, row, {name: chunk[name] for name in used}
                row += len(chunk[used[0]])


def _describe_columns(files: dict[Path, TableFile], env: EnvConfig) -> dict[str, dict[str, Any]]:
    stats: dict[str, _ColumnStats] = {}
    for _, _, chunk in _chunks(files):
        is_filled = np.True_
        if all(map(is_text, chunk.values())):  # empty rows are skipped
            is_filled = np.logical_or.reduce([trim_text(cells).is_valid().to_numpy(False) for cells in chunk.values()])
        for name, cells in chunk.items():
            stats.setdefault(name, _ColumnStats(name)).add(
                cells if is_filled.all() else cells.filter(is_filled), env.missing.texts
            )
    return {name: column.describe() | {"rows": column.rows} for name, column in stats.items()}


def _describe_time(
    files: dict[Path, TableFile], names: list[str], env: EnvConfig, step: float | None = None
) -> dict[str, Any] | None:
    if not names:
        return None
    reader, parts = TimeReader(env.time_format), []
    try:
        for path, row, chunk in _chunks(files, names):
            columns = [Column(str(path), name, uses_decimal_commas(cells), row) for name, cells in chunk.items()]
            parts.append(reader.read(columns, list(chunk.values())))
        times = reader.finish(np.concatenate(parts))
    except ValueError as error:
        warn(str(error))
        return {"columns": names, "step": None}
    gaps = np.diff(times[~np.isnan(times)].ravel())
    if not (step := step or usual_step(gaps)):
        return {"columns": names, "step": None}
    holes = gaps > LONG_GAP * step
    return {
        "columns": names,
        "step": step,
        "in_seconds": reader.dated or reader.clock_only,
        "regular": bool(np.mean(np.abs(gaps - step) < 0.25 * step) > 0.8),
        "holes": int(holes.sum()),
        "longest_hole": float(gaps.max()) if holes.any() else None,
        "short_holes": int(np.count_nonzero(~holes & (gaps > 1.5 * step))),
        "steps_back": int(np.count_nonzero(gaps < 0)),
    }
