"""Normalisation statistics of a data set."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rrl.core.observations import map_parts, named_parts
from rrl.data.blocks import row_blocks
from rrl.data.episodes import Episodes
from rrl.data.moves import encode_actions
from rrl.data.spec import Spec, channels_first

PIXEL_SAMPLE = 1 << 24  # how many pixel values, from evenly spaced images, the mean and std are estimated from
MAX_RANGES, RANGE_MARGIN = 10_000, 0.25  # a value is unlike the data beyond this share of its range
SAMPLE, SPIKE_SHARE, SPIKE_DISTANCE = 100_000, 0.001, 2.0  # so few values, so many ranges beyond the rest, are spikes
# A sensor that changes in this share of the steps is stuck after so many times its longest rests, and so many steps.
MOVING_SHARE, STUCK_FACTOR, MIN_STUCK = 0.05, 3, 30
# A gap is this share of the commands' range that holds at most this share of them, with this share on either side.
GAP_WIDTH, GAP_SHARE, GROUP_SHARE = 0.1, 0.01, 0.05
STRETCHES, STRETCH_STEPS = 10_000, 100  # a sample; and the horizon of the default discount
FRAME_SCALES = ("frame_mean", "frame_std", "change_std", "pixels")
RESOLUTION = 1e-7  # float32's precision: a smaller std, relative to the values, is rounding error


@dataclass(frozen=True)
class Scales:
    """Statistics that normalise the data, so that no hyperparameter depends on its units."""

    frame_mean: Tensor  # [state_size]
    frame_std: Tensor  # [state_size]
    change_std: Tensor  # [state_size], of the difference between successive frames
    reward_shift: float
    reward_std: float
    action_variance: float  # of continuous actions within ±1
    pixels: dict[str, Tensor] = field(default_factory=dict)  # by image, [2, C]: each channel's mean and std
    reward_headroom: float = 0.0  # see `_headroom`; in units of `reward_std`
    return_range: float = 1.0  # from the worst episode's return to the best
    return_size: float = 1.0  # the largest absolute return
    longest: int = 1  # steps in an episode
    whole: dict[str, Any] = field(default_factory=dict)  # under `env.privileged`, the critics' own `FRAME_SCALES`

    @staticmethod
    def identity(spec: Spec) -> "Scales":
        """Identity scales, for when there is no data yet or the real ones will be loaded with the weights."""
        ones = torch.ones(spec.state_size)
        return Scales(0 * ones, ones, ones, 0, 1, 0, whole=_for_critics(spec, Scales.identity))

    def seen_by(self, spec: Spec) -> "Scales":
        return replace(self, **self.whole) if spec.reads_hidden else self


def _for_critics(spec: Spec, measure: Callable[[Spec], Scales]) -> dict[str, Any]:
    found = spec.privileged and not spec.reads_hidden and measure(spec.for_critics)
    return {name: getattr(found, name) for name in FRAME_SCALES} if found else {}


def measure_scales(episodes: Episodes, spec: Spec, may_terminate: bool = False) -> Scales:
    """`may_terminate` says that future episodes could terminate, even if none of these does."""

    def visible(rows: np.ndarray, name: str) -> np.ndarray:
        stored = episodes.observations
        if spec.one_hot_layout or spec.origin:
            return np.asarray(spec.tensors(np.asarray(stored)[rows], torch.float64))
        return np.asarray(spec.visible_part(name, named_parts(stored)[name][rows]), np.float64)

    def frames(rows: np.ndarray) -> np.ndarray:
        parts = [visible(rows, name).reshape(len(rows), -1) for name in spec.vector_sizes]
        return np.concatenate([np.empty((len(rows), 0)), *parts], 1)

    def pixels(name: str, rows: np.ndarray) -> torch.Tensor:
        rows = rows[:: math.ceil(len(rows) * math.prod(named_parts(spec.frame_shape)[name]) / PIXEL_SAMPLE)]
        images = channels_first(torch.from_numpy(visible(rows, name)), spec.images[name]).numpy()
        mean, std = images.mean((0, 2, 3)), images.std((0, 2, 3))
        return torch.tensor(np.stack([mean, _safe_divisor(std, mean)]), dtype=torch.float32)

    # Only logged frames count, and only changes within an episode.
    logged, has_previous = episodes.logged_frames, episodes.logged_frames
    has_previous[episodes.first_frames] = False
    all_steps = np.ones_like(episodes.terminated)

    mean, std = _moments(frames, logged, spec.state_size)
    drift, change_std = _moments(lambda rows: frames(rows) - frames(rows - 1), has_previous, spec.state_size)
    reward_mean, reward_std = _moments(lambda rows: episodes.rewards[rows, None], all_steps, 1)
    # If episodes can terminate, a reward offset acts as a bonus for staying alive, so it must not be removed.
    shift = np.zeros(1) if may_terminate or episodes.terminated.any() else reward_mean
    action_std = np.zeros(1)
    if not spec.discrete:
        learned = encode_actions(episodes, spec)[1]
        action_std = _moments(lambda rows: learned[rows], all_steps, spec.actions.size)[1]
    reward_unit = _safe_divisor(np.hypot(reward_std, reward_mean - shift), shift).item()
    returns = episodes.whole_returns
    return Scales(
        frame_mean=torch.tensor(mean, dtype=torch.float32),
        frame_std=torch.tensor(_safe_divisor(std, mean), dtype=torch.float32),
        # Changes are not centred, so that zero means no change; a constant increment is scaled to 1.
        change_std=torch.tensor(_safe_divisor(np.hypot(drift, change_std), mean), dtype=torch.float32),
        reward_shift=shift.item(),
        reward_std=reward_unit,
        action_variance=float(np.square(action_std).mean()),
        pixels={name: pixels(name, np.flatnonzero(logged)) for name in spec.images},
        reward_headroom=_headroom(episodes) / reward_unit,
        return_range=_safe_divisor(np.ptp(returns), returns.mean()).item(),
        return_size=float(np.abs(returns).max()) or 1.0,
        longest=int(episodes.lengths.max()),
        whole=_for_critics(spec, lambda whole: measure_scales(episodes, whole)),
    )


def _headroom(episodes: Episodes) -> float:
    """By how much the mean reward of the log's best stretches (the 95th percentile) exceeds that of the median one.

    A stretch earns nothing after a termination. One that would run past any other end is left out.
    """
    steps, ends = len(episodes.rewards), episodes.last_steps
    starts = np.random.default_rng(0).choice(steps, min(steps, STRETCHES), replace=False)
    episode = np.searchsorted(ends, starts)
    length = min(STRETCH_STEPS, int(np.median(episodes.lengths[episode])))
    last, totals = ends[episode], np.zeros(len(starts))
    for offset in range(length):
        totals += episodes.rewards[np.minimum(starts + offset, last)] * (starts + offset <= last)
    means = totals[episodes.ends_terminated[episode] | (starts + length - 1 <= last)] / length
    return float(np.ptp(np.percentile(means, [50, 95]))) if len(means) else 0.0


def measure_origin(episodes: Episodes, spec: Spec) -> tuple[float, ...]:
    """`Spec.origin`: the level of each entry that lies far from zero, if the readers kept the frames in float64."""
    if isinstance(frames := episodes.observations, dict) or frames.dtype != np.float64 or frames.ndim != 2:
        return ()
    sample = frames[:: 1 + len(frames) // SAMPLE]
    level, is_far = np.median(sample, 0), np.abs(sample).min(0) > sample.std(0)
    is_far[[*spec.actuator, *spec.table.categories]] = False
    return tuple((level * is_far).astype(np.float32).tolist()) if is_far.any() else ()


def measure_ranges(episodes: Episodes, spec: Spec) -> tuple[tuple[float, float, float], ...]:
    """`Spec.ranges`, which is empty for a frame with no plain numbers or with very many. Spikes do not count."""
    if not 0 < spec.state_size <= MAX_RANGES:
        return ()
    count, found = len(episodes.rewards) + len(episodes.lengths), []
    is_first = np.zeros(count, dtype=bool)
    is_first[episodes.first_frames] = True
    sample = np.sort(_numbers(episodes, spec, slice(0, count, 1 + count * spec.state_size // (20 * SAMPLE))).numpy(), 0)
    rare = min(3 + int(SPIKE_SHARE * len(sample)), len(sample) // 50)
    low, high = torch.as_tensor(sample[[rare, -1 - rare]])
    slack = (SPIKE_DISTANCE * (high - low)).where(high > low, torch.inf)
    for block in row_blocks(np.broadcast_to(0, (count, spec.state_size))):
        numbers = _numbers(episodes, spec, rows := slice(max(block.start - 1, 0), block.stop))
        numbers = numbers.where((numbers >= low - slack) & (numbers <= high + slack), torch.nan)
        changes = numbers.diff(dim=0, prepend=numbers[:1]).abs() * torch.as_tensor(~is_first[rows])[:, None]
        found.append(torch.stack([-numbers, numbers, changes], -1).nan_to_num(-torch.inf).amax(0))
    return tuple((-low, high, max(change, 0)) for low, high, change in torch.stack(found).amax(0).tolist())


def measure_stuck_limits(episodes: Episodes, spec: Spec, setpoints: Sequence[int]) -> tuple[int, ...]:
    """`Spec.stuck_after`, for a table's columns. A set point, a category or an actuator may rest for any time."""
    if not (spec.table.observation and 0 < spec.state_size <= MAX_RANGES):
        return ()
    numbers, limits = _numbers(episodes, spec, slice(-100 * SAMPLE // spec.state_size, None)).numpy(), []
    entries = [entry for entry, _ in spec.one_hot_layout] or spec.observe or range(spec.state_size)
    for entry, column in zip(entries, numbers.T, strict=True):
        runs = np.sort(np.diff(np.flatnonzero(np.diff(column, prepend=np.nan, append=np.nan))))
        moves = len(runs) > max(MOVING_SHARE * len(column), 50) and entry not in (
            *setpoints,
            *spec.actuator,
            *spec.table.categories,
        )
        limits.append(max(STUCK_FACTOR * int(runs[-3]), MIN_STUCK) if moves else 0)  # the log may hold a fault or two
    return tuple(limits) if any(limits) else ()


def _numbers(episodes: Episodes, spec: Spec, rows: slice) -> Tensor:
    """`[rows, state_size]`: the frames' plain numbers."""
    parts = named_parts(spec.tensors(map_parts(lambda part: part[rows], episodes.observations)))
    return torch.cat([parts[name].reshape(len(parts[name]), -1) for name in spec.vector_sizes], 1)


def measure_unseen_actions(episodes: Episodes, spec: Spec) -> tuple[tuple[int, float, float], ...]:
    """`Spec.unseen_actions`: those well beyond the logged range, and any wide gap between two groups of commands."""
    if spec.discrete or spec.amounts.labels or spec.actions.size > MAX_RANGES:
        return ()
    found, sample = [], np.sort(spec.actions.encode(episodes.actions[:: 1 + len(episodes.actions) // 100_000]), 0)
    low, high = (spec.actions.encode(extreme(episodes.actions, 0)[None])[0] for extreme in (np.min, np.max))
    few, many = max(1, round(GAP_SHARE * len(sample))), round(GROUP_SHARE * len(sample))
    for entry, (values, span) in enumerate(zip(sample.T, high - low, strict=True)):
        slack = RANGE_MARGIN * span + GAP_WIDTH
        found += [(entry, -2.0, float(low[entry] - slack)), (entry, float(high[entry] + slack), 2.0)]
        edges = values[many : len(values) - many : few] if len(values) * GAP_SHARE > 1 else values[:0]
        for at in np.flatnonzero(np.diff(edges) > GAP_WIDTH * span):
            inset = GAP_WIDTH * span / 4
            found.append((entry, float(edges[at] + inset), float(edges[at + 1] - inset)))
    return tuple(it for it in found if it[1] < 1 and it[2] > -1)


def _moments(read: Callable[[np.ndarray], np.ndarray], used: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation `[size]` of `read(rows)` over the rows that `used` marks; zeros if there are none."""
    mean, squares, count = np.zeros(size), np.zeros(size), 0
    for block in row_blocks(np.broadcast_to(0, (len(used), size))):
        if len(rows := block.start + np.flatnonzero(used[block])):
            values = read(rows).astype(np.float64, copy=False)
            block_mean = values.mean(0)
            share, count = len(rows) / (count + len(rows)), count + len(rows)
            squares += np.square(values - block_mean).sum(0) + np.square(block_mean - mean) * len(rows) * (1 - share)
            mean += share * (block_mean - mean)
    return mean, np.sqrt(squares / max(count, 1))


def _safe_divisor(spread: np.ndarray, level: np.ndarray) -> np.ndarray:
    """`spread`, made safe to divide by. A constant column gets its absolute value instead, or 1 if that is zero."""
    return np.where(spread > RESOLUTION * np.abs(level), spread, np.where(level != 0, np.abs(level), 1.0))
