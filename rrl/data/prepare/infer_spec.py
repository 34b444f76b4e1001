"""Infers the task's `Spec` from the data, the simulator and the user's settings, and checks that they agree."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rrl.config import EnvConfig, as_list
from rrl.core import UserError, print_note, require, suggest, warn
from rrl.core.observations import Observation, Shape, image_layout, map_parts, named_parts
from rrl.data import (
    Actions,
    ContinuousActions,
    Dataset,
    DiscreteActions,
    MultiDiscreteActions,
    Spec,
    TableColumns,
    logged_moves,
    measure_origin,
)
from rrl.data.prepare.infer_actions import MAX_LABELS, choices_of, infer_actions, require_mostly_within, valid_actions
from rrl.data.readers.tables.columns import matching_columns
from rrl.envs.spaces import is_text_space, label_ranges, leaf_spaces, zero_observation

RATE_SLACK = 0.02  # of the rate: a logged move may exceed the limit by this much, as readings are rounded


def infer_spec(dataset: Dataset | None, env: gym.Env | None, config: EnvConfig) -> Spec:
    source = env or dataset
    assert source
    if dataset:
        example, table = map_parts(lambda part: part[0, ...], dataset.episodes.observations), dataset.table
    else:
        example, table = zero_observation(source.observation_space), TableColumns()  # type: ignore[arg-type]
    shape, observe = map_parts(np.shape, example), config.observed
    if env and dataset:
        require_observations_fit(shape, env, "The data")
    if observe and table.observation:
        observe = [*observation_indices("env.observe", observe, shape, table.observation)]
    for key in ("exogenous", "setpoints"):  # only a world uses them, but a mistake shows at once
        observation_indices(f"env.{key}", getattr(config, key), shape, table.observation)
    actuator = observation_indices("env.actuator", config.actuator, shape, table.observation)
    actions = infer_actions(dataset, source.action_space, config.action_type, config.limits, actuator)
    spec = infer_frames(example, source.observation_space, observe, actions, table)
    if config.privileged and spec.observe:
        whole = infer_frames(example, source.observation_space, None, actions, table)
        spec = replace(spec, privileged={"labels": whole.labels, "images": whole.images})
    if dataset:
        _require_known_labels(spec, dataset)
        _require_masks_fit(spec, dataset)
        _check_rate(spec, dataset)
        spec = replace(spec, origin=measure_origin(dataset.episodes, spec))
    return spec


def observation_indices(key: str, wanted: Any, shape: Shape | dict[str, Shape], columns: Sequence[str]) -> list[int]:
    """The entries of a vector observation that the setting `key` selects, by index, column name or `prefix*`."""
    indices: list[int] = []
    for entry in as_list(wanted):
        if isinstance(shape, dict) or len(shape) != 1:
            raise UserError(f"{key} needs observations that are one vector, and these have shape {shape}.")
        if isinstance(entry, int):
            require(
                0 <= entry < shape[0],
                f"{key} has index {entry}, but observations have shape {shape}: use 0 to {shape[0] - 1}.",
            )
            indices.append(entry)
            continue
        hint = suggest(entry, set(columns)) if columns else "These observations have no names, so give indices."
        require(
            found := set(matching_columns(entry, columns)),
            f"{key} has {entry}, but no observation column matches it. {hint}",
        )
        indices += [index for index, name in enumerate(columns) if name in found]
    return indices


def _require_masks_fit(spec: Spec, dataset: Dataset) -> None:
    if (masks := dataset.episodes.masks) is None:
        return
    remedy = "To leave the mask out, add 'env.columns.mask=[]'."
    require(spec.discrete, f"A mask limits discrete actions, and these are continuous. {remedy}")
    if masks.shape[1] != (size := spec.choices.mask_size):
        raise UserError(f"The mask has {masks.shape[1]} entries, but there are {size} choices. {remedy}")
    episodes = dataset.episodes
    at_steps = np.delete(masks, episodes.first_frames + episodes.lengths, 0)
    taken = spec.choices.scores_at(
        spec.choices.allowed(torch.as_tensor(at_steps)), torch.as_tensor(spec.actions.encode(episodes.actions))
    )
    if (forbidden := ~torch.stack(taken).all(0).numpy()).any():
        found = f"In {np.count_nonzero(forbidden):,} steps, first in step {forbidden.argmax()} (counting from 0),"
        raise UserError(f"{found} the logged action is one that the mask forbids. In a mask, 1 means allowed. {remedy}")


def _check_rate(spec: Spec, dataset: Dataset) -> None:
    if spec.limits_rate:
        moves = logged_moves(dataset.episodes, spec, spec.actions.encode(dataset.episodes.actions))
        if share := np.mean((np.abs(moves) > 1 + RATE_SLACK).any(1)):
            warn(f"{100 * share:.2g}% of the data's actions move faster than env.limits.rate, and are clipped to it.")


def require_data_fits(spec: Spec, dataset: Dataset) -> None:
    """Check that weights trained for `spec` can be used with `dataset`."""
    shape, logged = map_parts(lambda part: part.shape[1:], dataset.episodes.observations), dataset.episodes.actions
    if shape != spec.observation_shape:
        raise UserError(f"The weights take observations of shape {spec.observation_shape}, but the data has {shape}.")
    _require_known_labels(spec, dataset)
    if not valid_actions(spec.actions, logged).all():
        raise UserError(f"The data has actions that the weights, with their {spec.actions}, do not take.")
    _require_masks_fit(spec, dataset)
    if isinstance(spec.actions, ContinuousActions):
        low, high = np.array([spec.actions.low, spec.actions.high])
        require_mostly_within(logged.reshape(len(logged), -1), low, high, "the range of the weights' run")


def require_fit(spec: Spec, env: gym.Env, owner: str) -> None:
    """Check that weights trained for `spec` can run in `env`. `owner` is what the message calls them."""
    require_observations_fit(spec.observation_shape, env, owner)
    actions, space, offered = spec.actions, env.action_space, choices_of(env.action_space)
    if isinstance(actions, DiscreteActions):
        fits = isinstance(offered, DiscreteActions) and set(actions.labels) <= set(offered.labels)
        description = f"the actions {list(actions.labels)}"
    elif isinstance(actions, MultiDiscreteActions):
        fits = isinstance(offered, MultiDiscreteActions) and len(offered.counts) == len(actions.counts)
        fits = fits and all(np.isin(*pair).all() for pair in zip(actions.values, offered.values, strict=True))  # type: ignore[union-attr]
        description = f"choices among {list(actions.counts)}"
    else:
        fits = isinstance(space, gym.spaces.Box) and math.prod(space.shape) == len(actions.low)
        description = f"continuous actions of shape {actions.shape}"
    require(fits, f"The policy takes {description}, but the simulator needs {space}. Check env.id and env.kwargs.")
    if isinstance(actions, ContinuousActions) and isinstance(space, gym.spaces.Box):
        extremes = np.array([actions.low, actions.high])
        if not np.allclose(extremes, extremes.clip(space.low.ravel(), space.high.ravel())):
            warn(f"The policy's actions, from {extremes.min():g} to {extremes.max():g}, can lie outside {space}.")


def _require_known_labels(spec: Spec, dataset: Dataset) -> None:
    invalid = spec.labels and spec.find_invalid(dataset.episodes.observations)
    require(not invalid, f"The data holds {invalid} among its observations. Check env.id.")


def infer_frames(
    example: Observation, space: gym.Space | None, observe: list | None, actions: Actions, table: TableColumns
) -> Spec:
    """`example` is one observation without its text. Only a `space` can say that whole numbers are labels."""
    shape, spaces = map_parts(np.shape, example), {} if space is None else leaf_spaces(space)
    seen, inner = (
        _observed_parts(observe, shape) if isinstance(shape, dict) else (_observed_indices(observe, shape), {})
    )
    spec, labels, images = Spec(shape, seen, actions, table=table, inner=inner), {}, {}
    for name, part in named_parts(spec.visible(example)).items():
        if name in spaces and (ranges := label_ranges(spaces[name])) is not None:
            if (entries := spec.entries_of(name)) and ranges.ndim > 1:
                ranges = ranges.take(entries, -2)
            if (count := ranges[..., 1].sum()) > MAX_LABELS:
                raise UserError(f"{name or 'The observation'} has {count:,} labels, and the limit is {MAX_LABELS:,}.")
            labels[name] = tuple(map(tuple, ranges.reshape(-1, 2).tolist()))
        elif layout := image_layout(part.shape, part.dtype):
            images[name] = layout
    if not observe and (texts := [name for name, part in spaces.items() if is_text_space(part)]):
        print_note(f"The agent does not see the text in {', '.join(texts)}.")
    return replace(spec, labels=labels, images=images)


def require_observations_fit(shape: Shape | dict[str, Shape], env: gym.Env, owner: str) -> None:
    env_shape = map_parts(np.shape, zero_observation(env.observation_space))
    if (env_shape or (1,)) != (shape or (1,)):  # a scalar observation is read from data with shape (1,)
        problem = f"{owner} has observations of shape {shape}, but the simulator's have shape {env_shape}"
        raise UserError(f"{problem}. Check env.id and env.kwargs.")


def _observed_indices(observe: list | None, shape: Shape) -> tuple[int, ...] | None:
    for index in observe or ():
        require(shape, "The observation is a single value, so env.observe has nothing to choose. Leave it out.")
        last = shape[-1] - 1
        if not (isinstance(index, int) and 0 <= index <= last):
            raise UserError(f"env.observe has index {index}, but observations have shape {shape}: use 0 to {last}.")
    return tuple(observe) if observe else None


def _observed_parts(observe: list | None, shapes: dict[str, Shape]) -> tuple[tuple[str, ...] | None, dict[str, Any]]:
    """`Spec.observe` and `Spec.inner`. A key selects the parts nested under it, and `state.2` an entry of a part."""
    whole, inner = set[str](), dict[str, list[int]]()
    for key in map(str, observe or ()):
        below = [name for name in shapes if f"{name}.".startswith(f"{key}.")]
        if not below and (match := re.fullmatch(r"(.+)(?:\.([0-9]+)|\[([0-9]+)\])", key)) and match[1] in shapes:
            inner.setdefault(match[1], []).extend(
                _observed_indices([int(match[2] or match[3])], shapes[match[1]]) or ()
            )
        else:
            require(below, f"env.observe has {key}, but the observations have no such part. {suggest(key, shapes)}")
        whole.update(below)
    seen = tuple(name for name in shapes if name in whole or name in inner) or None
    return seen, {name: tuple(entries) for name, entries in inner.items() if name not in whole}
