"""Turns a table's arrays into episodes: sorts the rows, finds the ends, and tells termination from truncation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rrl.core import UserError, require
from rrl.data import Episodes
from rrl.data.prepare.rows import Rows, episode_end_warnings, find_episodes

END_FLAGS = ("terminated", "truncated", "done", "end")
LONG_GAP = 5  # a long gap in the time column, as a multiple of the median step
PAIRS = 1000  # how many pairs of rows are sampled to compare two row orders


class _LazyRows:
    """`array[rows]`, but the rows are copied only when it is sliced."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self.array, self.rows, self.shape, self.dtype = array, rows, (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.array[self.rows[rows]]


def to_episodes(arrays: dict[str, np.ndarray], time_limit: int | None, ends: str | None) -> tuple[Episodes, list[str]]:
    """The episodes, and notes for the user. Empties `arrays`. `ends` is the setting `env.ends`."""
    notes: list[str] = []
    order, breaks = _sort_rows(arrays, notes)
    for role in ("episode", "time", "file"):
        arrays.pop(role, None)
    frames, successors = arrays.pop("observation"), arrays.pop("next_observation", None)
    columns = {role: arrays.pop(role)[order] for role in list(arrays)}
    if "start" in columns:
        breaks = np.append(columns.pop("start")[1:], True) | (False if breaks is None else breaks)
    frame_rows, next_frames, complete = order, None if successors is None else _LazyRows(successors, order), None
    if (blank := columns.pop("blank")).any():
        steps, leading = np.flatnonzero(~blank), bool(blank[0])
        breaks, complete = _ends_from_blank_rows(columns, blank, breaks, notes)
        columns = {role: column[steps] for role, column in columns.items()}
        frame_rows, next_frames = order[steps - leading], _LazyRows(frames, order[steps + (complete & (not leading))])

    all_false = np.zeros(len(frame_rows), dtype=bool)
    terminated, truncated, done = (columns.get(role) for role in ("terminated", "truncated", "done"))
    ambiguous = terminated is None and (done is None or truncated is None)
    if ends and not ambiguous:
        raise UserError("This data says how its episodes end, so env.ends does not apply. Set it to null.")
    if done is not None and terminated is not None:
        truncated = done & ~terminated | (all_false if truncated is None else truncated)
    elif done is not None:
        terminated = done & ~(all_false if truncated is None else truncated)
    rewards = columns.get("reward", all_false.astype(np.float32))
    flags = all_false if terminated is None else terminated, truncated, columns.get("end")
    rows = Rows(_LazyRows(frames, frame_rows), columns["action"], rewards, *flags, next_frames, breaks)
    episodes = find_episodes(rows, time_limit, notes)
    if complete is not None:
        episodes = replace(episodes, complete=complete[episodes.last_steps])
    if ambiguous:
        notes += _infer_terminals(episodes, done is not None, truncated, time_limit, ends)
    return episodes, notes + episode_end_warnings(episodes, time_limit, inferred=ambiguous)


def _sort_rows(arrays: Mapping[str, np.ndarray], notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The `[N]` sorting indices, and in that order `[N]` episode-end flags, if ids, times or files show any ends."""
    files, ids, time = arrays["file"], arrays.get("episode"), arrays.get("time")
    if ids is None:
        marks_ends = "next_observation" in arrays or "start" in arrays
        streams = np.zeros_like(files) if marks_ends else files
        notes += ["With no episode id, each file's end also ends an episode."] * bool(streams[-1])
    elif files[-1] and not _ids_span_files(ids, time):
        streams = files.astype(np.int64) * (int(ids.max()) + 1) + ids
        notes.append("The episode ids start over in each file, so no episode goes on into the next.")
    else:
        streams = ids
    order = np.argsort(streams, kind="stable").astype(np.min_scalar_type(-2 * len(files)))
    ends = np.append(np.diff(streams[order]) != 0, True)
    if np.count_nonzero(np.diff(streams)) >= np.count_nonzero(ends):
        notes.append("Rows with the same episode id are not adjacent, and are put together.")
    if time is not None:
        order = _sort_by_time(arrays, streams, order, ends, notes)
    return order, ends if ids is not None or ends[:-1].any() else None


def _ids_span_files(ids: np.ndarray, time: np.ndarray | None) -> bool:
    if time is None:
        return bool(0 < np.count_nonzero(np.diff(ids)) == ids.max())
    return not _has_repeated_times(ids, time, np.lexsort((time, ids)))


def _has_repeated_times(streams: np.ndarray, time: np.ndarray, order: np.ndarray) -> bool:
    return bool(((np.diff(time[order]) == 0) & (np.diff(streams[order]) == 0)).any())


def _sort_by_time(
    arrays: Mapping[str, np.ndarray], streams: np.ndarray, order: np.ndarray, ends: np.ndarray, notes: list[str]
) -> np.ndarray:
    """`order`, sorted by time if needed. Sets `ends` where the time restarts, or jumps between two files."""
    time, remedy = arrays["time"], "Add an episode id, or env.columns.time=[] if the rows are in order already."
    times = time[order]
    resets = (times[1:] < times[:-1]) & ~ends[:-1]
    flagged = [arrays[role][order[:-1][resets]] for role in END_FLAGS if role in arrays]
    flagged += [arrays["start"][order[1:][resets]]] if "start" in arrays else []
    if flagged and np.logical_or.reduce(flagged).all() and 2 * np.count_nonzero(resets) < len(time):
        ends[:-1] |= resets  # each episode has its own clock
    elif resets.any():
        by_time = np.lexsort((time, streams)).astype(order.dtype)
        if _has_repeated_times(streams, time, by_time):
            problem = "The time column repeats values and also runs backwards, so the rows' order is unclear"
            require((times[1:][resets] == np.nanmin(time)).all(), f"{problem}. {remedy}")
            ends[:-1] |= resets
            notes.append(f"{np.count_nonzero(resets):,} episodes end where the time column starts over.")
        else:
            smooth = _roughness(arrays["observation"], by_time) <= 2 * _roughness(arrays["observation"], order)
            require(smooth, f"The observations are in the file's order, and not in that of the time column. {remedy}")
            order, times = by_time, time[by_time]
            notes.append("The rows are sorted by the time column.")
    gaps = np.diff(times)
    if 4 * np.count_nonzero((gaps == 0) & ~ends[:-1]) > len(gaps):
        remedy = "If several systems logged them, add the column with their id to env.columns.episode."
        notes.append(f"Many rows of an episode share a time. {remedy}")
    stride = 1 + len(gaps) // 100_000
    usual = gaps[::stride][~ends[:-1][::stride]]
    if len(usual := usual[usual > 0]):
        step, files = np.median(usual), arrays["file"][order]
        ends[:-1] |= (gaps > LONG_GAP * step) & (files[1:] != files[:-1])
        is_counter = np.mean(usual == step) > 0.5  # unlike a step counter, a jittery clock gets a wider tolerance
        if skips := np.count_nonzero((gaps > (1.5 if is_counter else LONG_GAP) * step) & ~ends[:-1]):
            notes.append(f"The time column skips ahead {skips:,} times. If rows are missing, end an episode at each.")
    return order


def _roughness(observations: np.ndarray, order: np.ndarray) -> float:
    """The mean change between consecutive observations in this `order`, in standard deviations."""
    pairs = np.linspace(0, len(order) - 2, PAIRS).astype(int)
    before, after = (observations[order[pairs + step]].reshape(PAIRS, -1)[:, :100].astype(float) for step in (0, 1))
    return float((np.abs(after - before) / (before.std(0) + 1e-30)).clip(max=3).mean())


def _ends_from_blank_rows(
    columns: Mapping[str, np.ndarray], blank: np.ndarray, breaks: np.ndarray | None, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """For each row with an action: whether it ends an episode, and whether its next observation was logged.

    A blank row has only an observation. It is its episode's last row, or its first if the table starts with one.
    """
    flags = [columns[role] for role in END_FLAGS if role in columns]
    is_last = np.append(np.zeros(len(blank) - 1, dtype=bool), True) if breaks is None else breaks
    is_first, before_blank = np.roll(is_last, 1), np.append(blank[1:], False) & ~is_last
    if not blank[0]:
        for flag in flags:
            flag |= before_blank & np.roll(flag, -1)
    flagged = np.roll(np.logical_or.reduce([np.zeros_like(blank), *flags]), 1)
    expected = (is_first if blank[0] else is_last) | flagged | (breaks is None and not flags)
    if misplaced := np.count_nonzero(blank & ~expected) + blank[0] * np.count_nonzero((is_first | flagged) & ~blank):
        rule = "A row with no action must be its episode's last, or the first of every episode"
        raise UserError(f"{rule}, but {misplaced:,} are not. Fill in their actions, or end an episode at each.")
    leading = "Each episode starts with a row that has no action, so a row's action and reward lead TO its observation."
    trailing = f"{np.count_nonzero(blank):,} rows with no action are their episodes' final observations."
    notes.append(leading if blank[0] else trailing)
    return (is_last | before_blank)[~blank], (blank[0] | ~is_last)[~blank]


def _infer_terminals(
    episodes: Episodes, has_done: bool, truncated: np.ndarray | None, time_limit: int | None, ends: str | None
) -> list[str]:
    """Sets `episodes.terminated` for a file that has only `done`, or no such flag. Returns notes on what it assumed."""
    lengths, last = episodes.lengths, episodes.last_steps
    limit, longest = time_limit, int(lengths.max())
    if has_done:
        ended = episodes.terminated[last] & (lengths != (limit if limit != 1 else None))
        rule = "`done` does not tell a true end from a time limit"
    else:
        if np.count_nonzero(lengths == longest) > max(1, len(lengths) / 10):
            limit = longest
        ended = lengths < (limit or 0) if truncated is None else ~truncated[last]
        ended[-1] &= bool(episodes.complete[-1] and ended[:-1].any())  # the log may stop in mid-episode
        ended |= longest == 1 and not episodes.complete.any()  # one-step episodes, as in a bandit's log
        rule = "No column marks true ends"
    if ends:
        possible = episodes.terminated[last] if has_done else True if truncated is None else ~truncated[last]
        ended = possible & np.full(len(last), ends == "terminated")
    if ends == "truncated":
        episodes.terminated[:] = False
    episodes.terminated[last] = ended
    if ends:
        return []
    count = np.count_nonzero(ended)
    which = f" (those that stop before {limit:,} steps)" if count and limit and truncated is None else ""
    assumed = f"{count:,} episodes are taken to have terminated{which}, and {len(last) - count:,} to be truncated"
    return [f"{rule}. {assumed} by a time limit. If not, set env.ends=terminated or env.ends=truncated."]
