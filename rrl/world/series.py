"""A log's steps as NumPy arrays, and the lagged regressors that identification builds on them."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve

from rrl.sim.log import Log

LONGEST_LAG, WINDOWS = 200, 24
MAX_REGRESSORS, ROWS_EACH, MAX_ROWS = 300, 20, 60_000


class Series(NamedTuple):
    """The first three have a row for each of the N frames."""

    actions: np.ndarray  # [N, A] within ±1: those that led to the frame
    is_manual: np.ndarray  # whether that action was not the baseline's
    first: np.ndarray  # the first frame of the episode
    rows: np.ndarray  # the frames that a step leads to, but for each episode's first step, which has no history

    @staticmethod
    def of(log: Log) -> "Series":
        parts = log.actions, ~log.baseline.roll(1) & (log.frames > log.first), log.first, log.steps(before=1) + 1
        return Series(*(part.cpu().numpy() for part in parts))

    def windows(self, values: np.ndarray, frames: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """`[frames, columns * windows]`: how `values` `[N, columns]` changed between each two lags of `edges`."""
        lagged = values[np.maximum(frames[:, None] - edges, self.first[frames, None])].astype(np.float64)
        return (lagged[:, :-1] - lagged[:, 1:]).swapaxes(1, 2).reshape(len(frames), lagged.shape[2] * (len(edges) - 1))

    def history(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Regressors for the steps to `rows`: a constant, the `values` before each, and their changes until then."""
        changes = self.windows(values, rows - 1, affordable_edges(len(rows), values.shape[1]))
        return np.column_stack([np.ones(len(rows)), values[rows - 1], changes])


def affordable_edges(rows: int, columns: int) -> np.ndarray:
    """Lags from 0 on, for as many windows as the rows support. The windows grow in proportion to their lag."""
    windows = np.clip(min(MAX_REGRESSORS, rows // ROWS_EACH) // max(columns, 1), 1, WINDOWS)
    lags = np.geomspace(1, min(LONGEST_LAG, 2 ** (windows - 1)), windows).round()
    return np.append(0, np.maximum(lags, np.arange(windows) + 1)).astype(int)


def regress(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return solve_normal(inputs.T @ inputs, inputs.T @ targets)


def solve_normal(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """The normal equations of least squares. A tiny ridge settles collinear inputs."""
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    scaled = gram / np.outer(scale, scale) + 1e-9 * np.eye(len(gram))
    return (solve(scaled, (moments.T / scale).T, assume_a="pos").T / scale).T


def unexplained(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return targets - inputs @ regress(inputs, targets)


def standardized(values: np.ndarray) -> np.ndarray:
    centered, spread = values - values.mean(0, dtype=np.float64), values.std(0, dtype=np.float64)
    return (centered / np.where(spread > 0, spread, 1)).astype(np.float32)
