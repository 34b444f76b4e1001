"""Brings each episode's rows together and in order, from ids, times and files."""

from collections.abc import Mapping

import numpy as np

from rrl.core import require

END_FLAGS = ("terminated", "truncated", "done", "end")
LONG_GAP = 5  # times the usual time between rows
SAMPLE = 1000  # pairs of rows, by which two orders are compared


def put_in_order(arrays: Mapping[str, np.ndarray], notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The N rows' order, and `[N]` in that order: the last rows of episodes, if ids, times or files tell of any."""
    files, ids, time = arrays["file"], arrays.get("episode"), arrays.get("time")
    if ids is None:
        seamless = "next_observation" in arrays or "start" in arrays
        streams = np.zeros_like(files) if seamless else files
        notes += ["With no episode id, each file's end also ends an episode."] * bool(streams[-1])
    elif files[-1] and not _ids_span_files(ids, time):
        streams = files.astype(np.int64) * (int(ids.max()) + 1) + ids
        notes.append("The episode ids start over in each file, so no episode goes on into the next.")
    else:
        streams = ids
    order = np.argsort(streams, kind="stable").astype(np.min_scalar_type(-2 * len(files)))
    ends = np.append(np.diff(streams[order]) != 0, True)
    if np.count_nonzero(np.diff(streams)) >= np.count_nonzero(ends):
        notes.append("Rows with the same episode id lie apart, and are put together.")
    if time is not None:
        order = _by_time(arrays, streams, order, ends, notes)
    return order, ends if ids is not None or ends[:-1].any() else None


def _ids_span_files(ids: np.ndarray, time: np.ndarray | None) -> bool:
    if time is None:
        return bool(0 < np.count_nonzero(np.diff(ids)) == ids.max())
    return not _repeats(ids, time, np.lexsort((time, ids)))


def _repeats(streams: np.ndarray, time: np.ndarray, order: np.ndarray) -> bool:
    return bool(((np.diff(time[order]) == 0) & (np.diff(streams[order]) == 0)).any())


def _by_time(
    arrays: Mapping[str, np.ndarray], streams: np.ndarray, order: np.ndarray, ends: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Adds to `ends` where the time starts over, or leaps from one file to the next."""
    time, remedy = arrays["time"], "Add an episode id, or env.columns.time=[] if the rows are in order already."
    given = time[order]
    falls = (given[1:] < given[:-1]) & ~ends[:-1]
    flagged = [arrays[role][order[:-1][falls]] for role in END_FLAGS if role in arrays]
    flagged += [arrays["start"][order[1:][falls]]] if "start" in arrays else []
    if flagged and np.logical_or.reduce(flagged).all() and 2 * np.count_nonzero(falls) < len(time):
        ends[:-1] |= falls  # each episode has its own clock
    elif falls.any():
        in_time = np.lexsort((time, streams)).astype(order.dtype)
        if _repeats(streams, time, in_time):
            require(
                (given[1:][falls] == np.nanmin(time)).all(),
                f"The time column repeats values and also runs backwards, so the rows' order is unclear. {remedy}",
            )
            ends[:-1] |= falls
            notes.append(f"{np.count_nonzero(falls):,} episodes end where the time column starts over.")
        else:
            require(
                _roughness(arrays["observation"], in_time) <= 2 * _roughness(arrays["observation"], order),
                f"The observations follow each other in the file's order, and not in that of the time column. {remedy}",
            )
            order, given = in_time, time[in_time]
            notes.append("The rows are sorted by the time column.")
    gaps = np.diff(given)
    if 4 * np.count_nonzero((gaps == 0) & ~ends[:-1]) > len(gaps):
        notes.append(
            "Many rows of an episode share a time. If several systems logged them, add theirs to env.columns.episode."
        )
    usual = gaps[:: 1 + len(gaps) // 100_000][~ends[:-1][:: 1 + len(gaps) // 100_000]]
    if len(usual := usual[usual > 0]):
        step, files = np.median(usual), arrays["file"][order]
        ends[:-1] |= (gaps > LONG_GAP * step) & (files[1:] != files[:-1])
        counts = np.mean(usual == step) > 0.5  # a clock that jitters is given more room
        if lost := np.count_nonzero((gaps > (1.5 if counts else LONG_GAP) * step) & ~ends[:-1]):
            notes.append(
                f"The time column skips ahead {lost:,} times. If rows are missing there, end an episode at each."
            )
    return order


def _roughness(observations: np.ndarray, order: np.ndarray) -> float:
    pairs = np.linspace(0, len(order) - 2, SAMPLE).astype(int)
    before, after = (observations[order[pairs + step]].reshape(SAMPLE, -1)[:, :100].astype(float) for step in (0, 1))
    return float((np.abs(after - before) / (before.std(0) + 1e-30)).clip(max=3).mean())
