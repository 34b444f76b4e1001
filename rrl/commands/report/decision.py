"""The page of `rrl compare`, for a reader who knows the plant and not RL."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

from rrl.commands.report.html import COLORS, STYLE, render, to_svg
from rrl.commands.report.text import printable

WORDS = {"better": "Better", "no_gain": "No gain", "worse": "Worse", "unknown": "Unknown"}


class Stretch(NamedTuple):
    title: str
    gain: float
    series: dict[str, tuple[np.ndarray, np.ndarray]]  # by column, the policy's values and the controller's


class Details(NamedTuple):
    """What the page shows of one policy, besides its entry in the JSON result."""

    terms: Sequence[
        tuple[str, float, float]
    ] = ()  # each term of the reward, with the policy's mean and the controller's
    stretches: Sequence[Stretch] = ()


def render_decision(
    report: dict[str, Any], names: list[str], details: list[Details], fit: dict[str, Any] | None
) -> str:
    """`names` and `details` follow `report["policies"]`. `fit` is the judging world's report, if there is one."""
    policies = [
        entry
        | {
            "name": name,
            "word": WORDS[entry["verdict"]],
            "terms": own.terms,
            "stretches": [(it, _draw(it)) for it in own.stretches],
        }
        for entry, name, own in zip(report["policies"], names, details, strict=True)
    ]
    policies.sort(key=lambda it: (it["run"] != report["recommended"], list(WORDS).index(it["verdict"]) != 0))
    return render("decision.html", report=report, policies=policies, fit=fit)


@rc_context(STYLE)
def _draw(stretch: Stretch) -> Markup:
    figure = Figure(figsize=(5.4, 0.6 + 1.25 * len(stretch.series)))
    panels = figure.subplots(len(stretch.series), sharex=True, squeeze=False, gridspec_kw={"hspace": 0.45})[:, 0]
    for panel, (name, (ours, theirs)) in zip(panels, stretch.series.items(), strict=True):
        panel.plot(theirs, color="0.45", linewidth=1, label="controller")
        panel.plot(ours, color=COLORS[0], linewidth=1.2, label="policy")
        panel.set_title(printable(name)[:50], loc="left", fontsize=9)
        panel.grid(color="0.92")
    panels[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    panels[-1].set_xlabel("steps")
    return to_svg(figure)
