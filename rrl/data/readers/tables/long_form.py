"""Turns a long table, with a time, a tag and a value in each row, into one with a column for each tag."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.config import EnvConfig, as_list
from rrl.core import MISSING_WORDS, UserError, format_names, normalize_name, print_note, require, warn
from rrl.data import GrowingArray, require_memory
from rrl.data.numbers import matches, parse_numbers
from rrl.data.prepare.resample import grid_steps, in_seconds, without_jitter
from rrl.data.readers.tables.cells import Categories, Column, trim_text, uses_decimal_commas, without_markers
from rrl.data.readers.tables.columns import conventional_roles, index_roles, one_column
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.data.readers.tables.gather import episode_ids, refuse_totals
from rrl.data.readers.tables.times import TimeReader, with_date_column

HOUR = 3600
CELL_BYTES = 24  # of the wide table, while it is made and parsed


def is_quality(name: str) -> bool:
    return bool(re.fullmatch(r".*(valid|validity|good|quality|status)_?(code|flag)?", normalize_name(name)))


class LongTable:
    """The values stay as they were written, so that each tag's column is parsed by the rules of any other column."""

    def __init__(self, source: Path, env: EnvConfig) -> None:
        self.source, self.env, self.index = source, env, dict[str, list[str]]()
        self.times, self.tags, self.ids = TimeReader(env.time_format), Categories(exact=True), Categories(exact=True)
        self.growing = {name: GrowingArray() for name in ("time", "tag", "episode", "row")}
        self.values: list[pa.Array] = []

    def add(self, path: Path, file: TableFile) -> None:
        mapping, row = self.env.mapping, file.first_row
        tag, value = (one_column(it, str(as_list(mapping[it])[0]), file.names, str(path)) for it in ("tag", "value"))
        self.index = index = index_roles([name for name in file.names if name not in (tag, value)], mapping, str(path))
        require(index["time"], f"A long table needs a time column, and {path} has none. Set env.columns.time=NAME.")
        if mapping.get("time") is None:
            index["time"] = with_date_column(index["time"], file)
        require_memory(path, CELL_BYTES * 4 * file.rows)
        quality = [it for it in file.names if is_quality(it) and it not in (tag, value)]
        for chunk in file.read([tag, value, *index["time"], *index["episode"], *quality]):
            require(all(isinstance(it, pa.Array) for it in chunk.values()), f"{path} needs one reading in each row.")
            if file.typed_by_hand:
                refuse_totals(path, chunk, row)
            columns = [Column(str(path), name, uses_decimal_commas(chunk[name]), row) for name in index["time"]]
            times, tags = self.times.read(columns, [chunk[it] for it in index["time"]]), self.tags.numbers(chunk[tag])
            id_parts = [chunk[it] for it in index["episode"]]
            ids = self.ids.numbers(episode_ids(path, id_parts)) if id_parts else 0 * tags
            unplaced = np.isnan(times).reshape(len(tags), -1).any(1) | np.isnan(tags + ids)
            if (lacking := unplaced & trim_text(chunk[value]).is_valid().to_numpy(False)).any():
                raise UserError(f"{path}, row {row + lacking.argmax()}, has a value but no time, tag or episode id.")
            self.growing["time"].add(times[~unplaced])
            for name, array in (("tag", tags), ("episode", ids), ("row", row + np.arange(len(tags)))):
                self.growing[name].add(array[~unplaced].astype(np.int32))
            values = without_markers(chunk[value], (*self.env.missing.texts, *MISSING_WORDS))
            for name in quality:
                values = _valid(values, chunk[name], name)
            self.values.append(values.filter(~unplaced))
            row += len(tags)

    def to_wide(self) -> TableFile:
        require(self.growing["tag"].count, f"{self.source} has no row with a reading.")
        self.arrays = {name: growing.to_array() for name, growing in self.growing.items()}
        self.arrays["time"] = self.times.finish(self.arrays["time"])
        if not (self.times.dated or self.times.clock_only):
            self.arrays["time"] = in_seconds(self.env, self.index["time"][0], self.arrays["time"])
        self.row_numbers: dict[str, np.ndarray] = {}
        names = [self.index["time"][0], *self.index["episode"][:1], *self.tags.labels]
        return TableFile(names, 0, 0, self._read, row_numbers=self.row_numbers)

    def wide_mapping(self) -> Mapping[str, Any]:
        return self.env.mapping | {role: names[:1] for role, names in self.index.items()}

    def _read(self, used: list[str]) -> Iterator[ColumnChunk]:
        import pandas as pd  # imported late because it is slow to load

        tags = {name: self.tags.codes[name] for name in used if name in self.tags.codes}
        rows = np.flatnonzero(np.isin(self.arrays["tag"], list(tags.values())))
        rows = rows[np.argsort(self.arrays["tag"][rows], kind="stable")]
        tag, ids, time = (self.arrays[name][rows] for name in ("tag", "episode", "time"))
        goes_on = (tag[1:] == tag[:-1]) & (ids[1:] == ids[:-1])
        time = slot = _without_clock_changes(time, goes_on) if self.times.dated else time
        if period := self.env.period_seconds:
            slot = without_jitter(time, period, np.append(0, np.cumsum(~goes_on)), align=True)
            # So that unaligned tags do not multiply the rows. Rewards are summed later, so then all rows must stay.
            has_reward = self.env.mapping.get("reward") or conventional_roles(used)["reward"]
            slot = slot if has_reward else grid_steps(slot, period) * period
        kinds = {cells.type for cells in self.values}
        values = pa.concat_arrays([cells.cast(pa.large_string()) if len(kinds) > 1 else cells for cells in self.values])
        self.values.clear()
        source = np.where(values.is_null(nan_is_null=True).to_numpy(False)[rows], np.nan, rows)
        frame = pd.DataFrame({"episode": ids, "slot": slot, "tag": tag, "time": time, "source": source}, copy=False)
        readings = frame.dropna()
        for code, twice in readings["tag"][readings.duplicated(["episode", "tag", "time"])].value_counts().items():
            warn(f"{self.tags.labels[code]} has {twice:,} duplicates: second readings at one time. The last counts.")
        firsts = pd.Series(rows).groupby([ids, slot]).first()
        require_memory(self.source, CELL_BYTES * len(firsts) * len(used))
        wide = frame.sort_values("time", kind="stable").groupby(["episode", "slot", "tag"])["source"].last().unstack()
        ids, seconds = (wide.index.get_level_values(level).to_numpy() for level in (0, 1))
        seconds = np.rint(seconds * 1e6).astype("M8[us]") if self.times.dated else seconds
        chunk = {self.index["time"][0]: pa.array(seconds)}
        chunk |= {name: pa.array(ids) for name in self.index["episode"][:1]}
        self.row_numbers |= dict.fromkeys(chunk, self.arrays["row"][firsts])
        for name, code in tags.items():
            chunk[name] = values.take(pa.array(wide[code], pa.int64()))
            self.row_numbers[name] = self.arrays["row"][wide[code].fillna(firsts).astype(int)]
        yield chunk


def _valid(values: pa.Array, flags: pa.Array, name: str) -> pa.Array:
    """Without the `values` that are flagged invalid. OPC DA's bad codes are below 64, and OPC UA's from 2³¹ up."""
    codes = parse_numbers(text := pc.utf8_lower(trim_text(flags)), False)[0]
    is_bad = matches(text, "^(bad|invalid)").to_numpy(False) | (codes >= 2**31) | ((codes < 64) & (codes == 192).any())
    is_bad |= (codes == 0) & bool(re.search("valid|good", name.lower()))
    if count := np.count_nonzero(is_bad):
        print_note(f"{count:,} readings count as missing, since the column {name} flags them as invalid.")
    if len(others := pc.unique(text.filter(~is_bad)).drop_null()) > 1:
        warn(f"Readings are used whose {name} is {format_names(others.to_pylist())}. Remove any that are invalid.")
    return pc.if_else(is_bad, None, values)


def as_sensors(files: dict[Path, TableFile]) -> dict[Path, TableFile] | None:
    """Several files with only a time and a reading each, as one long table whose tags are the files' names."""
    own = {path: [*dict.fromkeys(filter(None, [it.columns.get("time"), *it.names]))] for path, it in files.items()}
    is_pair = (len(it) > 1 and all(map(is_quality, it[2:])) for it in own.values())
    first, folder = next(iter(files)), os.path.commonpath(list(files))
    if len(files) < 2 or not all(is_pair) or not re.search(r"time|date|zeit|index_level|^ts?$", own[first][0].lower()):
        return None
    time = own[first][0]

    def as_long(path: Path, file: TableFile) -> TableFile:
        tag, others = str(path.relative_to(folder).with_suffix("")), own[path][2:]

        def read(used: list[str]) -> Iterator[ColumnChunk]:
            for chunk in file.read(own[path]):
                times, values = (chunk.pop(name) for name in own[path][:2])
                yield chunk | {time: times, "tag": pa.repeat(tag, len(times)), "value": values}

        roles = {"time": time, "tag": "tag", "value": "value"}
        return file._replace(names=[time, "tag", "value", *others], read=read, columns=roles)

    return {path: as_long(path, file) for path, file in files.items()}


def _without_clock_changes(time: np.ndarray, same_tag: np.ndarray) -> np.ndarray:
    """Where local time repeats an hour, each tag's second pass through it and all later times move an hour on.

    `time` `[N]` is grouped by tag, and in the file's order within each. `same_tag` `[N-1]` compares neighbours.
    """
    gaps = np.diff(time)
    back = np.flatnonzero(same_tag & (gaps < 0) & (gaps > -HOUR) & (time[1:] // HOUR == time[:-1] // HOUR)) + 1
    tag = np.append(0, np.cumsum(~same_tag))
    if np.count_nonzero(same_tag & (gaps < 0)) > max(len(time) / 100, tag[-1] + 1):  # the rows are simply out of order
        return time
    hours, stepping = np.unique(time[back] // HOUR, return_counts=True)
    # A late row steps back for its own tag alone. A tag with few readings in that hour shows nothing either way.
    twice = np.flatnonzero(same_tag & (time[1:] // HOUR == time[:-1] // HOUR))
    twice = twice[np.isin(time[twice] // HOUR, hours)]
    frequent = np.unique(np.stack([time[twice] // HOUR, tag[twice]]), axis=1, return_counts=True)
    hours = hours[2 * stepping > np.bincount(np.searchsorted(hours, frequent[0][0]), frequent[1] > 2, len(hours))]
    if len(hours):
        print_note(f"The clock steps back an hour {len(hours):,} times. The file's order is kept.")
    shift = np.searchsorted(hours, time // HOUR)
    for start in back[np.isin(time[back] // HOUR, hours)]:
        stop = start + 1
        while stop < len(time) and same_tag[stop - 1] and time[stop] // HOUR == time[start] // HOUR:
            stop += 1
        shift[start:stop] = np.searchsorted(hours, time[start] // HOUR) + 1
    return time + HOUR * shift
