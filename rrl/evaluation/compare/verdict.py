"""The rules that turn an estimate into a verdict."""

import math
from typing import Any, NamedTuple

ENOUGH_STEPS = 1_000
MIN_GAIN = 0.01  # as a share of the baseline's absolute mean reward; a smaller gain or loss counts as none
NO_GAIN_BELOW = 0.08  # an interval that holds zero rules out a useful gain only if it ends below this share
MAX_EXTRAPOLATION = 3.0
MORE_OFTEN, MORE_POINTS = 0.25, 0.01  # a constraint is broken clearly more often beyond both of these


class Estimate(NamedTuple):
    gain: float
    margin: float  # to either side
    scale: float  # the baseline's absolute mean reward
    error: float  # the standard error, which is the part of the margin that is due to chance
    bias: float = 0.0  # by how much the estimate of the baseline's reward exceeds the logged one

    @property
    def interval(self) -> tuple[float, float]:
        """It also holds if the policy's reward was estimated without the baseline's bias."""
        return self.gain - self.margin + min(self.bias, 0), self.gain + self.margin + max(self.bias, 0)


def judge(
    estimate: Estimate, doubt: str | None, constraints: dict[str, Any], loses_warm: bool = False
) -> dict[str, Any]:
    """A `doubt` says why the estimate cannot be trusted, and what would settle it.

    `loses_warm` says that the policy earns less when it takes over in the middle of an episode.
    """
    gain, scale, (low, high) = estimate.gain, estimate.scale, estimate.interval
    span = f"{gain:+.3g} a step (from {low:+.3g} to {high:+.3g})"
    broken = [name for name, it in constraints.items() if is_broken_more_often(it["broken"], it["broken_by_baseline"])]
    if doubt:
        verdict, reason = "unknown", doubt
    elif high < -MIN_GAIN * scale:
        verdict, reason = "worse", f"It earns less than the controller: {span}."
    elif broken:
        shares = "{broken:.1%} of the steps, against the controller's {broken_by_baseline:.1%}"
        verdict = "no_gain" if gain > -MIN_GAIN * scale else "worse"
        reason = f"It breaks {broken[0]} in {shares.format(**constraints[broken[0]])}."
    elif low > MIN_GAIN * scale and not loses_warm:
        verdict, reason = "better", f"It earns more than the controller: {span}."
    elif low > MIN_GAIN * scale:
        verdict, reason = "no_gain", "It gains from an episode's start, but loses if it takes over from the controller."
    elif high < NO_GAIN_BELOW * scale:
        verdict, reason = "no_gain", f"It earns about what the controller does: {span}."
    else:
        remedy = "a longer log with more varied actions would narrow it"
        verdict, reason = "unknown", f"The estimate, {span}, is too uncertain; {remedy}."
    found = {"gain": gain, "gain_interval": [low, high], "gain_error": estimate.error}
    return found | {"verdict": verdict, "reason": reason, "constraints": constraints}


def extrapolation_error(bias: float, distance: float) -> float:
    """A network that misjudges the controller by `bias` misjudges a policy by more, the further that is from the log.

    `distance` is the policy's mean squared distance from the clone, divided by that of the logged actions.
    """
    return abs(bias) * min(math.sqrt(distance), MAX_EXTRAPOLATION)


def too_short(steps: int) -> str:
    return f"The log is too short, with {steps:,} steps; {ENOUGH_STEPS:,} or more, in all usual conditions, are needed."


def is_broken_more_often(ours: float | None, theirs: float) -> bool:
    return ours is not None and ours - theirs > max(MORE_POINTS, MORE_OFTEN * theirs)


def lower_bound(entry: dict[str, Any]) -> float:
    """What a search maximises. A policy that is not `better` never scores above zero, whatever it is promised."""
    return entry["gain_interval"][0] if entry["verdict"] == "better" else min(entry["gain_interval"][0], 0.0)
