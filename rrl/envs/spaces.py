"""Gymnasium's spaces in rrl's terms."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from rrl.core import require
from rrl.core.observations import Observation, flatten

NUMERIC_SPACES = Box | Discrete | MultiDiscrete | MultiBinary


def leaf_spaces(space: gym.Space) -> dict[str, gym.Space]:
    """The parts by dotted name; a bare space has the empty one."""
    parts = flatten(_plain(space))
    require(len(parts) == _count(space), f"Two parts of {space} have the same dotted name. Rename one.")
    for name, part in parts.items():
        require(
            isinstance(part, NUMERIC_SPACES) or is_text_space(part),
            f"The observation{name and f' part {name}'} is a {type(part).__name__} space, which has no fixed shape. "
            "rrl takes Box, Discrete, MultiDiscrete and MultiBinary, alone or in a Dict or Tuple.",
        )
    return parts


def is_text_space(space: gym.Space) -> bool:
    return isinstance(space, Text) or np.dtype(space.dtype).kind == "U"


def label_ranges(space: gym.Space) -> np.ndarray | None:
    """`[*shape, 2]`: each entry's first label and number of labels, if the space holds labels."""
    if isinstance(space, Discrete | MultiDiscrete):
        return np.stack([space.start, space.n if isinstance(space, Discrete) else space.nvec], -1).astype(np.int64)
    return None


def copy_observation(observation: Any, parts: Mapping[str, gym.Space]) -> Observation:
    """A copy, as a simulator may reuse its arrays, and flat if it has `parts`."""
    given = flatten(observation, whole=parts)
    copies = {}
    for name, space in parts.items():
        require(name in given, f"The simulator's observation lacks {name}, which its observation_space has.")
        copies[name] = np.array(given[name])
        require(
            is_text_space(space) or copies[name].shape == space.shape,
            f"The simulator's observation{name and f' part {name}'} has shape {copies[name].shape}, "
            f"but its observation_space says {space.shape}.",
        )
        if space.dtype == np.uint8 != copies[name].dtype:
            copies[name] = copies[name].astype(np.uint8)
            require((given[name] == copies[name]).all(), f"The simulator's observation is not the uint8 of {space}.")
    return copies.get("", copies)


def as_action(space: gym.Space, action: np.ndarray) -> Any:
    """A policy trained with no simulator acts in the data's types: labels such as 1.0, or no action axis."""
    if isinstance(space, Discrete):
        return int(action)
    shaped = np.array(action).reshape(space.shape or ())  # a copy, which the simulator may change
    return shaped if np.dtype(space.dtype).kind == "f" else np.asarray(np.rint(shaped), space.dtype)


def zero_observation(space: gym.Space) -> Observation:
    """An observation of zeros, without its text."""
    parts = {
        name: np.zeros(part.shape or (), part.dtype)
        for name, part in leaf_spaces(space).items()
        if not is_text_space(part)
    }
    require(parts, f"The observations, {space}, hold no numbers.")
    return parts.get("", parts)


def unflatten(
    space: gym.Space, parts: Mapping[str, Any], as_dict: Callable = dict, as_tuple: Callable = tuple, name: str = ""
) -> Any:
    """Undo `flatten`: the dicts and tuples of `space`, with `parts` in them."""
    prefix = name and f"{name}."
    if isinstance(space, Dict):
        return as_dict([(key, unflatten(it, parts, as_dict, as_tuple, f"{prefix}{key}")) for key, it in space.items()])
    if isinstance(space, Tuple):
        return as_tuple(unflatten(it, parts, as_dict, as_tuple, f"{prefix}{index}") for index, it in enumerate(space))
    return parts[name]


def _plain(space: gym.Space) -> Any:
    if isinstance(space, Dict):
        return {key: _plain(inner) for key, inner in space.items()}
    return tuple(map(_plain, space)) if isinstance(space, Tuple) else space


def _count(space: gym.Space) -> int:
    if isinstance(space, Dict | Tuple):
        return sum(map(_count, space.values() if isinstance(space, Dict) else space))
    return 1
