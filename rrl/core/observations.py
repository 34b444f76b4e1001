"""A Dict or Tuple observation is stored as a flat dict of "parts" with dotted names. Any other is a single array."""

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Observation: TypeAlias = np.ndarray | dict[str, np.ndarray]

Part = TypeVar("Part")


def named_parts(parts: Part | dict[str, Part]) -> dict[str, Part]:
    """The parts as a dict. A single array gets the name "", so `result.get("", result)` undoes this."""
    return parts if isinstance(parts, dict) else {"": parts}


def map_parts(function: Callable[..., Any], *values: Any) -> Any:
    """Apply `function` to `values`. If they are dicts, apply it once for each key of the first."""
    if isinstance(values[0], dict):
        return {name: function(*(value[name] for value in values)) for name in values[0]}
    return function(*values)


def flatten(nested: Any, leaves: Container[str] = (), name: str = "") -> dict[str, Any]:
    """The leaves of nested mappings and tuples, by dotted name. Entries named in `leaves` are not flattened further."""
    if name in leaves or not isinstance(nested, Mapping | tuple | list):
        return {name: nested}
    flat: dict[str, Any] = {}
    for key, inner in nested.items() if isinstance(nested, Mapping) else enumerate(nested):
        flat |= flatten(inner, leaves, f"{name}.{key}" if name else str(key))
    return flat


def image_layout(shape: Shape, dtype: np.dtype) -> str | None:
    """Whether an array's channels come `first` or `last`; None if it is not an image, such as a stack of vectors."""
    if len(shape) < 2:
        return None
    last = len(shape) > 2 and shape[-1] < min(shape[-3:-1])
    shortest_side = 5 if dtype == np.uint8 else 8 if len(shape) > 2 else 24
    if min(shape[-3:-1] if last else shape[-2:]) < shortest_side:
        return None
    return "last" if last else "first"
