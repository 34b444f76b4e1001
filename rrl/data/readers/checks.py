"""Checks on arrays from a file. Each error names the array and the row."""

from collections.abc import Callable

import numpy as np

from rrl.core import UserError, refuse_or_warn, require

LARGEST = 1e30  # leaves float32 room for sums and differences


def _location(name: str, index: tuple[int, ...], first_row: int = 0) -> str:
    column = f", column {', '.join(map(str, index[1:]))}" if index[1:] else ""
    return f"{name}, row {first_row + index[0]}{column} (counting from 0),"


def finite(array: np.ndarray, place: Callable[[tuple[int, ...]], str], allow_nan: bool = False) -> np.ndarray:
    """Check that `array` `[N, ...]` is finite. If errors are only warnings, bad values become placeholders."""
    if float(array.min()) > -LARGEST and float(array.max()) < LARGEST:  # false for NaN too
        return array
    good = np.abs(array, dtype=np.float64) < LARGEST
    if (good := good | np.isnan(array) & allow_nan).all():
        return array
    index = tuple(int(i) for i in np.unravel_index(good.argmin(), good.shape))
    value = "NaN or empty" if np.isnan(array[index]) else array[index]
    remedy = "Fix the value, or declare it missing with env.missing.markers and env.missing.hold."
    refuse_or_warn(f"{place(index)} is {value}. {remedy if allow_nan else 'Fix the value, or remove its row.'}")
    return with_placeholders(array, good & ~np.isnan(array))


def with_placeholders(array: np.ndarray, good: np.ndarray) -> np.ndarray:
    """For `rrl inspect`: each value that is not `good` becomes its column's mean."""
    values = np.where(good, array, 0)
    if not (values % 1).any():  # these may be labels, so use the first valid value instead of the mean
        return np.where(good, array, np.take_along_axis(values, good.argmax(0)[None], 0))
    return np.where(good, array, (values.sum(0) / good.sum(0).clip(min=1)).astype(array.dtype))


def numbers(name: str, array: np.ndarray, first_row: int = 0) -> np.ndarray:
    """Check that `array` `[N, ...]` holds finite numbers, and return it."""
    require(array.dtype.kind in "biuf", f"{name} holds {array.dtype} values, where numbers are needed.")
    require(array.size, f"{name} is empty.")
    return finite(array, lambda index: _location(name, index, first_row))


def scalars(name: str, array: np.ndarray) -> np.ndarray:
    """`[N]` numbers from `[N]` or `[N, 1]`."""
    require(array.size == len(array), f"{name} has shape {array.shape}, but needs one value a step.")
    return numbers(name, array.reshape(len(array)))


def flags(name: str, array: np.ndarray) -> np.ndarray:
    """`[N]` Booleans from zeros and ones of any type."""
    array = scalars(name, array)
    if len(invalid := np.flatnonzero((array != 0) & (array != 1))):
        raise UserError(f"{_location(name, (invalid[0],))} is {array[invalid[0]]}, but a flag must be 0 or 1.")
    return array.astype(bool)
