"""Interquartile means over seeds, with bootstrap intervals.

Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2_000


class Estimate(NamedTuple):
    value: float
    low: float | None  # one run has no interval
    high: float | None


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without its lowest and highest quarters. Of three values or fewer, it is the mean."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def estimate(values: ArrayLike) -> Estimate:
    """Of `[N]` values, with the middle 95% of its resamples. The same values always give the same interval."""
    ordered = np.sort(np.asarray(values, dtype=float))
    value = float(interquartile_mean(ordered))
    if len(ordered) == 1:
        return Estimate(value, None, None)
    resamples = np.random.default_rng(0).choice(ordered, (RESAMPLES, len(ordered)))
    return Estimate(value, *np.percentile(interquartile_mean(resamples), [2.5, 97.5]).tolist())
