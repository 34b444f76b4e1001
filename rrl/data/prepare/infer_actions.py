"""Infers the kind of action, with its choices or its limits, from the data, the simulator and the user's settings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from rrl.config import LimitsConfig
from rrl.core import UserError, format_names, print_note, refuse_or_warn, require, warn
from rrl.data import Actions, ContinuousActions, Dataset, DiscreteActions, MultiDiscreteActions, row_blocks
from rrl.envs.spaces import NUMERIC_NAMES, NUMERIC_SPACES, label_ranges

FEW_LABELS = 20  # more distinct whole numbers than this may well be continuous values
MAX_LABELS = 10_000  # the most labels in an action, or in one part of an observation


def infer_actions(
    dataset: Dataset | None, space: gym.Space | None, wanted: str | None, limits: LimitsConfig, actuator: Sequence[int]
) -> Actions:
    """`wanted` is `env.action_type`, and `actuator` holds the indices of `env.actuator`."""
    logged, has_limits = None if dataset is None else dataset.episodes.actions, limits.given or bool(actuator)
    is_choice: list[bool] = []
    if space is not None:
        discrete = choices_of(space) is not None
        if wanted not in (None, "discrete" if discrete else "continuous"):
            raise UserError(f"env.action_type={wanted} contradicts the action space {space}. Leave it out.")
    else:
        assert dataset
        is_choice = _choice_entries(dataset, wanted or dataset.action_type, has_limits)
        # A limit on an entry says that it is an amount.
        limited = [np.resize(~np.isnan(np.array(it, dtype=float)), len(is_choice)) for it in vars(limits).values()]
        if wanted is None and dataset.episodes.actions.dtype.kind != "U":
            texts = dataset.table.action_categories
            is_choice = [it and (at in texts or not np.any(limited, 0)[at]) for at, it in enumerate(is_choice)]
        discrete = all(is_choice)
    if discrete:
        require(not has_limits, "env.limits and env.actuator apply to continuous actions, and these are discrete.")
        return _discrete_actions(dataset, space)
    return _continuous_actions(logged, space, is_choice, limits, tuple(actuator))


def choices_of(space: gym.Space) -> DiscreteActions | MultiDiscreteActions | None:
    """The discrete actions of `space`, or None if they are continuous."""
    if not isinstance(space, NUMERIC_SPACES):
        raise UserError(f"The actions are a {type(space).__name__} space; rrl takes {NUMERIC_NAMES}.")
    if isinstance(space, Discrete):
        return DiscreteActions(tuple(range(int(space.start), int(space.start + space.n))))
    space = MultiDiscrete(np.full(space.shape, 2)) if isinstance(space, MultiBinary) else space
    if (ranges := label_ranges(space)) is None:
        return None
    starts, counts = ranges.reshape(-1, 2).T.tolist()
    return MultiDiscreteActions(ranges.shape[:-1], tuple(starts), tuple(counts))


def _choice_entries(dataset: Dataset, wanted: str | None, has_limits: bool) -> list[bool]:
    """For each entry of the logged actions, whether it is a choice among labels, and not an amount."""
    actions, table = dataset.episodes.actions, dataset.table
    flat = actions.reshape(len(actions), -1)
    if actions.dtype.kind == "U" or (actions.dtype.kind == "b" and wanted != "continuous"):
        require(wanted != "continuous", "The actions are text, so they cannot be continuous. Check env.action_type.")
        return [True] * flat.shape[1]
    is_text = [entry in table.action_categories for entry in range(flat.shape[1])]
    if wanted:
        return [text or wanted == "discrete" for text in is_text]
    whole = ~np.logical_or.reduce([(flat[rows] % 1).any(0) for rows in row_blocks(flat)])
    values = {int(entry): np.unique(flat[:, entry]) for entry in np.flatnonzero(whole)}
    integers = dataset.integer_actions or [actions.dtype.kind in "iu"] * flat.shape[1]

    def are_labels(entry: int) -> bool:
        found = values.get(entry, ())
        return 0 < len(found) <= FEW_LABELS and (integers[entry] or np.array_equal(found, np.arange(len(found))))

    is_choice = [text or are_labels(entry) for entry, text in enumerate(is_text)]
    if not whole.all() or (
        any(is_text) and not all(is_choice)
    ):  # a constant is kept as an amount, which needs no choosing
        is_choice = [text or (are_labels(entry) and len(values[entry]) > 1) for entry, text in enumerate(is_text)]
    elif has_limits and not all(is_text):
        return is_text
    elif not all(is_choice) and not table.mask:
        found = np.unique(actions)
        if dataset.integer_actions and not any(integers) and np.abs(found).max() > FEW_LABELS:  # such as 0.0 to 100.0
            print_note("The actions are whole numbers, but written with decimals, so they are taken as amounts.")
            return is_text
        problem = f"The actions are whole numbers ({len(found):,} values from {found[0]:g} to {found[-1]:g})"
        remedy = "Add env.action_type=discrete or env.action_type=continuous."
        raise UserError(f"{problem}, which could be labels or amounts. {remedy}")
    elif table.mask:
        return [True] * len(is_text)
    if not has_limits and (
        guessed := [entry for entry, choice in enumerate(is_choice) if choice and not is_text[entry]]
    ):
        names = [table.action[entry] if table.action else f"action[{entry}]" for entry in guessed]
        which = f"in {format_names(names)}" if len(is_choice) > 1 else values[0].tolist()
        print_note(f"The actions {which} are taken as labels. For amounts, add env.action_type=continuous.")
    return is_choice


def valid_actions(actions: Actions, logged: np.ndarray) -> np.ndarray:
    """`[N]`: whether each of the `logged` actions has the right size, and labels that `actions` knows."""
    flat = logged.reshape(len(logged), -1)
    if isinstance(actions, DiscreteActions):
        return np.isin(flat[:, 0], actions.labels) & (flat.shape[1] == 1)
    valid = np.full(len(flat), flat.dtype.kind != "U" and flat.shape[1] == math.prod(actions.shape))
    choices: Any = actions.values if isinstance(actions, MultiDiscreteActions) else actions.labels
    for column, labels in zip(flat.T, choices, strict=True) if valid.any() and choices else ():
        valid &= np.isin(column, labels) if len(labels) else True
    return valid


def _discrete_actions(dataset: Dataset | None, space: gym.Space | None) -> DiscreteActions | MultiDiscreteActions:
    choices = None if space is None else choices_of(space)
    if dataset is None:
        assert choices
        return choices
    actions = dataset.episodes.actions
    if actions.size != len(actions) and isinstance(choices, DiscreteActions):
        problem = f"The data has actions of shape {actions.shape[1:]}, but a discrete action is one label, of shape ()"
        raise UserError(f"{problem}, unless the action space is MultiDiscrete. Check env.id and env.action_type.")
    if choices and not (valid := valid_actions(choices, actions)).all():
        action, row = actions[valid.argmin()].squeeze(), valid.argmin()
        raise UserError(f"The action {action} in row {row} of the data is not in {space}. Check env.id.")
    return choices or _logged_choices(actions, len(dataset.table.mask))


def _logged_choices(actions: np.ndarray, mask_size: int) -> DiscreteActions | MultiDiscreteActions:
    """With no simulator, the choices are the logged ones. A mask may show that there are further ones, from 0 up."""
    labels = [np.unique(column) for column in actions.reshape(len(actions), -1).T]
    if (count := sum(map(len, labels))) > MAX_LABELS:
        problem = f"The data has {count:,} different actions, and the limit for discrete ones is {MAX_LABELS:,}"
        raise UserError(f"{problem}. Use env.action_type=continuous.")
    if count < mask_size and actions.dtype.kind != "U" and np.isin(actions, np.arange(mask_size)).all():
        sizes = [mask_size] if len(labels) == 1 else [int(found[-1]) + 1 for found in labels]
        labels = [np.arange(size, dtype=actions.dtype) for size in sizes]
    if len(labels) == 1:
        return DiscreteActions(tuple(labels[0].tolist()))
    require(actions.dtype.kind != "U", "Several actions that are text need a column each, in a table.")
    if not any((found % 1).any() for found in labels):
        labels = [found.astype(np.int64) for found in labels]
    counts, values = tuple(map(len, labels)), tuple(tuple(found.tolist()) for found in labels)
    return MultiDiscreteActions(actions.shape[1:], (0,) * len(counts), counts, values)


def _continuous_actions(
    logged: np.ndarray | None,
    space: gym.Space | None,
    is_choice: list[bool],
    limits: LimitsConfig,
    actuator: tuple[int, ...],
) -> ContinuousActions:
    """Bounds are `env.limits`, then the space's where it has finite ones, and the data's extremes elsewhere."""
    box = space if isinstance(space, gym.spaces.Box) else None
    if logged is None:
        assert box
        shape, low, high = box.shape, box.low.astype(float).ravel(), box.high.astype(float).ravel()
    else:
        require(logged.dtype.kind != "U", "The actions are text, so they cannot be continuous. Check env.id.")
        flat = logged.reshape(len(logged), -1)
        shape, low, high = logged.shape[1:], flat.min(0).astype(float), flat.max(0).astype(float)
        if box:
            if shape != box.shape and not flat.shape[1] == math.prod(box.shape) == 1:
                raise UserError(
                    f"The data has actions of shape {shape}, but their space has {box.shape}. Check env.id."
                )
            shape = box.shape
            low = np.where(box.bounded_below.ravel(), box.low.ravel(), low)
            high = np.where(box.bounded_above.ravel(), box.high.ravel(), high)
    amount = ~np.array(is_choice or [False] * len(low))
    low, high = _limit(limits, "low", low, amount), _limit(limits, "high", high, amount)
    rate = _limit(limits, "rate", np.full(len(low), np.inf), amount)
    if not np.isfinite([low, high]).all():
        raise UserError(
            f"Learning online needs bounds on the actions, and {space} has none. Set env.limits.low and .high."
        )
    problem = f"The actions' lower bounds {low.tolist()} lie above {high.tolist()}"
    require((low <= high).all(), f"{problem}. Check env.limits.low and env.limits.high.")
    if len(actuator) not in (0, len(low)):
        raise UserError(
            f"env.actuator needs an observation for each of the action's {len(low)} entries, not {len(actuator)}."
        )
    actions = ContinuousActions(shape, tuple(low.tolist()), tuple(high.tolist()), actuator=actuator)
    if logged is not None:
        require_mostly_within(flat, low, high, "env.limits" if limits.given else str(space))
    if not amount.all():
        columns = zip(flat.T, is_choice, strict=True)
        actions = replace(actions, labels=tuple(tuple(np.unique(it).tolist()) if own else () for it, own in columns))
    return replace(actions, rate=tuple(rate.tolist())) if np.isfinite(rate).any() else actions


def _limit(limits: LimitsConfig, key: str, otherwise: np.ndarray, amount: np.ndarray) -> np.ndarray:
    given = getattr(limits, key)
    if isinstance(given, list) and len(given) != len(otherwise):
        raise UserError(f"env.limits.{key} has {len(given)} entries, but the action has {len(otherwise)}.")
    values = np.array(given, dtype=float)  # null becomes NaN
    return np.where(np.isnan(values) | ~amount, otherwise, values)


def require_mostly_within(actions: np.ndarray, low: np.ndarray, high: np.ndarray, bounds: str) -> None:
    slack = 1e-4 * (high - low)
    outside = (np.count_nonzero(actions < low - slack) + np.count_nonzero(actions > high + slack)) / actions.size
    if outside >= 0.9:
        refuse_or_warn(f"{outside:.0%} of the data's actions lie outside {bounds}. Check their units, and env.id.")
    elif outside:
        warn(f"{100 * outside:.2g}% of the data's actions lie outside {bounds}, and are clipped to it.")
