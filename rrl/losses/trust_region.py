"""How far a policy may move from the behaviour policy, and in which direction. docs/cql.md gives the reasons."""

from torch import Tensor

# Radii are in standard deviations of the behaviour's noise.
LOGGED_RADIUS = 3.0  # further out than this, the log holds almost no actions for the critic to learn from
LEAST_RADIUS = 1e-3  # keeps the weight of imitation finite
FULL_HEADROOM = 0.5  # standard deviations of the reward: a log whose best stretches gain this much gets that radius
BROAD_NOISE = 0.2  # of the actions' variance: noise of this size alone allows a radius of 1
POWER = 4  # half of either kind of evidence allows a sixteenth of the radius, since a fall costs more than a gain pays


def trust_radius(headroom: float, unexplained: Tensor) -> Tensor:
    """Large if the log shows clearly better outcomes than its usual ones, or if its actions are mostly random.

    `headroom` is `Scales.reward_headroom`, and `unexplained` the fraction of the actions' variance that is noise.
    """
    for_gain = LOGGED_RADIUS * min(1.0, headroom / FULL_HEADROOM) ** POWER
    return (unexplained / BROAD_NOISE) ** POWER + (for_gain + LEAST_RADIUS)


def bounded_gradient(gradient: Tensor) -> Tensor:
    """g / √(1 + ‖g‖²) for g `[..., A]`: unchanged while it is short, and never longer than 1.

    Q is steepest in rare states, where it is also least accurate. Those must not get the largest moves.
    """
    return gradient * (1 + gradient.square().sum(-1, keepdim=True)).rsqrt()
