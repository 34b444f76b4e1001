"""The margins that a policy must survive where feedback may have biased a fit, as a control engineer would ask."""

from typing import NamedTuple


class Margin(NamedTuple):
    gain: float  # a factor on the fitted effect
    delay: int  # further steps


# What bias remains makes a fitted gain too small, and both a higher gain and a longer delay make a loop oscillate.
MARGINS = (Margin(2.0, 0), Margin(1.6, 1), Margin(1.2, 2), Margin(0.7, 1))
