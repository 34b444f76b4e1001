"""Finds the variation in the logged actions that feedback did not cause. Only that shows an action's effect."""

from typing import NamedTuple

import numpy as np

from rrl.data import ContinuousActions
from rrl.world.feedback import SIGNIFICANT, Feedback, fit_feedback
from rrl.world.series import MAX_ROWS, ROWS_EACH, Series, regress, standardized, unexplained

TOO_LARGE = 3.0  # for feedback: a surprise of this many times what an error in the logged readings would cause
MOSTLY, COMMON = 0.5, 0.02  # of the surprises' variance must lie in large ones; of the steps, for a direct fit


class Signals(NamedTuple):
    """Standardised readings, with a row for each frame."""

    outputs: np.ndarray  # the learned entries
    exogenous: np.ndarray
    setpoints: np.ndarray
    positions: np.ndarray  # of the actuators


class Excitation(NamedTuple):
    instruments: np.ndarray  # [N, I]: signals whose changes moved the actions, and are unrelated to the disturbances
    exploration: np.ndarray  # likewise, but only if the controller reads nothing that the log lacks
    setpoints: np.ndarray  # [S, A]: how often each set point changed, or 0 if it does not move the action
    manual: np.ndarray  # [A]: the count of manual moves
    random: np.ndarray  # [A]: the count of the controller's own moves that feedback cannot explain
    explored: bool  # whether such moves are so common in every action that a direct fit is nearly unbiased
    feedback: Feedback

    def without_exploration(self) -> "Excitation":
        return self._replace(exploration=self.exploration[:, :0], random=0 * self.random, explored=False)

    def without_instruments(self) -> "Excitation":
        return self._replace(instruments=self.instruments[:, :0], setpoints=0 * self.setpoints, manual=0 * self.manual)

    @property
    def moved(self) -> np.ndarray:
        """`[A]` bool."""
        return self.setpoints.sum(0) + self.manual + self.random > 0


def find_excitation(series: Series, signals: Signals, limits: ContinuousActions) -> Excitation:
    readings = np.hstack([signals.outputs, signals.exogenous, signals.setpoints])
    feedback = fit_feedback(series, readings, limits)
    moves = np.diff(series.actions, axis=0, prepend=0).astype(np.float64)
    automatic, manual = (series.rows[series.is_manual[series.rows] == it][-MAX_ROWS:] for it in (False, True))
    other = None
    if _is_a_controller(series, signals, manual, moves[manual]):
        other = fit_feedback(series._replace(is_manual=~series.is_manual), readings, limits)
    jumps = np.zeros((2, *moves.shape))
    jumps[0, automatic] = _large_surprises(series, signals, automatic, moves[automatic], feedback)
    jumps[1, manual] = _large_surprises(series, signals, manual, moves[manual], other)

    targets = np.vstack([signals.setpoints[:1], signals.setpoints[:-1]])  # an action answers the frame before it
    changes = _setpoint_changes(series, signals, targets, automatic, moves)
    random, by_hand = (np.count_nonzero(abs(it) > abs(it).max(0) / 4, axis=0) for it in jumps)
    is_common = np.count_nonzero(jumps[0], axis=0) > COMMON * min(len(series.rows), MAX_ROWS)
    varies = moves[series.rows].any(0)
    exploration, manual_moves = (standardized(it.cumsum(0)[:, it.any(0)]) for it in jumps)
    return Excitation(
        np.hstack([targets[:, changes.any(1)], manual_moves]),
        exploration,
        changes,
        by_hand,
        random,
        bool(varies.any() and is_common[varies].all()),
        feedback,
    )


def _is_a_controller(series: Series, signals: Signals, rows: np.ndarray, moves: np.ndarray) -> bool:
    """Whether the `moves` are frequent, and follow the readings beyond what the earlier actions explain."""
    own = series.history(series.actions, rows)
    both = np.hstack([own, series.windows(signals.outputs, rows - 1, np.array([0, 1])), signals.outputs[rows - 1]])
    if np.count_nonzero(moves.any(1)) <= MOSTLY * len(rows) or len(rows) <= 3 * both.shape[1]:
        return False
    before, after = (np.square(unexplained(it, moves)).sum(0) for it in (own, both))
    return bool(((before - after) * len(rows) > (4 * signals.outputs.shape[1] + SIGNIFICANT**2) * after).any())


def _large_surprises(
    series: Series, signals: Signals, rows: np.ndarray, moves: np.ndarray, feedback: Feedback | None
) -> np.ndarray:
    """`[rows, A]`. A surprise is the part of a move that a linear function of the whole history does not predict.

    `feedback` causes surprises too, since the controller reads the plant better than the log does. But what the log
    hides of a reading is at most its one-step prediction error, so the controller's gain limits their size.
    """
    (count, size), readings = (signals.outputs.shape[1], moves.shape[1]), np.hstack(signals[:3])
    history = series.history(np.hstack([readings, signals.positions, series.actions]), rows)
    surprises, bound, found = moves, np.zeros(size), np.zeros_like(moves)
    if len(rows) > 3 * history.shape[1]:
        surprises, errors = np.hsplit(unexplained(history, np.hstack([moves, signals.outputs[rows]])), [size])
    elif feedback or not rows.size:
        return found
    left = np.square(surprises).sum(0)
    if feedback:
        gains, left = (feedback.level + feedback.change)[:count], _left_by_changing_gains(surprises, readings, rows)
        bound = np.linalg.norm(gains * unexplained(surprises, errors).std(0)[:, None], axis=0)
        if feedback.integrates:  # its moves are continuous, so the smallest logged one shows how they were rounded
            bound = np.maximum(bound, np.where(moves != 0, abs(moves), 2).min(0) / 2)
    for entry, own in enumerate(surprises.T):  # two actions that always move together show neither's effect
        alone = unexplained(np.delete(surprises, entry, 1), own) if size > 1 else own
        large = own * (abs(own) > TOO_LARGE * bound[entry] + 1e-4)
        is_alone = alone @ alone > (own @ own) / SIGNIFICANT**2
        found[:, entry] = large * (is_alone and min(large @ large, left[entry]) > MOSTLY * (own @ own))
    return found


def _left_by_changing_gains(surprises: np.ndarray, readings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`[A]`: the `surprises`' sum of squares, less what a separate linear controller for each stretch explains.

    A controller that was retuned, or that switches modes, surprises any single fit, though it is only feedback.
    """
    inputs = np.hstack([readings[rows - 1], readings[rows - 2]], dtype=np.float64)
    stretches = max(len(inputs) // (ROWS_EACH * inputs.shape[1]), 1)
    parts = zip(*(np.array_split(it, stretches) for it in (inputs, surprises)), strict=True)
    return np.sum([np.square(unexplained(x - x.mean(0), y)).sum(0) for x, y in parts], 0)


def _setpoint_changes(
    series: Series, signals: Signals, targets: np.ndarray, rows: np.ndarray, moves: np.ndarray
) -> np.ndarray:
    """`[S, A]`. A price that the controller ignores is no instrument, and would only add noise."""
    history = series.history(np.hstack([signals.outputs, signals.exogenous, series.actions]), rows)
    if not targets.size or len(rows) <= 3 * history.shape[1]:
        return np.zeros((targets.shape[1], moves.shape[1]), int)
    changes = series.windows(targets, rows, np.array([0, 1]))
    answers, changes_left = np.hsplit(unexplained(history, np.hstack([moves[rows], changes])), [moves.shape[1]])
    effects = regress(changes_left, answers) * np.linalg.norm(changes_left, axis=0)[:, None]
    return (abs(effects) > SIGNIFICANT * answers.std(0) + 1e-6) * np.count_nonzero(changes, axis=0)[:, None]
