"""Defaults that follow a task's size, which is the count of numbers in an observation and an action."""

import math

SMALL, MEDIUM, LARGE = 10, 20, 80  # the sizes at which a default is given


def by_size(size: int, small: float, medium: float, large: float) -> float:
    """Interpolates between the three values as a power law, to two significant digits. It is constant outside them."""
    start, stop, low, high = (SMALL, MEDIUM, small, medium) if size < MEDIUM else (MEDIUM, LARGE, medium, large)
    share = math.log(min(max(size, start), stop) / start) / math.log(stop / start)
    return float(f"{low * (high / low) ** share:.2g}" if 0 < share < 1 else high if share else low)


def count_by_size(size: int, small: int, medium: int, large: int, step: int = 1) -> int:
    """`by_size`, rounded to a multiple of `step`."""
    return step * round(by_size(size, small, medium, large) / step)
