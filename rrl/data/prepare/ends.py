"""From a table's arrays to episodes: where each ends, and whether it truly does."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rrl.core import require
from rrl.data import Episodes
from rrl.data.prepare.order import END_FLAGS, put_in_order
from rrl.data.prepare.rows import Rows, episode_end_warnings, find_episodes

CHANGE = "If not, set env.ends=terminated or env.ends=truncated."


class _Picked:
    """Some rows of an array, which are copied only as they are sliced."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self.array, self.rows, self.shape, self.dtype = array, rows, (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.array[self.rows[rows]]


def to_episodes(
    arrays: dict[str, np.ndarray], time_limit: int | None, meaning: str | None
) -> tuple[Episodes, list[str]]:
    """Uses up `arrays`. `meaning` is the user's word on the ends that the file does not explain."""
    notes: list[str] = []
    order, breaks = put_in_order(arrays, notes)
    for role in ("episode", "time", "file"):
        arrays.pop(role, None)
    frames, successors = arrays.pop("observation"), arrays.pop("next_observation", None)
    columns = {role: arrays.pop(role)[order] for role in list(arrays)}
    if "start" in columns:
        breaks = np.append(columns.pop("start")[1:], True) | (False if breaks is None else breaks)
    seen, later, complete = order, None if successors is None else _Picked(successors, order), None
    if (blank := columns.pop("blank")).any():
        steps, leading = np.flatnonzero(~blank), bool(blank[0])
        breaks, complete = _around_blank_rows(columns, blank, breaks, notes)
        columns = {role: column[steps] for role, column in columns.items()}
        seen, later = order[steps - leading], _Picked(frames, order[steps + (complete & (not leading))])

    never = np.zeros(len(seen), dtype=bool)
    terminated, truncated, done = (columns.get(role) for role in ("terminated", "truncated", "done"))
    unexplained = terminated is None and (done is None or truncated is None)
    require(
        unexplained or not meaning, "This data says how its episodes end, so env.ends does not apply. Set it to null."
    )
    if done is not None and terminated is not None:
        truncated = done & ~terminated | (never if truncated is None else truncated)
    elif done is not None:
        terminated = done & ~(never if truncated is None else truncated)
    rewards = columns.get("reward", never.astype(np.float32))
    flags = never if terminated is None else terminated, truncated, columns.get("end")
    episodes = find_episodes(
        Rows(_Picked(frames, seen), columns["action"], rewards, *flags, later, breaks), time_limit, notes
    )
    last = episodes.first_steps + episodes.lengths - 1
    if complete is not None:
        episodes = replace(episodes, complete=complete[last])
    if unexplained:
        _explain_ends(episodes, done is not None, truncated, time_limit, meaning, notes)
    return episodes, notes + episode_end_warnings(episodes, time_limit, sure=unexplained)


def _around_blank_rows(
    columns: Mapping[str, np.ndarray], blank: np.ndarray, breaks: np.ndarray | None, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """For each row with an action: whether an episode ends with it, and whether the frame after its action is there.

    A row with an observation alone closes its episode. If the very first row is one, they open theirs instead.
    """
    flags = [columns[role] for role in END_FLAGS if role in columns]
    parted = np.append(np.zeros(len(blank) - 1, dtype=bool), True) if breaks is None else breaks
    opens, before_blank = np.roll(parted, 1), np.append(blank[1:], False) & ~parted
    if not blank[0]:
        for flag in flags:
            flag |= before_blank & np.roll(flag, -1)
    flagged = np.roll(np.logical_or.reduce([np.zeros_like(blank), *flags]), 1)
    expected = (opens if blank[0] else parted) | flagged | (breaks is None and not flags)
    stray = np.count_nonzero(blank & ~expected) + blank[0] * np.count_nonzero((opens | flagged) & ~blank)
    require(
        not stray,
        f"A row with no action must be its episode's last, or the first of every episode, but {stray:,} are not. "
        "Fill in their actions, or end an episode at each.",
    )
    notes.append(
        "Each episode opens with a row that has no action, so a row's action and reward lead TO its observation."
        if blank[0]
        else f"{np.count_nonzero(blank):,} rows with no action are their episodes' final observations."
    )
    return (parted | before_blank)[~blank], (blank[0] | ~parted)[~blank]


def _explain_ends(
    episodes: Episodes,
    has_done: bool,
    truncated: np.ndarray | None,
    time_limit: int | None,
    meaning: str | None,
    notes: list[str],
) -> None:
    """Sets `terminated` where the file has only a bare `done`, or nothing of the kind."""
    lengths, last = episodes.lengths, episodes.first_steps + episodes.lengths - 1
    limit, longest = time_limit, int(lengths.max())
    if has_done:
        ended = episodes.terminated[last] & (lengths != (limit if limit != 1 else None))
        rule = "`done` does not tell a true end from a time limit"
    else:
        if np.count_nonzero(lengths == longest) > max(1, len(lengths) / 10):
            limit = longest
        ended = lengths < (limit or 0) if truncated is None else ~truncated[last]
        ended[-1] &= bool(episodes.complete[-1] and ended[:-1].any())  # the log may just stop
        ended |= longest == 1 and not episodes.complete.any()  # a bandit's log
        rule = "No column marks true ends"
    if meaning:
        possible = episodes.terminated[last] if has_done else True if truncated is None else ~truncated[last]
        ended = possible & np.full(len(last), meaning == "terminated")
    if meaning == "truncated":
        episodes.terminated[:] = False
    episodes.terminated[last] = ended
    if not meaning:
        count = np.count_nonzero(ended)
        which = f" (those that stop before {limit:,} steps)" if count and limit and truncated is None else ""
        notes.append(
            f"{rule}. {count:,} episodes are taken to have truly ended{which}, "
            f"and {len(last) - count:,} to be cut short by a time limit. {CHANGE}"
        )
