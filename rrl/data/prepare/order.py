"""Puts a table's rows in order, and finds the episode ends and the holes that its ids, times and files show."""

import numpy as np

from rrl.core import require, warn
from rrl.data.prepare.table import END_FLAGS, LONG_GAP, RowTable, usual_step

PAIRS = 1000  # how many pairs of rows are sampled to measure how observations change
CLOCK_SHARE = 0.1  # if more of the times than this step back, the rows are out of order, and the clock is not at fault
JUMP_FACTOR = 2.5  # a jump is this many times the 95th percentile of an entry's change
REMEDY = "Add an episode id, or env.columns.time=[] if the rows are in order already."


def order_rows(table: RowTable, period: float | None, notes: list[str]) -> None:
    """Sorts `table`, and adds `break` and `cut` to it. Afterwards its times never decrease within an episode."""
    arrays = table.arrays
    streams = _streams(table, notes)
    order = np.argsort(streams, kind="stable").astype(np.min_scalar_type(-2 * len(table)))
    ends = np.append(np.diff(streams[order]) != 0, True)
    scattered = bool(np.count_nonzero(np.diff(streams)) >= np.count_nonzero(ends))
    if scattered:
        notes.append("Rows with the same episode id are not adjacent, and are put together.")
    _warn_of_duplicates(table, likely=scattered or ("time" in arrays and bool((np.diff(arrays["time"]) <= 0).any())))
    if "time" in arrays:
        order = _sort_by_time(table, streams, order, ends, notes)
    has_ids = arrays.pop("episode", None) is not None
    if (order[1:] < order[:-1]).any():
        table.take(order)
    arrays["cut"] = _cut_at_holes(table, ends, period, notes) if "time" in arrays else np.zeros_like(ends)
    if has_ids or ends[:-1].any():
        arrays["break"] = ends


def _streams(table: RowTable, notes: list[str]) -> np.ndarray:
    """`[N]` numbers, of which no episode has two."""
    arrays = table.arrays
    files, ids, time = arrays["file"], arrays.get("episode"), arrays.get("time")
    if ids is None:
        marks_ends = "next_observation" in arrays or "start" in arrays
        if marks_ends or not files[-1]:
            return np.zeros_like(files)
        if time is not None and table.dated and _files_follow_each_other(files, time):
            notes.append("The files' times follow each other, so an episode may go on into the next file.")
            return np.zeros_like(files)
        notes.append("With no episode id, each file's end also ends an episode.")
        return files
    if files[-1] and not _ids_span_files(ids, time):
        notes.append("The episode ids start over in each file, so no episode goes on into the next.")
        return files.astype(np.int64) * (int(ids.max()) + 1) + ids
    return ids


def _files_follow_each_other(files: np.ndarray, time: np.ndarray) -> bool:
    """Whether they are one log, saved by day or month: no two overlap, and some file starts where another stops."""
    starts = np.flatnonzero(np.diff(files, prepend=-1.0))
    first, last = np.minimum.reduceat(time, starts), np.maximum.reduceat(time, starts)
    between = np.sort(first)[1:] - last[first.argsort()][:-1]
    return bool(len(between) and 0 < between.min() <= 1.5 * (usual_step(np.abs(np.diff(time))) or 0))


def _ids_span_files(ids: np.ndarray, time: np.ndarray | None) -> bool:
    if time is None:
        return bool(0 < np.count_nonzero(np.diff(ids)) == ids.max())
    return not _has_repeated_times(ids, time, np.lexsort((time, ids)))


def _has_repeated_times(streams: np.ndarray, time: np.ndarray, order: np.ndarray) -> bool:
    return bool(((np.diff(time[order]) == 0) & (np.diff(streams[order]) == 0)).any())


def _sort_by_time(
    table: RowTable, streams: np.ndarray, order: np.ndarray, ends: np.ndarray, notes: list[str]
) -> np.ndarray:
    """`order`, sorted by time unless it is the clock that is wrong. Sets `ends` where the time starts over."""
    arrays, time = table.arrays, table.arrays["time"]
    times = time[order]
    back = (times[1:] < times[:-1]) & ~ends[:-1]
    if not (count := np.count_nonzero(back)):
        return order
    if count > (1 - CLOCK_SHARE) * np.count_nonzero(~ends[:-1]):
        notes.append("The newest row comes first, so the rows are reversed.")
        return _sort_by_time(table, streams, order[np.lexsort((-order, streams[order]))], ends, notes)
    flagged = table.any_of(*END_FLAGS)[order[:-1][back]] | table.any_of("start")[order[1:][back]]
    if flagged.all() and 2 * count < len(time):
        ends[:-1] |= back  # each episode has its own clock
        return order
    by_time = np.lexsort((time, streams)).astype(order.dtype)
    repeats = _has_repeated_times(streams, time, by_time)
    if repeats and (times[1:][back] == times[0]).all() and times[0] == np.nanmin(time):
        ends[:-1] |= back
        notes.append(f"{count:,} episodes end where the time column starts over.")
        return order
    within_files = np.count_nonzero(back & (np.diff(arrays["file"][order]) == 0))
    is_rare = count <= max(1, CLOCK_SHARE * len(time))
    if is_rare and (repeats or (within_files and _clock_is_wrong(table, order, by_time, ends))):
        found = f"{count:,} times, first at {table.place(order[1:][back.argmax()])}"
        notes.append(f"The clock steps back or wraps around {found}. The file's order is kept.")
        return order
    require(not repeats, f"The time column repeats values and also runs backwards, so the order is unclear. {REMEDY}")
    roughness = [_changes(arrays["observation"], it).clip(max=3).mean() for it in (by_time, order)]
    problem = "The observations are in the file's order, and not in that of the time column"
    is_temperature = table.names["time"] == ["T"] and (time % 1).any()
    require(roughness[0] <= 2 * roughness[1] and not is_temperature, f"{problem}. {REMEDY}")
    notes.append("The rows are sorted by the time column.")
    return by_time


def _clock_is_wrong(table: RowTable, order: np.ndarray, by_time: np.ndarray, ends: np.ndarray) -> bool:
    """Sorting rows that were written late closes the holes that they left. After a clock's step it does not."""
    time, inner = table.arrays["time"], ~ends[:-1]
    as_written, as_sorted = np.diff(time[order])[inner], np.diff(time[by_time])[inner]
    step, steps_back = usual_step(as_written) or 0, np.count_nonzero(as_written < 0)
    successor = np.empty_like(order)
    successor[order] = np.roll(order, -1)
    separated = np.count_nonzero((successor[by_time[:-1]] != by_time[1:]) & inner)
    if separated > 3 * steps_back:  # sorting would interleave two stretches
        return bool((as_sorted < 0.75 * step).sum() > ((as_written > 0) & (as_written < 0.75 * step)).sum())
    # A counter that wraps around leaves a hole in the sorted times. Dates do not wrap.
    holes = [np.count_nonzero(gaps > LONG_GAP * step) for gaps in (as_sorted, as_written)]
    return not table.dated and bool(holes[0] > holes[1])


def _changes(observations: np.ndarray, order: np.ndarray, pairs: np.ndarray | None = None) -> np.ndarray:
    """`[P, D]`: the changes between sampled neighbours in this `order`, or those at `pairs`, in standard deviations."""

    def rows(at: np.ndarray) -> np.ndarray:
        return observations[order[at]].reshape(len(at), -1)[:, :100].astype(float)

    sample = np.linspace(0, len(order) - 2, PAIRS).astype(int)
    pairs, spread = sample if pairs is None else pairs, np.ma.masked_invalid(rows(sample)).std(0).filled(0)
    return np.nan_to_num(np.abs(rows(pairs + 1) - rows(pairs)) / (spread + 1e-30))


def _cut_at_holes(table: RowTable, ends: np.ndarray, period: float | None, notes: list[str]) -> np.ndarray:
    """The `[N]` rows that a long hole follows, or a step of the clock at which the observations jump too."""
    time, cuts = table.arrays["time"], np.zeros_like(ends)
    inner = ~(ends | table.any_of(*END_FLAGS) | np.roll(table.any_of("start"), -1))[:-1]
    gaps = np.diff(time)
    if 4 * np.count_nonzero((gaps == 0) & inner) > len(gaps):
        remedy = "If several systems logged them, add the column with their id to env.columns.episode."
        notes.append(f"Many rows of an episode share a time. {remedy}")
    if not (step := usual_step(gaps[inner])):
        return cuts
    cuts[:-1] = inner & (gaps > LONG_GAP * max(step, period or 0) * (1 + 1e-6))
    if count := np.count_nonzero(cuts):
        first = table.place(int(cuts.argmax()))
        notes.append(f"Episodes are cut at {count:,} holes of more than {LONG_GAP} steps, the first after {first}.")
    if not period and (short := np.count_nonzero(inner & ~cuts[:-1] & (gaps > 1.5 * step))):
        notes.append(f"The time column skips ahead by up to {LONG_GAP} steps {short:,} times. env.period fills those.")
    if len(back := np.flatnonzero(inner & (gaps < 0))):
        observations, every = table.arrays["observation"], np.arange(len(time))
        usual = np.quantile(_changes(observations, every), 0.95, axis=0)
        jumps = _changes(observations, every, back)[:, usual > 0] > JUMP_FACTOR * usual[usual > 0]
        cuts[back] = 2 * jumps.sum(1) > jumps.shape[1]
        if count := np.count_nonzero(cuts[back]):
            notes.append(f"Episodes are cut at {count:,} steps of the clock, where the observations jump too.")
        table.arrays["time"] = time + np.cumsum(np.append(0, np.where(inner & (gaps < 0), step - gaps, 0)))
    return cuts


def _warn_of_duplicates(table: RowTable, likely: bool) -> None:
    """Equal rows are a fault if they share a date, or an id and a time, or if nearly all rows come exactly twice."""
    arrays, half = table.arrays, len(table) // 2
    actions = arrays["action"]
    if not likely and not (half > 10 and np.array_equal(actions[:half], actions[half : 2 * half], equal_nan=True)):
        return
    rng, keys = np.random.default_rng(0), np.zeros(len(table), np.uint64)
    for name in ("episode", "time", "observation", "action", "reward"):
        for column in arrays[name].reshape(len(table), -1).T[:8] if name in arrays else ():
            bits = column.astype(np.float64).view(np.uint64)
            keys = (keys ^ bits ^ (bits >> np.uint64(32))) * (rng.integers(2**63, dtype=np.uint64) | np.uint64(1))
            keys ^= keys >> np.uint64(29)
    counts = np.unique(keys, return_counts=True)[1]
    certain = table.dated or {"episode", "time"} <= arrays.keys()
    if (extra := len(table) - len(counts)) and (certain or (len(counts) > 10 and np.mean(counts == 2) > 0.9)):
        warn(f"{extra:,} rows are duplicates of earlier rows. If a log was appended twice, remove the copy.")
