"""Finds the episodes in a table with one row a step. docs/datasets.md lists the rules."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rrl.core.observations import map_parts, named_parts
from rrl.data import Episodes, Table, narrowed, row_blocks, storage_dtype
from rrl.data.prepare.table import differ

RowSources: TypeAlias = Table | dict[str, Table]
NO_TIME_LIMIT = "No row is marked as a time limit"


@dataclass(frozen=True)
class Rows:
    """N validated rows. A field that the file lacks is None."""

    observations: RowSources  # [N, *observation_shape]
    actions: np.ndarray  # [N, *action_shape]
    rewards: np.ndarray  # [N]
    terminated: np.ndarray  # [N] bool
    truncated: np.ndarray | None  # [N] bool
    episode_ends: np.ndarray | None  # [N] bool: every end, whatever its cause
    next_observations: RowSources | None  # [N, *observation_shape]
    breaks: np.ndarray | None = None  # [N] bool: the ends that ids, times or start flags show; flags may add more
    cuts: np.ndarray | None = None  # [N] bool: the rows that a gap in the log follows


def find_episodes(rows: Rows, time_limit: int | None, notes: list[str]) -> Episodes:
    """Adds to `notes` the rules that were needed. `time_limit` is the simulator's, if any."""
    ends = _flagged_ends(rows, notes)
    has_timeouts = rows.truncated is not None and rows.truncated[:-1].any()
    if is_cut := rows.cuts is not None and bool(rows.cuts.any()):
        ends = ends | rows.cuts
    if rows.next_observations is not None:
        _end_at_breaks(ends, rows.observations, rows.next_observations, notes)
    elif rows.episode_ends is None and rows.breaks is None and not has_timeouts:
        # Counting steps finds the resets only if no rows are missing, so cuts must fall between whole episodes.
        countable = not is_cut or (time_limit and not ((np.flatnonzero(ends[:-1]) + 1) % time_limit).any())
        if countable and (time_limit or rows.truncated is None or not rows.truncated[-1]):
            _end_at_time_limit(ends, time_limit, notes)
    if not ends[-1] and ends.any() and not is_cut:
        notes.append("The last episode has no end flag, so it is taken to be cut short.")
    ends[-1] = True

    last = np.flatnonzero(ends)
    finals = rows.observations if rows.next_observations is None else rows.next_observations
    return Episodes(
        observations=map_parts(lambda part, final: _insert_finals(part, final, ends), rows.observations, finals),
        actions=rows.actions,
        rewards=rows.rewards,
        terminated=rows.terminated,
        lengths=np.diff(last, prepend=-1),
        complete=np.full(len(last), rows.next_observations is not None),
    )


def _insert_finals(part: Table, finals: Table, ends: np.ndarray) -> np.ndarray:
    """`[N+E, ...]`: the rows of `part`, with the matching row of `finals` inserted after each episode's end."""
    frames = np.zeros((len(ends) + np.count_nonzero(ends), *part.shape[1:]), storage_dtype(part.dtype))
    filled = 0
    for rows in row_blocks(part):
        block, last = part[rows], np.flatnonzero(ends[rows])
        block = np.insert(block, last + 1, (block if finals is part else finals[rows])[last], axis=0)
        frames = frames.astype(np.result_type(frames, narrowed(block)), copy=False)
        frames[filled : filled + len(block)] = block
        filled += len(block)
    return frames


def episode_end_warnings(episodes: Episodes, time_limit: int | None, inferred: bool = False) -> list[str]:
    """Warnings about suspicious episode ends. `inferred` means that rrl set the terminal flags, not the file."""
    warnings, lengths = [], episodes.lengths
    limit = time_limit or int(lengths.max())
    at_limit = np.count_nonzero(episodes.ends_terminated & (lengths == limit))
    if not inferred and limit > 1 and at_limit > max(1, len(lengths) / 10):
        found = f"{at_limit:,} episodes terminate after exactly {limit:,} steps, and are not taken to be truncated"
        warnings.append(f"{found}. If that is a time limit, flag those rows in `timeouts` and not in `terminals`.")
    if lengths.max() > limit:
        found = f"The longest episode has {lengths.max():,} steps, but the simulator stops at {limit:,}"
        warnings.append(f"{found}. Check the end flags, and env.kwargs.max_episode_steps.")
    return warnings


def _flagged_ends(rows: Rows, notes: list[str]) -> np.ndarray:
    terminated = rows.terminated
    truncated = np.zeros_like(terminated) if rows.truncated is None else rows.truncated
    truncated = truncated if rows.breaks is None else truncated | rows.breaks
    if rows.episode_ends is not None:
        notes.append("Episodes end where an array like episode_terminals says so; terminals only stop bootstrapping.")
        return rows.episode_ends | truncated

    continued = terminated & ~truncated & np.append(terminated[1:], False)
    run_ends = terminated & ~continued
    long_runs = np.count_nonzero(run_ends[1:] & continued[:-1])
    # If most flags are isolated, two in a row mean a one-step episode. If all rows are flagged, it is a bandit's log.
    if 2 * long_runs <= np.count_nonzero(run_ends) or terminated.all():
        return terminated | truncated
    gaps = np.diff(np.flatnonzero(truncated), prepend=-1)
    if rows.breaks is not None:
        notes.append("Terminal flags come in runs: they stop bootstrapping, and end no episode.")
        return truncated
    if len(gaps) > 1 and (gaps == gaps[0]).all():
        notes.append("Terminal flags come in runs: they stop bootstrapping, and only timeouts end episodes.")
        return truncated.copy()
    rule = "Terminal flags come in runs: each stops bootstrapping, and a run's last ends the episode"
    notes.append(f"{rule}. If they are one-step episodes instead, mark every end in an `episode_terminals` array.")
    return run_ends | truncated


def _end_at_breaks(ends: np.ndarray, observations: RowSources, successors: RowSources, notes: list[str]) -> None:
    """Also end an episode where a row's successor is not the next row."""
    breaks = np.zeros_like(ends)
    for name, part in named_parts(observations).items():
        for rows in row_blocks(part):
            block = slice(max(rows.start - 1, 0), rows.stop - 1)
            if block.start < block.stop:
                breaks[block] |= differ(named_parts(successors)[name][block], part[block.start + 1 : rows.stop])
    if unflagged := np.count_nonzero(breaks & ~ends):
        notes.append(f"{unflagged:,} episodes end with no flag, where next_observations differs from the next row.")
    if 2 * unflagged > len(ends):
        notes.append("That is most rows. Were they shuffled? A recurrent policy needs each episode's rows in order.")
    ends |= breaks


def _end_at_time_limit(ends: np.ndarray, time_limit: int | None, notes: list[str]) -> None:
    """For a file that marks no timeouts: split episodes at the simulator's time limit, counted from their start."""
    stops = np.append(np.flatnonzero(ends[:-1]) + 1, len(ends))
    lengths = np.diff(stops, prepend=0)
    if time_limit is None:
        if lengths.max() > 1:
            found = f"{NO_TIME_LIMIT}, and the longest episode has {lengths.max():,} steps"
            notes.append(f"{found}. If it is really several, add `timeouts` to the file or set env.id.")
    elif (too_long := lengths > time_limit).any():
        for stop, length in zip(stops[too_long], lengths[too_long], strict=True):
            ends[stop - length + time_limit - 1 : stop : time_limit] = True
        notes.append(f"{NO_TIME_LIMIT}, so episodes are cut at the simulator's {time_limit} steps.")
