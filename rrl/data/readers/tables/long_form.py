"""Turns a long table, with a time, a tag and a value in each row, into one with a column for each tag."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rrl.config import EnvConfig, as_list
from rrl.core import MISSING_WORDS, UserError, print_note, require, warn
from rrl.data import GrowingArray, require_memory
from rrl.data.prepare.resample import grid_steps, require_seconds
from rrl.data.readers.tables.cells import Categories, Column, has_decimal_commas, is_text, trim_text, without_markers
from rrl.data.readers.tables.columns import conventional_roles, index_roles, one_column
from rrl.data.readers.tables.files import ColumnChunk, TableFile
from rrl.data.readers.tables.gather import episode_ids, refuse_totals
from rrl.data.readers.tables.times import TimeReader, with_date_column

HOUR = 3600
CELL_BYTES = 24  # of the wide table, while it is made and parsed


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
        require(
            index["time"], f"A long table needs a time column, and {path} has none. Name it: env.columns.time=NAME."
        )
        if mapping.get("time") is None:
            index["time"] = with_date_column(index["time"], file)
        require_memory(path, CELL_BYTES * 4 * file.rows)
        for chunk in file.read([tag, value, *index["time"], *index["episode"]]):
            require(all(isinstance(it, pa.Array) for it in chunk.values()), f"{path} needs one reading in each row.")
            if file.typed_by_hand:
                refuse_totals(path, chunk, row)
            columns = [Column(str(path), name, has_decimal_commas(chunk[name][:10_000]), row) for name in index["time"]]
            times, tags = (
                self.times.read(columns, [chunk[name] for name in index["time"]]),
                self.tags.numbers(chunk[tag]),
            )
            ids = (
                self.ids.numbers(episode_ids(path, [chunk[it] for it in index["episode"]]))
                if index["episode"]
                else 0 * tags
            )
            unplaced = np.isnan(times).reshape(len(tags), -1).any(1) | np.isnan(tags + ids)
            if (lacking := unplaced & trim_text(chunk[value]).is_valid().to_numpy(False)).any():
                raise UserError(f"{path}, row {row + lacking.argmax()}, has a value but no time, tag or episode id.")
            self.growing["time"].add(times[~unplaced])
            for name, array in (("tag", tags), ("episode", ids), ("row", row + np.arange(len(tags)))):
                self.growing[name].add(array[~unplaced].astype(np.int32))
            self.values.append(
                without_markers(chunk[value].filter(~unplaced), (*self.env.missing.texts, *MISSING_WORDS))
            )
            row += len(tags)

    def to_wide(self) -> TableFile:
        require(self.growing["tag"].count, f"{self.source} has no row with a reading.")
        self.arrays = {name: growing.to_array() for name, growing in self.growing.items()}
        self.arrays["time"] = self.times.finish(self.arrays["time"])
        if not (self.times.dated or self.times.clock_only):
            require_seconds(self.env, self.index["time"][0], self.arrays["time"])
        self.row_numbers: dict[str, np.ndarray] = {}
        names = [self.index["time"][0], *self.index["episode"][:1], *self.tags.labels]
        return TableFile(names, 0, 0, self._read, row_numbers=self.row_numbers)

    def wide_mapping(self) -> Mapping[str, Any]:
        return self.env.mapping | {role: names[:1] for role, names in self.index.items()}

    def _read(self, used: list[str]) -> Iterator[ColumnChunk]:
        tags = {name: self.tags.codes[name] for name in used if name in self.tags.codes}
        rows = np.flatnonzero(np.isin(self.arrays["tag"], list(tags.values())))
        rows = rows[
            np.argsort(self.arrays["tag"][rows].astype(np.min_scalar_type(len(self.tags.labels))), kind="stable")
        ]
        tag, ids, time = (self.arrays[name][rows] for name in ("tag", "episode", "time"))
        if self.times.dated:
            time = _without_clock_changes(time, (tag[1:] == tag[:-1]) & (ids[1:] == ids[:-1]))
        has_reward = self.env.mapping.get("reward") or conventional_roles(used)["reward"]
        period = (
            None if has_reward else self.env.period_seconds
        )  # rewards are summed later, so all their rows must stay
        slot = grid_steps(time, period) * period if period else time  # so that unaligned tags do not multiply the rows
        order = np.lexsort((time, ids) if ids.any() else (time,))
        is_new = np.append(True, (np.diff(slot[order]) != 0) | (np.diff(ids[order]) != 0))
        firsts, wide_row = order[is_new], np.empty(len(order), np.int64)
        wide_row[order] = np.cumsum(is_new) - 1
        require_memory(self.source, CELL_BYTES * len(firsts) * len(used))

        kinds = {cells.type for cells in self.values}
        values = pa.concat_arrays([cells.cast(pa.large_string()) if len(kinds) > 1 else cells for cells in self.values])
        has_value = (values.is_valid() if is_text(values) else pc.invert(values.is_null(nan_is_null=True))).to_numpy(
            False
        )
        seconds = slot[firsts]
        chunk = {
            self.index["time"][0]: pa.array(np.rint(seconds * 1e6).astype("M8[us]") if self.times.dated else seconds)
        }
        chunk |= {name: pa.array(ids[firsts]) for name in self.index["episode"][:1]}
        self.row_numbers |= dict.fromkeys(chunk, self.arrays["row"][rows[firsts]])
        for name, code in tags.items():
            own = np.arange(*np.searchsorted(tag, [code, code + 1]))
            own = own[has_value[rows[own]]]
            own = own[np.lexsort((time[own], wide_row[own]))]
            latest = np.append(np.diff(wide_row[own]) != 0, True)[: len(own)]
            if twice := np.count_nonzero(~latest[:-1] & (np.diff(time[own]) == 0)):
                warn(
                    f"{name} has {twice:,} duplicates: readings at a time at which it has one already. The last counts."
                )
            source = rows[firsts]
            source[wide_row[own[latest]]] = rows[own[latest]]
            chunk[name] = values.take(pa.array(source, mask=np.bincount(wide_row[own], minlength=len(source)) == 0))
            self.row_numbers[name] = self.arrays["row"][source]
        self.values.clear()
        yield chunk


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
