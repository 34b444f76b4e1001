"""Infers the task's `Spec` from the data, the simulator and the user's settings, and checks that they agree."""

import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from rrl.core import UserError, print_note, refuse_or_warn, require, suggest, warn
from rrl.core.observations import Observation, Shape, image_layout, map_parts, named_parts
from rrl.data import Actions, ContinuousActions, Dataset, DiscreteActions, MultiDiscreteActions, Spec, row_blocks
from rrl.data.readers.tables.columns import matching_columns
from rrl.envs.spaces import NUMERIC_NAMES, NUMERIC_SPACES, is_text_space, label_ranges, leaf_spaces, zero_observation

FEW_LABELS = 20  # more distinct whole numbers than this may well be continuous values
MAX_LABELS = 10_000  # the most labels in an action, or in one part of an observation


def infer_spec(dataset: Dataset | None, env: gym.Env | None, observe: list | None, action_type: str | None) -> Spec:
    if dataset is None:
        assert env is not None
        discrete = _is_discrete(np.empty(0), env.action_space, action_type, None)
        actions = choices_of(env.action_space) if discrete else _bounded_actions(env.action_space)
        assert actions is not None
        return infer_frames(zero_observation(env.observation_space), env.observation_space, observe, actions)

    example, logged = map_parts(lambda part: part[0, ...], dataset.episodes.observations), dataset.episodes.actions
    if env:
        require_observations_fit(map_parts(np.shape, example), env, "The data")
    space = env.action_space if env else dataset.action_space
    discrete = _is_discrete(logged, space, action_type, dataset.action_type)
    if observe and dataset.features and np.ndim(example) == 1:
        observe = [index for entry in observe for index in _feature_indices(entry, dataset.features)]
    actions = _discrete_actions(logged, space) if discrete else _continuous_actions(logged, space)
    spec = infer_frames(example, (env or dataset).observation_space, observe, actions)
    _require_known_labels(spec, dataset)
    return spec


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


def _feature_indices(wanted: int | str, features: list[str]) -> list[int]:
    """The observation indices that `wanted` selects. It is an index, a column's name or a `prefix*`."""
    if isinstance(wanted, int):
        return [wanted]
    found = set(matching_columns(wanted, features))
    require(found, f"env.observe has {wanted}, but no observation column matches it. {suggest(wanted, set(features))}")
    return [index for index, name in enumerate(features) if name in found]


def require_data_fits(spec: Spec, dataset: Dataset) -> None:
    """Check that weights trained for `spec` can be used with `dataset`."""
    shape, logged = map_parts(lambda part: part.shape[1:], dataset.episodes.observations), dataset.episodes.actions
    if shape != spec.observation_shape:
        raise UserError(f"The weights take observations of shape {spec.observation_shape}, but the data has {shape}.")
    _require_known_labels(spec, dataset)
    if isinstance(spec.actions, ContinuousActions):
        fits = logged.dtype.kind != "U" and logged[0].size == spec.actions.size
    else:
        fits = bool(_valid_choices(spec.actions, logged).all())
    require(fits, f"The data has actions that the weights, with their {spec.actions}, do not take.")
    if isinstance(spec.actions, ContinuousActions):
        low, high = np.array([spec.actions.low, spec.actions.high])
        _require_mostly_within(logged.reshape(len(logged), -1), low, high, "the range of the weights' run")


def require_fit(spec: Spec, env: gym.Env, owner: str) -> None:
    """Check that weights trained for `spec` can run in `env`. `owner` is what the message calls them."""
    require_observations_fit(spec.observation_shape, env, owner)
    actions, space, offered = spec.actions, env.action_space, choices_of(env.action_space)
    if isinstance(actions, DiscreteActions):
        fits = isinstance(offered, DiscreteActions) and set(actions.labels) <= set(offered.labels)
        description = f"the actions {list(actions.labels)}"
    elif isinstance(actions, MultiDiscreteActions):
        fits, description = actions == offered, f"choices among {list(actions.counts)}"
    else:
        fits = isinstance(space, gym.spaces.Box) and math.prod(space.shape) == actions.size
        description = f"continuous actions of shape {actions.shape}"
    require(fits, f"The policy takes {description}, but the simulator needs {space}. Check env.id and env.kwargs.")
    if isinstance(actions, ContinuousActions) and isinstance(space, gym.spaces.Box):
        extremes = np.array([actions.low, actions.high])
        if not np.allclose(extremes, extremes.clip(space.low.ravel(), space.high.ravel())):
            warn(f"The policy's actions, from {extremes.min():g} to {extremes.max():g}, can lie outside {space}.")


def _require_known_labels(spec: Spec, dataset: Dataset) -> None:
    invalid = spec.labels and spec.find_invalid(dataset.episodes.observations)
    require(not invalid, f"The data holds {invalid} among its observations. Check env.id.")


def _is_discrete(actions: np.ndarray, space: gym.Space | None, wanted: str | None, declared: str | None) -> bool:
    if space is not None:
        discrete = choices_of(space) is not None
        if wanted not in (None, "discrete" if discrete else "continuous"):
            raise UserError(f"env.action_type={wanted} contradicts the action space {space}. Leave it out.")
        return discrete
    if wanted or declared:
        return (wanted or declared) == "discrete"
    if actions.dtype.kind in "Ub":
        return True
    if any((actions[rows] % 1).any() for rows in row_blocks(actions)):
        return False
    values = np.unique(actions)
    are_indices = actions.dtype.kind in "iu" or np.array_equal(values, np.arange(len(values)))
    if actions.size != len(actions) or len(values) > FEW_LABELS or not are_indices:
        found = f"The actions are whole numbers ({len(values):,} values from {values[0]:g} to {values[-1]:g})"
        remedy = "Add env.action_type=discrete or env.action_type=continuous."
        raise UserError(f"{found}, which could be labels or amounts. {remedy}")
    print_note(f"The actions {values.tolist()} are taken as labels. For amounts, add env.action_type=continuous.")
    return True


def _valid_choices(choices: DiscreteActions | MultiDiscreteActions, actions: np.ndarray) -> np.ndarray:
    """`[N]`: whether each of the logged actions is one of the choices."""
    flat = actions.reshape(len(actions), -1)
    if isinstance(choices, DiscreteActions):
        return np.isin(flat[:, 0], choices.labels) & (flat.shape[1] == 1)
    if flat.dtype.kind == "U" or flat.shape[1] != len(choices.counts):
        return np.zeros(len(flat), dtype=bool)
    entries = flat - np.array(choices.starts)
    return ((entries >= 0) & (entries < choices.counts) & (entries % 1 == 0)).all(1)


def _discrete_actions(actions: np.ndarray, space: gym.Space | None) -> Actions:
    choices = None if space is None else choices_of(space)
    if actions.size != len(actions) and not isinstance(choices, MultiDiscreteActions):
        problem = f"The data has actions of shape {actions.shape[1:]}, but a discrete action is one label, of shape ()"
        raise UserError(f"{problem}, unless the action space is MultiDiscrete. Check env.id and env.action_type.")
    if choices:
        if not (valid := _valid_choices(choices, actions)).all():
            action, row = actions[valid.argmin()].squeeze(), valid.argmin()
            raise UserError(f"The action {action} in row {row} of the data is not in {space}. Check env.id.")
        return choices
    if len(labels := np.unique(actions)) > MAX_LABELS:
        problem = f"The data has {len(labels):,} different actions, and the limit for discrete ones is {MAX_LABELS:,}"
        raise UserError(f"{problem}. Use env.action_type=continuous.")
    return DiscreteActions(tuple(labels.tolist()))


def _bounded_actions(space: gym.Space) -> ContinuousActions:
    assert isinstance(space, gym.spaces.Box)
    require(space.is_bounded(), f"Learning online needs bounds on the actions, and {space} has none. Set them.")
    low, high = (tuple(bound.astype(float).ravel().tolist()) for bound in (space.low, space.high))
    return ContinuousActions(space.shape, low, high)


def _continuous_actions(actions: np.ndarray, space: gym.Space | None) -> Actions:
    """Bounds are the space's where it has finite ones, and the data's extremes elsewhere."""
    if actions.dtype.kind == "U":
        raise UserError("The actions are text, so they cannot be continuous. Check env.id and env.action_type.")
    flat = actions.reshape(len(actions), -1)
    shape, low, high = actions.shape[1:], flat.min(0).astype(float), flat.max(0).astype(float)
    if isinstance(space, gym.spaces.Box):
        if shape != space.shape and not flat.shape[1] == math.prod(space.shape) == 1:
            raise UserError(f"The data has actions of shape {shape}, but their space has {space.shape}. Check env.id.")
        shape = space.shape
        low = np.where(space.bounded_below.ravel(), space.low.ravel(), low)
        high = np.where(space.bounded_above.ravel(), space.high.ravel(), high)
        _require_mostly_within(flat, low, high, str(space))
    return ContinuousActions(shape, tuple(low.tolist()), tuple(high.tolist()))


def _require_mostly_within(actions: np.ndarray, low: np.ndarray, high: np.ndarray, bounds: str) -> None:
    slack = 1e-4 * (high - low)
    outside = (np.count_nonzero(actions < low - slack) + np.count_nonzero(actions > high + slack)) / actions.size
    if outside >= 0.9:
        refuse_or_warn(f"{outside:.0%} of the data's actions lie outside {bounds}. Check their units, and env.id.")
    elif outside:
        warn(f"{100 * outside:.2g}% of the data's actions lie outside {bounds}, and are clipped to it.")


def infer_frames(example: Observation, space: gym.Space | None, observe: list | None, actions: Actions) -> Spec:
    """`example` is one observation without its text. Only a `space` can say that whole numbers are labels."""
    shape, spaces = map_parts(np.shape, example), {} if space is None else leaf_spaces(space)
    seen = _observed_names(observe, shape) if isinstance(shape, dict) else _observed_indices(observe, shape)
    spec, labels, images = Spec(shape, seen, actions), {}, {}
    for name, part in named_parts(spec.visible(example)).items():
        if name in spaces and (ranges := label_ranges(spaces[name])) is not None:
            if spec.observe and not name and ranges.ndim > 1:
                ranges = ranges.take(spec.observe, -2)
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


def _observed_names(observe: list | None, shapes: dict[str, Shape]) -> tuple[str, ...] | None:
    """The names of the parts that `observe` selects. A key selects all the parts nested under it."""
    below = {str(key): [name for name in shapes if f"{name}.".startswith(f"{key}.")] for key in observe or ()}
    for key, names in below.items():
        require(names, f"env.observe has {key}, but the observations have no such part. {suggest(key, shapes)}")
    return tuple(name for name in shapes if any(name in names for names in below.values())) or None
