"""Converts observations and actions between Gymnasium's spaces and rrl's arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from rrl.core import UserError, require
from rrl.core.observations import Observation, flatten

NUMERIC_SPACES = Box | Discrete | MultiDiscrete | MultiBinary
NUMERIC_NAMES = "Box, Discrete, MultiDiscrete and MultiBinary"


def leaf_spaces(space: gym.Space) -> dict[str, gym.Space]:
    """The leaf spaces by dotted name. A space that is not a Dict or Tuple gets the name ""."""
    parts = flatten(_as_containers(space))
    require(len(parts) == _count_leaves(space), f"Two parts of {space} have the same dotted name. Rename one.")
    for name, part in parts.items():
        if not (isinstance(part, NUMERIC_SPACES) or is_text_space(part)):
            found = f"The observation{name and f' part {name}'} is a {type(part).__name__} space"
            raise UserError(f"{found}, with no fixed shape. rrl takes {NUMERIC_NAMES}, alone or in a Dict or Tuple.")
    return parts


def is_text_space(space: gym.Space) -> bool:
    return isinstance(space, Text) or np.dtype(space.dtype).kind == "U"


def label_ranges(space: gym.Space) -> np.ndarray | None:
    """`[*shape, 2]`: each entry's first label and number of labels, if the space holds labels."""
    if isinstance(space, Discrete | MultiDiscrete):
        return np.stack([space.start, space.n if isinstance(space, Discrete) else space.nvec], -1).astype(np.int64)
    return None


def copy_observation(observation: Any, parts: Mapping[str, gym.Space]) -> Observation:
    """Copy an observation, because a simulator may reuse its arrays. A nested one is flattened into `parts`."""
    given, copies = flatten(observation, leaves=parts), {}
    for name, space in parts.items():
        require(name in given, f"The simulator's observation lacks {name}, which its observation_space has.")
        copies[name] = np.array(given[name])
        if not is_text_space(space) and copies[name].shape != space.shape:
            found = f"The simulator's observation{name and f' part {name}'} has shape {copies[name].shape}"
            raise UserError(f"{found}, but its observation_space says {space.shape}.")
        if space.dtype == np.uint8 != copies[name].dtype:
            copies[name] = copies[name].astype(np.uint8)
            require((given[name] == copies[name]).all(), f"The simulator's observation is not the uint8 of {space}.")
    return copies.get("", copies)


def as_action(space: gym.Space, action: np.ndarray) -> Any:
    """Cast to the space's type and shape. A policy trained on data alone may give labels like 1.0, or omit an axis."""
    if isinstance(space, Discrete):
        return int(action)
    shaped = np.array(action).reshape(space.shape or ())  # a copy, which the simulator may change
    return shaped if np.dtype(space.dtype).kind == "f" else np.asarray(np.rint(shaped), space.dtype)


def zero_observation(space: gym.Space) -> Observation:
    """An all-zero observation, without any text parts."""
    spaces = leaf_spaces(space).items()
    parts = {name: np.zeros(part.shape or (), part.dtype) for name, part in spaces if not is_text_space(part)}
    require(parts, f"The observations, {space}, hold no numbers.")
    return parts.get("", parts)


def unflatten(
    space: gym.Space, parts: Mapping[str, Any], as_dict: Callable = dict, as_tuple: Callable = tuple, name: str = ""
) -> Any:
    """Undo `flatten`: nest `parts` in the dicts and tuples that `space` describes."""
    prefix = name and f"{name}."
    if isinstance(space, Dict):
        return as_dict([(key, unflatten(it, parts, as_dict, as_tuple, f"{prefix}{key}")) for key, it in space.items()])
    if isinstance(space, Tuple):
        return as_tuple(unflatten(it, parts, as_dict, as_tuple, f"{prefix}{index}") for index, it in enumerate(space))
    return parts[name]


def _as_containers(space: gym.Space) -> Any:
    if isinstance(space, Dict):
        return {key: _as_containers(inner) for key, inner in space.items()}
    return tuple(map(_as_containers, space)) if isinstance(space, Tuple) else space


def _count_leaves(space: gym.Space) -> int:
    if isinstance(space, Dict | Tuple):
        return sum(map(_count_leaves, space.values() if isinstance(space, Dict) else space))
    return 1
