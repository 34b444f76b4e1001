"""Turns a table's rows into episodes: finds their ends, and tells termination from truncation."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rrl.config import EnvConfig
from rrl.core import UserError, require, warn
from rrl.core.observations import map_parts
from rrl.data import Episodes
from rrl.data.prepare.missing import count_missing, hold_readings, refuse_missing
from rrl.data.prepare.order import order_rows
from rrl.data.prepare.resample import in_seconds, resample
from rrl.data.prepare.rows import NO_TIME_LIMIT, Rows, episode_end_warnings, find_episodes
from rrl.data.prepare.table import END_FLAGS, RowTable, usual_step


class TableEpisodes(NamedTuple):
    episodes: Episodes
    step_rows: np.ndarray  # [S]: the table's row of each step's action and reward
    frame_rows: np.ndarray  # [S]: the row of each step's observation
    final_rows: np.ndarray  # [E]: the row of each episode's final observation, or -1 if it has none of its own
    missing: dict[str, int]
    notes: list[str]
    period: float | None = None  # see `TableColumns`


class _LazyRows:
    """`array[rows]`, but the rows are copied only when it is sliced."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self.array, self.rows, self.shape, self.dtype = array, rows, (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.array[self.rows[rows]]


def _lazy(frames: Any, rows: np.ndarray) -> Any:
    return map_parts(lambda part: _LazyRows(part, rows), frames)


def to_episodes(table: RowTable, env: EnvConfig, time_limit: int | None) -> TableEpisodes:
    """The returned row numbers are those of `table` afterwards, when it is sorted and has lost its observations."""
    notes: list[str] = []
    if "time" in table.arrays and not table.dated:
        table.arrays["time"] = in_seconds(env, table.names["time"][0], table.arrays["time"])
    order_rows(table, period := env.period_seconds, notes)
    if period:
        resample(table, period, env.missing.hold is None, bool(env.action_shift), notes)
    times = table.arrays.pop("time", None)
    period = period or (usual_step(np.diff(times)) if times is not None and table.dated else None)
    del times
    table.arrays["blank"] = _first_rows(table) if env.action_shift else _blank_rows(table, env.missing.hold is not None)
    if (missing := count_missing(table)) and env.missing.hold is not None:
        hold_readings(table, env.missing.hold, notes)
    elif missing:
        refuse_missing(table, missing)

    arrays, breaks, cuts = table.arrays, table.arrays.get("break"), table.arrays["cut"]
    if "start" in arrays:
        breaks = np.append(arrays["start"][1:], True) | table.any_of("break")
    frames, successors, blank = table.pop_frames("observation"), table.pop_frames("next_observation"), arrays["blank"]
    steps = frame_rows = np.arange(len(table), dtype=np.min_scalar_type(-2 * len(table)))
    next_frames, final_rows = None if successors is None else _lazy(successors, steps), None
    if blank.any():
        steps, frame_rows, final_rows, breaks, cuts = _steps_between_blank_rows(table, breaks, notes)
        next_frames = _lazy(frames, np.where(final_rows < 0, frame_rows, final_rows))
    taken = steps if blank.any() else slice(None)
    columns = {role: arrays[role][taken] for role in ("action", "reward", *END_FLAGS) if role in arrays}

    all_false = np.zeros(len(steps), dtype=bool)
    terminated, truncated, done = (columns.get(role) for role in ("terminated", "truncated", "done"))
    ambiguous = terminated is None and (done is None or truncated is None)
    if env.ends and not ambiguous:
        _refuse_ends(table)
    if done is not None and terminated is not None:
        truncated = done & ~terminated | (all_false if truncated is None else truncated)
    elif done is not None:
        terminated = done & ~(all_false if truncated is None else truncated)
    rewards = columns.get("reward", all_false.astype(np.float32))
    flags = all_false if terminated is None else terminated, truncated, columns.get("end")
    rows = Rows(_lazy(frames, frame_rows), columns["action"], rewards, *flags, next_frames, breaks, cuts)
    require(len(steps), f"{table.files[0]} has no row with an action and all its readings.")
    episodes = find_episodes(rows, time_limit, notes)
    if "time" in table.names:  # its times show that it is one stretch
        notes = [note for note in notes if not note.startswith(NO_TIME_LIMIT + ", and")]
    last = episodes.last_steps
    if final_rows is not None:
        episodes = replace(episodes, complete=final_rows[last] >= 0)
    if ambiguous:
        notes += _infer_terminals(episodes, done is not None, truncated, cuts[last], time_limit, env.ends)
    notes += episode_end_warnings(episodes, None if cuts.any() else time_limit, inferred=ambiguous)
    finals = np.full(len(last), -1) if final_rows is None else final_rows[last]
    return TableEpisodes(episodes, steps, frame_rows, finals, missing, notes, period)


def _refuse_ends(table: RowTable) -> None:
    problem = "This data says how its episodes end, so env.ends does not apply. Leave it out."
    if columns := table.names.get("terminated"):
        problem += f" If {columns[0]} marks time limits and not true ends, set env.columns.truncated={columns[0]}."
    raise UserError(problem)


def _first_rows(table: RowTable) -> np.ndarray:
    """`[N]`. Under `env.action_shift`, they hold an episode's first observation, and no step."""
    require("next_observation" not in table.arrays, "env.action_shift does not apply to a log with next observations.")
    first = np.roll(table.any_of("break", "cut", *END_FLAGS), 1) | table.any_of("start")
    first[0] = True
    return first


def _blank_rows(table: RowTable, has_gaps: bool) -> np.ndarray:
    """`[N]`: the rows with no action that are their episode's last, or that are the first of every episode.

    Any other row with no action has a missing cell. In a log that `has_gaps`, so has a first row, unless it lacks its
    reward too.
    """
    blank = table.is_empty("action")
    if not blank.any():
        return blank
    require(not blank.all(), f"{table.files[0]} has no row with an action.")
    is_last, flagged = table.any_of("break", "cut") | np.roll(table.any_of("start"), -1), table.any_of(*END_FLAGS)
    is_last[-1] = True
    has_marks = bool({"break", "start", *END_FLAGS} & table.arrays.keys())
    if not (has_marks or has_gaps):  # only the blank rows can then show the ends
        alone = not (blank & np.roll(blank, 1)).any() and ("reward" in table.arrays or "time" not in table.names)
        unrewarded = "reward" not in table.arrays or not np.nan_to_num(table.arrays["reward"][blank & ~is_last]).any()
        if alone and unrewarded and (blank[0] or blank[-1]):
            return blank
    is_first = np.roll((is_last & ~table.arrays["cut"]) | flagged, 1)
    unrewarded = "reward" in table.arrays and not np.nan_to_num(table.arrays["reward"][is_first]).any()
    if has_marks and blank[is_first].all() and (unrewarded or not has_gaps):
        return blank & is_first
    return blank & (is_last | np.roll(flagged, 1)) & (np.arange(len(blank)) > 0)


def _steps_between_blank_rows(table: RowTable, breaks: np.ndarray | None, notes: list[str]) -> tuple[np.ndarray, ...]:
    """For each step: the rows of its action, its observation and its next one (or -1), and its `break` and `cut`."""
    arrays = table.arrays
    blank, cuts, leading = arrays["blank"], arrays["cut"], bool(arrays["blank"][0])
    is_last = cuts | (False if breaks is None else breaks)
    is_last[-1] = True
    if leading:
        blank = blank | np.roll(cuts, 1)  # the observation that its action was taken on is lost
        notes.append("A row's action and reward lead TO its observation (env.action_shift), so first rows have none.")
    else:
        unused = "reward" in arrays and bool(np.nan_to_num(arrays["reward"][blank]).any())
        found = f"{np.count_nonzero(blank):,} rows with no action are their episodes' final observations."
        notes.append(found + " The rewards in those rows are not used." * unused)
    before_blank, steps = np.append(blank[1:], False) & ~is_last, np.flatnonzero(~blank)
    if not leading:
        for role in (*END_FLAGS, "cut"):
            if role in arrays:
                arrays[role] |= before_blank & np.roll(arrays[role], -1)
    next_rows = steps if leading else np.where(is_last[steps], -1, steps + 1)
    return steps, steps - leading, next_rows, (is_last | before_blank)[steps], arrays["cut"][steps]


def _infer_terminals(
    episodes: Episodes,
    has_done: bool,
    truncated: np.ndarray | None,
    is_cut: np.ndarray,
    time_limit: int | None,
    ends: str | None,
) -> list[str]:
    """Sets `episodes.terminated` for a file that has only `done`, or no such flag. Returns notes on what it assumed.

    An end is true only if a flag, the simulator's time limit or the user says so, and never at a cut `is_cut` `[E]`.
    """
    lengths, last = episodes.lengths, episodes.last_steps
    longest, by_limit = int(lengths.max()), False
    possible = episodes.terminated[last] if has_done else ~is_cut & (True if truncated is None else ~truncated[last])
    if ends:
        episodes.terminated[:] &= ends == "terminated"
        episodes.terminated[last] = possible & (ends == "terminated")
        return []
    if has_done:
        ended = possible & (lengths != (time_limit if time_limit != 1 else None))
        rule = "`done` does not tell a true end from a time limit"
    else:
        by_limit = truncated is None and longest <= (time_limit or 0)
        ended = possible & (lengths < (time_limit or 0) if by_limit else truncated is not None)
        ended[-1] &= bool(episodes.complete[-1] and ended[:-1].any())  # the log may stop in mid-episode
        ended |= possible & (longest == 1 and not episodes.complete.any())  # one-step episodes, as in a bandit's log
        rule = "No column marks true ends"
    episodes.terminated[last] = ended
    count, remedy = np.count_nonzero(ended), "set env.ends=terminated or env.ends=truncated"
    if not (has_done or by_limit or count) and truncated is None:
        if unknown := np.count_nonzero(~is_cut[:-1]):
            found = f"It is unknown whether {unknown + 1:,} episodes truly ended, so they are taken to be truncated"
            warn(f"{rule}. {found} by a time limit. To say which, {remedy}.")
        return []
    which = f" (those that stop before the simulator's {time_limit:,} steps)" if count and by_limit else ""
    assumed = f"{count:,} episodes are taken to have terminated{which}, and {len(last) - count:,} to be truncated"
    return [f"{rule}. {assumed} by a time limit. If not, {remedy}."]
