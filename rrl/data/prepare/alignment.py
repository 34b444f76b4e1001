"""Tests whether a row's action produced that row's observation, where rrl expects it to produce the next."""

import numpy as np

from rrl.config import EnvConfig
from rrl.core import warn
from rrl.data import Dataset

LAGS, MAX_STEPS, MAX_COLUMNS = 3, 5_000, 32


def check_alignment(dataset: Dataset, env: EnvConfig) -> None:
    """Feedback also ties an action to its own row. So a plant's form must fit far better than a controller's."""
    episodes, frames = dataset.episodes, dataset.episodes.observations
    is_plain = not isinstance(frames, dict) and frames.ndim == 2 and episodes.actions.dtype.kind != "U"
    if env.action_shift is not None or not is_plain or episodes.actions[0].size > MAX_COLUMNS:
        return
    steps = np.arange(0, len(episodes.rewards), 1 + len(episodes.rewards) // MAX_STEPS)
    episode = np.searchsorted(episodes.last_steps, steps)
    steps, episode = (it[steps - episodes.first_steps[episode] >= LAGS] for it in (steps, episode))
    if len(steps) < 20 * (LAGS + episodes.actions[0].size):
        return
    now, before = (episodes.actions[steps - lag].reshape(len(steps), -1).astype(float) for lag in (0, 1))
    is_held = (now == before).all(1).mean() > 0.5
    # A smooth action may be any filter of the readings, so only one that jumps or is held can tell.
    suspects, lagged = (
        [],
        np.asarray(frames)[(steps + episode)[:, None] - np.arange(LAGS + 1), :MAX_COLUMNS].astype(float),
    )
    for entry, (reading, past) in enumerate((it[0], it[1:].T) for it in lagged.T):
        as_own, as_next = (_error(reading, past, it) + 1e-9 * reading.var() for it in (now, before))
        if 2 * as_next < as_own:  # then a column that leads is only a meter of the action
            return
        if 2 * as_own < min(as_next, _error(reading, now), _error(reading, past[:, :1], now - before)):
            suspects += [entry] * bool(is_held or _error(now, before, past) > now.var(0).mean() / 4)
    if suspects:
        name = dataset.table.observation[suspects[0]] if dataset.table.observation else f"obs[{suspects[0]}]"
        problem = f"The action explains the change of {name} into its own row, and not into the next"
        warn(f"{problem}. If a row holds an action and its result, set env.action_shift=1. If not, set it to 0.")


def _error(target: np.ndarray, *inputs: np.ndarray) -> float:
    """The mean square that least squares leaves."""
    x, y = (it - it.mean(0) for it in (np.hstack(inputs), target))
    x = x / np.linalg.norm(x, axis=0).clip(min=1e-300)
    return float(np.square(y - x @ np.linalg.lstsq(x, y)[0]).mean())
