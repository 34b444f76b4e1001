"""The data's units, and how they are measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rrl.core.observations import named_parts
from rrl.data.blocks import row_blocks
from rrl.data.episodes import Episodes
from rrl.data.spec import Spec, channels_first

PIXEL_SAMPLE = 1 << 24  # values of evenly spaced images, which are enough for a mean and a deviation
RESOLUTION = 1e-7  # of float32: a smaller spread, relative to the values, is rounding


@dataclass(frozen=True)
class Scales:
    """The data's units, so that no setting depends on them."""

    frame_mean: Tensor  # [state_size]
    frame_std: Tensor  # [state_size]
    change_std: Tensor  # [state_size], of the difference between successive frames
    reward_shift: float
    reward_std: float
    action_variance: float  # of continuous actions within ±1
    pixels: dict[str, Tensor] = field(default_factory=dict)  # by image, [2, C]: each channel's mean and deviation

    @staticmethod
    def neutral(spec: Spec) -> "Scales":
        """For when nothing is measured yet, or the scales are to be loaded with the weights."""
        return Scales(torch.zeros(spec.state_size), torch.ones(spec.state_size), torch.ones(spec.state_size), 0, 1, 0)


def measure_scales(episodes: Episodes, spec: Spec, may_terminate: bool = False) -> Scales:
    """`may_terminate` says that further episodes could, even if none of these does."""

    def visible(rows: np.ndarray, name: str) -> np.ndarray:
        whole = episodes.observations
        return np.asarray(whole[name][rows] if isinstance(whole, dict) else spec.visible(whole[rows]), np.float64)

    def frames(rows: np.ndarray) -> np.ndarray:
        parts = [visible(rows, name).reshape(len(rows), -1) for name in spec.numbers]
        return np.concatenate([np.empty((len(rows), 0)), *parts], 1)

    def pixels(name: str, rows: np.ndarray) -> torch.Tensor:
        rows = rows[:: math.ceil(len(rows) * math.prod(named_parts(spec.frame_shape)[name]) / PIXEL_SAMPLE)]
        images = channels_first(torch.from_numpy(visible(rows, name)), spec.images[name]).numpy()
        mean, std = images.mean((0, 2, 3)), images.std((0, 2, 3))
        return torch.tensor(np.stack([mean, _usable(std, mean)]), dtype=torch.float32)

    # Only logged frames count, and only changes within an episode.
    last = episodes.first_frames + episodes.lengths
    logged = np.ones(len(episodes.rewards) + len(episodes.lengths), dtype=bool)
    logged[last[~episodes.complete]] = False
    follows = logged.copy()
    follows[episodes.first_frames] = False

    mean, std = _moments(frames, logged, spec.state_size)
    drift, change_std = _moments(lambda rows: frames(rows) - frames(rows - 1), follows, spec.state_size)
    reward_shift, reward_std = _reward_scale(episodes, may_terminate)
    return Scales(
        frame_mean=torch.tensor(mean, dtype=torch.float32),
        frame_std=torch.tensor(_usable(std, mean), dtype=torch.float32),
        # Changes are not centred, so that zero means no change; a counter's steady step becomes 1.
        change_std=torch.tensor(_usable(np.hypot(drift, change_std), mean), dtype=torch.float32),
        reward_shift=reward_shift,
        reward_std=reward_std,
        action_variance=0.0 if spec.discrete else _action_variance(episodes, spec),
        pixels={name: pixels(name, np.flatnonzero(logged)) for name in spec.images},
    )


def _moments(read: Callable[[np.ndarray], np.ndarray], used: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation `[size]` of `read(rows)` over the rows that `used` marks; zeros if there are none."""
    mean, squares, count = np.zeros(size), np.zeros(size), 0
    for block in row_blocks(np.broadcast_to(0, (len(used), size))):
        if len(rows := block.start + np.flatnonzero(used[block])):
            values = read(rows).astype(np.float64, copy=False)
            own = values.mean(0)
            share, count = len(rows) / (count + len(rows)), count + len(rows)
            squares += np.square(values - own).sum(0) + np.square(own - mean) * len(rows) * (1 - share)
            mean += share * (own - mean)
    return mean, np.sqrt(squares / max(count, 1))


def _usable(spread: np.ndarray, level: np.ndarray) -> np.ndarray:
    """`spread` as a divisor: a constant column is divided by its own size, or by 1 if that is zero."""
    return np.where(spread > RESOLUTION * np.abs(level), spread, np.where(level != 0, np.abs(level), 1.0))


def _reward_scale(episodes: Episodes, may_terminate: bool) -> tuple[float, float]:
    """Where episodes terminate, an offset is the reward for staying alive, so it must stay."""
    (mean,), (std,) = _moments(lambda rows: episodes.rewards[rows, None], np.ones_like(episodes.terminated), 1)
    shift = 0.0 if may_terminate or episodes.terminated.any() else mean
    return float(shift), float(_usable(np.hypot(std, mean - shift), np.array(shift)))


def _action_variance(episodes: Episodes, spec: Spec) -> float:
    every = np.ones_like(episodes.terminated)
    std = _moments(lambda rows: spec.actions.encode(episodes.actions[rows]), every, spec.actions.size)[1]
    return float(np.square(std).mean())
