"""`env.period`: resamples a log to a regular step. No reading is ever taken from a later time."""

import re

import numpy as np

from rrl.config import EnvConfig
from rrl.core import UserError, normalize_name, require
from rrl.data import require_memory
from rrl.data.prepare.table import END_FLAGS, RowTable, has_nan, usual_step

ROUNDING = 1e-6  # of a period: a reading that is this little late still counts as on time


def require_seconds(env: EnvConfig, column: str, time: np.ndarray) -> None:
    """A period with a unit, on a time column of plain numbers, works only if those are seconds."""
    if not ((period := env.period_seconds) and str(env.period).strip()[-1].isalpha()):
        return
    other_unit = re.search(r"(^|_)(ms|us|ns|millis\w*|min(ute)?s?|h|hrs?|hours?|d|days?)$", normalize_name(column))
    step = usual_step(np.diff(time)) or period
    if other_unit or np.nanmax(np.abs(time)) > 1e11 or not 1 / 50 < period / step < 100_000:
        problem = f"env.period={env.period} has a unit, but {column} holds numbers that do not look like seconds"
        raise UserError(f"{problem}. Give the period as a plain number in that column's units, or set env.time_format.")


def grid_steps(time: np.ndarray, period: float) -> np.ndarray:
    """For each time, the number of the first multiple of `period` that is not before it."""
    time = time.astype(np.float64)
    steps = np.ceil((time - 2 * np.spacing(np.abs(time))) / period - ROUNDING)
    require(np.abs(steps).max() < 2**53, "env.period is too short for this time column.")
    return steps.astype(np.int64)


def resample(table: RowTable, period: float, fill_holes: bool, notes: list[str]) -> None:
    """Each multiple of `period` gets the latest reading of the period before it, and the rewards of the one after it.

    A step whose period has no row repeats the step before with `fill_holes`, and otherwise has missing readings.
    """
    arrays = table.arrays
    require("time" in arrays, "env.period needs a time column. Name it: env.columns.time=NAME.")
    arrays["time"] = arrays["time"][np.maximum.accumulate(np.where(np.isnan(arrays["time"]), 0, np.arange(len(table))))]
    last = table.last_rows()
    if arrays.pop("next_observation", None) is not None:
        arrays["break"] = last & ~arrays["cut"]
    step, episode, stops = grid_steps(arrays["time"], period), np.cumsum(last) - last, np.flatnonzero(last)
    starts = np.append(0, stops[:-1] + 1)
    lengths = step[stops] - step[starts] + 1
    row_bytes = sum(array[:1].nbytes for array in arrays.values())
    require_memory(f"The log at env.period={period:g} s", 3 * row_bytes * lengths.sum(dtype=float))
    first_new = np.cumsum(lengths) - lengths
    target, count = step + (first_new - step[starts])[episode], int(lengths.sum())  # each row's new row

    def latest(rows: np.ndarray) -> np.ndarray:
        """For each new row, the last of these old `rows` that falls in its period, or -1."""
        found = np.full(count, -1)
        np.maximum.at(found, target[rows], rows)
        return found

    own = latest(np.arange(len(table)))
    source = np.maximum.accumulate(own)
    new = {name: array[source] for name, array in arrays.items()}
    for name in table.readings:
        if has_nan(arrays[name]) or not fill_holes:
            new[name] = new[name].astype(np.result_type(new[name], np.float32))
            for values, column in zip(
                arrays[name].reshape(len(table), -1).T, new[name].reshape(count, -1).T, strict=True
            ):
                found = latest(np.flatnonzero(~np.isnan(values)))
                found = found[target[source]] if fill_holes else found
                column[:] = np.where(found < 0, np.nan, values[found])
    if "reward" in arrays:
        between = -grid_steps(-arrays["time"], period) < step
        earner, logged = np.maximum(target - between, first_new[episode]), ~np.isnan(arrays["reward"])
        new["reward"] = np.bincount(earner[logged], arrays["reward"][logged], count)
        new["reward"][np.setdiff1d(earner[~logged], earner[logged])] = np.nan  # all the period's reward cells are empty
    for name in {*END_FLAGS, "break", "cut", "start"} & arrays.keys():
        rows = starts if name == "start" else stops
        new[name] = np.zeros(count, dtype=bool)
        new[name][target[rows]] = arrays[name][rows]
    empty = f", of which {np.count_nonzero(own < 0):,} had no row of their own" * int((own < 0).any())
    notes.append(f"env.period turns {len(table):,} rows into {count:,} steps{empty}.")
    table.arrays = new
