"""Measures the data's units."""

from collections.abc import Callable

import numpy as np
import torch

from rrl.data.episodes import Episodes
from rrl.types import Scales, Spec

BLOCK_VALUES = 1 << 20  # statistics are taken in float64, a block at a time to keep memory flat
RESOLUTION = 1e-7  # of float32: a smaller spread, relative to the values, is rounding


def measure_scales(episodes: Episodes, spec: Spec) -> Scales:
    def frames(rows: np.ndarray) -> np.ndarray:
        return spec.visible(episodes.observations[rows]).reshape(len(rows), -1).astype(np.float64)

    # Only logged frames count, and only changes within an episode.
    last = episodes.first_frames + episodes.lengths
    logged = np.ones(len(episodes.observations), dtype=bool)
    logged[last[~episodes.complete]] = False
    follows = logged.copy()
    follows[episodes.first_frames] = False

    block = max(1, BLOCK_VALUES // spec.state_size)
    mean, std = _moments(frames, np.flatnonzero(logged), block, spec.state_size)
    drift, change_std = _moments(
        lambda rows: frames(rows) - frames(rows - 1), np.flatnonzero(follows), block, spec.state_size
    )
    reward_shift, reward_std = _reward_scale(episodes)
    return Scales(
        frame_mean=torch.tensor(mean, dtype=torch.float32),
        frame_std=torch.tensor(_usable(std, mean), dtype=torch.float32),
        # Changes are not centred, so that zero means no change; a counter's steady step becomes 1.
        change_std=torch.tensor(_usable(np.hypot(drift, change_std), mean), dtype=torch.float32),
        reward_shift=reward_shift,
        reward_std=reward_std,
        action_variance=0.0 if spec.discrete else _action_variance(episodes, spec),
    )


def _moments(
    read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, block: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation `[size]` of `read(rows)`; zeros if there are no rows."""
    blocks = [rows[start : start + block] for start in range(0, len(rows), block)]
    count = max(len(rows), 1)
    mean = sum((read(part).sum(0) for part in blocks), np.zeros(size)) / count
    return mean, np.sqrt(sum((np.square(read(part) - mean).sum(0) for part in blocks), np.zeros(size)) / count)


def _usable(spread: np.ndarray, level: np.ndarray) -> np.ndarray:
    """`spread` as a divisor: a constant column is divided by its own size, or by 1 if that is zero."""
    return np.where(spread > RESOLUTION * np.abs(level), spread, np.where(level != 0, np.abs(level), 1.0))


def _reward_scale(episodes: Episodes) -> tuple[float, float]:
    """Where episodes terminate, an offset is the reward for staying alive, so it must stay."""
    rewards = episodes.rewards.astype(np.float64)
    shift = 0.0 if episodes.terminated.any() else rewards.mean()
    return float(shift), float(_usable(np.sqrt(np.square(rewards - shift).mean()), np.array(shift)))


def _action_variance(episodes: Episodes, spec: Spec) -> float:
    return float(spec.actions.encode(episodes.actions).var(0, dtype=np.float64).mean())
