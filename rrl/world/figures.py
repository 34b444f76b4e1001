"""Draws a world's predictions beside the log, and its step responses."""

from pathlib import Path

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure

from rrl.core import atomic_write
from rrl.sim.log import Log, spread
from rrl.world.diagnostics import held_out_starts, predicted
from rrl.world.fit import Fit

PICTURES = "predictions.png", "step_responses.png"
MAX_COLUMNS, MAX_ACTIONS, STRETCHES = 8, 6, 3


def _grid(rows: int, columns: int, title: str) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(6, 1 + 3.2 * columns), 1 + 1.9 * rows), layout="constrained")
    figure.suptitle(title)
    axes = figure.subplots(rows, columns, squeeze=False, sharex=True)
    for bottom in axes[-1]:
        bottom.set_xlabel("steps")
    return figure, axes


@rc_context({"text.parse_math": False, "font.size": 9})  # a $ in a column's name must not start a formula
@torch.no_grad()
def draw_fit(folder: Path, fit: Fit, log: Log) -> None:
    """`log` is the part that was held out."""
    model, (starts, steps) = fit.model, held_out_starts(log)
    entries, frames = model.roles.learned[:MAX_COLUMNS], spread(starts, STRETCHES)
    members = predicted(model, log, frames, steps).cpu().numpy()
    logged, times = (
        log.observations[log.around(frames, -(steps // 4), steps + 1)].cpu().numpy(),
        np.arange(1, steps + 1),
    )
    predictions, axes = _grid(len(entries), len(frames), "Predicted from step 0, given the logged actions")
    for (row, stretch), panel in np.ndenumerate(axes):
        found = members[:, stretch, :, entries[row]]
        panel.plot(
            np.arange(-(steps // 4), steps + 1),
            logged[stretch, :, entries[row]],
            color="0.2",
            linewidth=1,
            label="logged",
        )
        panel.plot(times, found.mean(0), label="predicted")
        panel.set_ylabel(model.names[entries[row]][:24] * (stretch == 0))
    axes[0, 0].legend()

    actions = list(fit.report["step_responses"].items())[:MAX_ACTIONS]
    responses, axes = _grid(
        len(entries), len(actions), "Change after a step in an action. The band is two standard deviations"
    )
    for (row, action), panel in np.ndenumerate(axes):
        mean, std = (np.append(0, part[action, :, row].cpu()) for part in (fit.responses.mean, fit.responses.spread))
        panel.plot(mean)
        panel.fill_between(range(len(mean)), mean - 2 * std, mean + 2 * std, alpha=0.25)
        panel.axhline(0, color="0.6", linewidth=0.8)
        panel.set_ylabel(model.names[entries[row]][:24] * (action == 0))
        panel.set_title(f"{actions[action][0][:24]} + {actions[action][1]['step']:.3g}" * (row == 0))
    for name, figure in zip(PICTURES, (predictions, responses), strict=True):
        with atomic_write(folder / name) as file:
            figure.savefig(file, format="png", dpi=90)
