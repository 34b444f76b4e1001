"""Logged actions in the form that the networks learn. Under a rate limit that is a move; see `ContinuousActions`."""

import numpy as np
import torch

from rrl.data.blocks import convert_rows, row_blocks
from rrl.data.episodes import Episodes
from rrl.data.spec import Spec


def encode_actions(episodes: Episodes, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Each `[S, *action]`: the actions as they were applied, and as they are learned."""
    applied = convert_rows(episodes.actions, spec.actions.encode)
    return applied, logged_moves(episodes, spec, applied).clip(-1, 1) if spec.limits_rate else applied


def logged_moves(episodes: Episodes, spec: Spec, applied: np.ndarray) -> np.ndarray:
    """`[S, size]`, which lie beyond ±1 where the log breaks the rate limit."""
    moves, starts = np.empty_like(applied), episodes.first_steps
    for rows in row_blocks(applied):
        steps = np.arange(rows.start, rows.stop)
        episode = np.searchsorted(starts, steps, "right") - 1
        observations = torch.as_tensor(np.asarray(episodes.observations)[steps + episode]) if spec.actuator else None
        previous, has_previous = torch.as_tensor(applied[steps - 1]), torch.as_tensor(steps > starts[episode])
        position = spec.actuator_position(observations, previous, has_previous)
        moves[rows] = spec.amounts.to_move(torch.as_tensor(applied[rows]), *position).numpy()
    return moves
