"""`env.period`: resamples a log to a regular step. No reading is ever taken from a later time."""

import re

import numpy as np

from rrl.config import EnvConfig
from rrl.core import UserError, normalize_name, require
from rrl.data import require_memory
from rrl.data.prepare.table import END_FLAGS, RowTable, has_nan, usual_step

ROUNDING = 1e-6  # of a period: a reading that is this little late still counts as on time
LATE, IRREGULAR = (
    0.1,
    0.02,
)  # of a regular log's step; of the rows, which share a tick of its clock if it is not regular
EPOCHS, DAYS = (25_569, 719_529), 47_500  # the number of 1970's first day in Excel and in MATLAB; the days until 2100


def in_seconds(env: EnvConfig, column: str, time: np.ndarray) -> np.ndarray:
    """A period with a unit, on a time column of plain numbers, works only if those are seconds or serial dates."""
    if not ((period := env.period_seconds) and str(env.period).strip()[-1].isalpha()):
        return time
    other_unit = re.search(r"(^|_)(ms|us|ns|millis\w*|min(ute)?s?|h|hrs?|hours?|d|days?)$", normalize_name(column))
    step = usual_step(np.diff(time)) or period
    span = np.nanmax(time) - (earliest := np.nanmin(time))
    for epoch in (it for it in EPOCHS if it < earliest < it + DAYS):
        if period / step > 80_000 or (period / step > 1_000 and span < 20 * period):
            return np.round((time.astype(np.float64) - epoch) * 86_400, 3)
    if other_unit or np.nanmax(np.abs(time)) > 1e11 or not 1 / 50 < period / step < 100_000 or 0 < span < period / 2:
        problem = f"env.period={env.period} has a unit, but {column} holds numbers that do not look like seconds"
        raise UserError(f"{problem}. Give the period as a plain number in that column's units, or set env.time_format.")
    return time


def without_jitter(time: np.ndarray, period: float, series: np.ndarray, align: bool = False) -> np.ndarray:
    """A regular log's times, on their own grid. Otherwise a row that is a second late would miss its step.

    `series` numbers the clocks. With `align`, or a row for each period, one that is a little late counts as on time.
    """
    time, is_next = time.astype(np.float64), np.diff(series) == 0
    require(np.abs(time).max() / period < 2**53, "env.period is too short for this time column.")
    step = period / max(round(period / (usual_step(np.abs(np.diff(time))[is_next]) or period)), 1)
    turns, counts = 2 * np.pi * (time / step % 1), np.bincount(series).clip(min=1)
    cos, sin = (np.bincount(series, it(turns)) / counts for it in (np.cos, np.sin))
    phase, jitter = np.arctan2(sin, cos) / (2 * np.pi), np.sqrt(np.abs(1 - np.hypot(cos, sin))) / np.pi
    ticks = np.round(time / step - phase[series])
    if np.count_nonzero((np.diff(ticks) == 0) & (np.diff(time) != 0) & is_next) >= IRREGULAR * len(time):
        return time
    return (ticks + np.where(np.abs(phase) < jitter + LATE * (align or step == period), 0, phase)[series]) * step


def grid_steps(time: np.ndarray, period: float) -> np.ndarray:
    """For each time, the number of the first multiple of `period` that is not before it."""
    return np.ceil((time - 2 * np.spacing(np.abs(time))) / period - ROUNDING).astype(np.int64)


def resample(table: RowTable, period: float, fill_holes: bool, shifted: bool, notes: list[str]) -> None:
    """Each multiple of `period` gets the latest reading of the period before it, and the rewards from that row on.

    A step whose period has no row repeats the step before with `fill_holes`, and otherwise has missing readings.
    """
    import pandas as pd  # imported late because it is slow to load

    arrays = table.arrays
    require("time" in arrays, "env.period needs a time column. Name it: env.columns.time=NAME.")
    arrays["time"] = arrays["time"][np.maximum.accumulate(np.where(np.isnan(arrays["time"]), 0, np.arange(len(table))))]
    last = table.last_rows()
    if arrays.pop("next_observation", None) is not None:
        arrays["break"] = last & ~arrays["cut"]
    episode, stops = np.cumsum(last) - last, np.flatnonzero(last)
    step, starts = grid_steps(without_jitter(arrays["time"], period, episode), period), np.append(0, stops[:-1] + 1)
    lengths = step[stops] - step[starts] + 1
    row_bytes = sum(array[:1].nbytes for array in arrays.values())
    require_memory(f"The log at env.period={period:g} s", 3 * row_bytes * lengths.sum(dtype=float))
    first_new = np.cumsum(lengths) - lengths
    target, count = step + (first_new - step[starts])[episode], int(lengths.sum())  # each row's new row
    own = pd.Series(np.arange(len(table))).groupby(target).last().reindex(range(count), fill_value=-1).to_numpy()
    source = np.maximum.accumulate(own)
    new = {name: array[source] for name, array in arrays.items()}
    for name in (it for it in table.readings if has_nan(arrays[it]) or not fill_holes):
        latest = pd.DataFrame(arrays[name].reshape(len(table), -1), copy=False).groupby(target).last()
        found = latest.reindex(target[source] if fill_holes else range(count))
        new[name] = found.to_numpy(np.result_type(arrays[name], np.float32), copy=True).reshape(new[name].shape)
    if "reward" in arrays:
        is_taken = (own[target] == np.arange(len(table))) | shifted  # if so, a row's reward came before its reading
        earner = np.where(is_taken | (target == first_new[episode]), target, target[source[target - 1]])
        counted = np.append(np.diff(arrays["time"]) != 0, True) | last
        counted |= 4 * np.count_nonzero(~counted) > len(table)  # then the clock is coarse, and no time is a repeat
        sums = pd.Series(arrays["reward"][counted], dtype=float).groupby(earner[counted]).sum(min_count=1)
        new["reward"] = sums.reindex(range(count), fill_value=0).to_numpy(copy=True)
    for name in {*END_FLAGS, "break", "cut", "start"} & arrays.keys():
        rows = starts if name == "start" else stops
        new[name] = np.zeros(count, dtype=bool)
        new[name][target[rows]] = arrays[name][rows]
    empty = f", of which {np.count_nonzero(own < 0):,} had no row of their own" * int((own < 0).any())
    notes.append(f"env.period turns {len(table):,} rows into {count:,} steps{empty}.")
    table.arrays = new
