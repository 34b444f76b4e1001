"""The rules that turn an estimate into a verdict."""

from typing import Any

ENOUGH_STEPS = 1_000
NO_GAIN_BELOW = 0.1  # in standard deviations of the reward: an interval that ends below this rules out a useful gain


def judge(
    figures: dict[str, Any],
    min_gain: float,
    reward_std: float,
    unknown: str | None = None,
    doubt: str | None = None,
    broken: str | None = None,
) -> dict[str, str]:
    """`figures` has the `gain` and its `gain_interval`. Each of the last three is a reason, or None.

    With `unknown`, nothing can be said. With a `doubt`, only a loss is believed, since model error usually
    overestimates a policy that leaves the data. A policy that is `broken` is never better.
    """
    gain, (low, high) = figures["gain"], figures["gain_interval"]
    span = f"{gain:+.3g} a step (from {low:+.3g} to {high:+.3g})"
    if unknown:
        verdict, reason = "unknown", unknown
    elif high < -min_gain:
        verdict, reason = "worse", f"It earns less than the controller: {span}."
    elif broken:
        verdict, reason = "no_gain" if gain > -min_gain else "worse", broken
    elif low <= min_gain and high < max(NO_GAIN_BELOW * reward_std, min_gain):
        verdict, reason = "no_gain", f"It earns about what the controller does: {span}."
    elif doubt:
        verdict, reason = "unknown", doubt
    elif low > min_gain:
        verdict, reason = "better", f"It earns more than the controller: {span}."
    else:
        verdict, reason = (
            "unknown",
            f"The estimate, {span}, is too uncertain; a longer log or a step test would narrow it.",
        )
    return {"verdict": verdict, "reason": reason}


def too_short(steps: int) -> str:
    return f"The log is too short, with {steps:,} steps; {ENOUGH_STEPS:,} or more, in all usual conditions, are needed."


def lower_bound(entry: dict[str, Any]) -> float:
    """What a search maximises. A policy that is not `better` never scores above zero, whatever it is promised."""
    return entry["gain_interval"][0] if entry["verdict"] == "better" else min(entry["gain_interval"][0], 0.0)
