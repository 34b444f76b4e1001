"""Settles the task's `Spec` from the data, the simulator and the user's word, and refuses what disagrees."""

import math

import gymnasium as gym
import numpy as np

from rrl.data.episodes import Dataset
from rrl.errors import UserError, require, say, warn
from rrl.types import Actions, ContinuousActions, DiscreteActions, Spec

FEW_LABELS = 20  # more distinct whole numbers than this may well be amounts
MOST_LABELS = 10_000


def derive_spec(dataset: Dataset, env: gym.Env | None, observe: list[int] | None, action_type: str | None) -> Spec:
    shape = dataset.episodes.observations.shape[1:]
    width = shape[-1]
    for index in observe or ():
        require(
            0 <= index < width,
            f"env.observe has index {index}, but observations have shape {shape}: use 0 to {width - 1}.",
        )
    space = env.action_space if env else dataset.action_space
    actions = dataset.episodes.actions
    if env:
        require_observations_fit(shape, env, "The data")
    if _is_discrete(actions, space, action_type, dataset.action_type):
        return Spec(shape, tuple(observe) if observe else None, _discrete(actions, space))
    return Spec(shape, tuple(observe) if observe else None, _continuous(actions, space))


def require_observations_fit(shape: tuple[int, ...], env: gym.Env, owner: str) -> None:
    require(
        env.observation_space.shape == shape,
        f"{owner} has observations of shape {shape}, but the simulator's have shape "
        f"{env.observation_space.shape}. Check env.id and env.kwargs.",
    )


def require_actions_fit(actions: Actions, env: gym.Env) -> None:
    """For a trained policy and a simulator that it may not have met."""
    space = env.action_space
    if isinstance(actions, DiscreteActions):
        fits = isinstance(space, gym.spaces.Discrete) and set(actions.labels) <= set(_labels(space))
        ours = f"the actions {list(actions.labels)}"
    else:
        fits = isinstance(space, gym.spaces.Box) and math.prod(space.shape) == actions.size
        ours = f"continuous actions of shape {actions.shape}"
    require(fits, f"The policy takes {ours}, but the simulator needs {space}. Check env.id and env.kwargs.")
    if isinstance(actions, ContinuousActions) and isinstance(space, gym.spaces.Box):
        extremes = np.array([actions.low, actions.high])
        if not np.allclose(extremes, extremes.clip(space.low.ravel(), space.high.ravel())):
            warn(f"The policy's actions, from {extremes.min():g} to {extremes.max():g}, can lie outside {space}.")


def _is_discrete(actions: np.ndarray, space: gym.Space | None, wanted: str | None, declared: str | None) -> bool:
    if space is not None:
        discrete = isinstance(space, gym.spaces.Discrete)
        require(
            wanted in (None, "discrete" if discrete else "continuous"),
            f"env.action_type={wanted} contradicts the action space {space}. Leave it out.",
        )
        return discrete
    if wanted or declared:
        return (wanted or declared) == "discrete"
    if actions.dtype.kind in "Ub":
        return True
    if (actions % 1 != 0).any():
        return False
    values = np.unique(actions)
    counted = np.array_equal(values, np.arange(len(values)))
    require(
        actions.size == len(actions) and len(values) <= FEW_LABELS and (actions.dtype.kind in "iu" or counted),
        f"The actions are whole numbers ({len(values):,} values from {values[0]:g} to {values[-1]:g}), which "
        "could be labels or amounts. Add env.action_type=discrete or env.action_type=continuous.",
    )
    say(f"The actions {values.tolist()} are taken as labels. If they are amounts, add env.action_type=continuous.")
    return True


def _labels(space: gym.spaces.Discrete) -> tuple[int, ...]:
    return tuple(range(int(space.start), int(space.start + space.n)))


def _discrete(actions: np.ndarray, space: gym.Space | None) -> DiscreteActions:
    require(
        actions.size == len(actions),
        f"The data has actions of shape {actions.shape[1:]}, but a discrete action is one label, of shape (). "
        "Check env.id and env.action_type.",
    )
    if isinstance(space, gym.spaces.Discrete):
        foreign = ~np.isin(actions.ravel(), _labels(space))
        if foreign.any():
            row = int(foreign.argmax())
            raise UserError(f"The action {actions.flat[row]} in row {row} of the data is not in {space}. Check env.id.")
        return DiscreteActions(_labels(space))
    labels = np.unique(actions)
    require(
        len(labels) <= MOST_LABELS,
        f"The data has {len(labels):,} different actions, and the limit for discrete ones is {MOST_LABELS:,}. "
        "Use env.action_type=continuous.",
    )
    return DiscreteActions(tuple(labels.tolist()))


def _continuous(actions: np.ndarray, space: gym.Space | None) -> ContinuousActions:
    """Bounds are the space's where it has finite ones, and the data's extremes elsewhere."""
    require(
        actions.dtype.kind != "U",
        "The actions are text, so they cannot be continuous. Check env.id and env.action_type.",
    )
    flat = actions.reshape(len(actions), -1)
    shape, low, high = actions.shape[1:], flat.min(0).astype(float), flat.max(0).astype(float)
    if isinstance(space, gym.spaces.Box):
        require(
            shape == space.shape or flat.shape[1] == math.prod(space.shape) == 1,
            f"The data has actions of shape {shape}, but the action space has shape {space.shape}. Check env.id.",
        )
        shape = space.shape
        low = np.where(space.bounded_below.ravel(), space.low.ravel(), low)
        high = np.where(space.bounded_above.ravel(), space.high.ravel(), high)
        slack = 1e-4 * (high - low)
        outside = ((flat < low - slack) | (flat > high + slack)).mean()
        require(
            outside < 0.9,
            f"{outside:.0%} of the data's actions lie outside {space}. Check their units, and env.id.",
        )
        if outside:
            warn(f"{100 * outside:.2g}% of the data's actions lie outside {space}, and are clipped to it.")
    return ContinuousActions(shape, tuple(low.tolist()), tuple(high.tolist()))
