"""Fits the logged controller as a linear one in velocity form: u - previous(u) = level · y + change · Δy + bias."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from rrl.data import ContinuousActions
from rrl.world.series import MAX_ROWS, Series, regress

MEMORY = 0.98  # errors are summed with this discount, so over about 50 steps
SIGNIFICANT = 5.0  # standard errors. The project's tests of significance are made many times, so they are strict


class Feedback(NamedTuple):
    level: np.ndarray  # [C, A], for the C readings
    change: np.ndarray  # [C, A]
    bias: np.ndarray  # [A]
    move: np.ndarray  # [A]: the root mean square of the logged changes of the action
    pull: np.ndarray  # [C, A]: like `level`, but fitted on single steps, and 0 where it is not significant
    integrates: bool  # whether this form describes the controller better than one without the previous action


def fit_feedback(series: Series, readings: np.ndarray, limits: ContinuousActions) -> Feedback:
    """From the baseline's steps, and the `readings` `[N, C]` at each frame.

    A fit of single steps would underestimate the gains wherever the log rounds a reading. So the errors are summed over
    time, as the controller's own integrator would sum them, which averages the rounding out.
    """
    rows = series.rows[~series.is_manual[series.rows]][-MAX_ROWS:]
    actions, levels = series.actions[rows].astype(np.float64), readings[rows - 1].astype(np.float64)
    moves = actions - series.actions[rows - 1]
    inputs = np.column_stack([levels, levels - readings[rows - 2], np.ones(len(rows))])
    is_free = (abs(actions) < 1) & (abs(moves) < np.multiply(limits.unit_rate, 1 - 1e-3))
    (weights, pull), integrates = np.zeros((2, inputs.shape[1], actions.shape[1])), []
    for entry, free in enumerate(is_free.T):
        if free.sum() <= 2 * inputs.shape[1]:
            continue
        x, move, action = inputs[free], moves[free, entry], actions[free, entry]
        summed_x, summed_move = (lfilter([1], [1, -MEMORY], it, axis=0) for it in (x, move))
        weights[:, entry] = fitted = regress(summed_x, summed_move)
        error, static_error = np.std(summed_move - summed_x @ fitted), np.std(action - x @ regress(x, action))
        single, lengths = regress(x, move), np.linalg.norm(x, axis=0)
        pull[:, entry] = single * (abs(single) * lengths > SIGNIFICANT * np.std(move - x @ single))
        # With no feedback, the readings follow the actions, and would fit the sums too. They do not predict a move.
        products, overfit = move * (x @ fitted), x.shape[1] * np.mean(move**2)
        by_size = products.sum() > overfit + SIGNIFICANT * np.linalg.norm(products)
        # A few kicks at changes of the set point outweigh all other moves, and alone are too few to be significant.
        by_sign = np.sign(products).sum() > (x.shape[1] ** 0.5 + SIGNIFICANT) * np.count_nonzero(products) ** 0.5
        if move.any():
            integrates.append(error < static_error and (by_size or by_sign))
    level, change = np.split(weights[:-1], 2)
    move = np.linalg.norm(moves, axis=0) / max(len(moves), 1) ** 0.5
    return Feedback(level, change, weights[-1], move, pull[: len(level)], bool(integrates and all(integrates)))
