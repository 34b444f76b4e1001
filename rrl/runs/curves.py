"""Draws `curves.png`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rrl.core import atomic_write

COLUMNS = 4
NOT_LOSSES = {"step", "return_mean", "return_std", "normalized_score", "collected_return"}


def draw_curves(path: Path, rows: list[dict[str, Any]], data_return: float | None) -> None:
    """The return, with the data's as a reference, across the top, and a small panel for each training metric below."""
    names = list(dict.fromkeys(name for row in rows for name in row if name not in NOT_LOSSES))
    panel_rows = math.ceil(len(names) / COLUMNS)
    figure = Figure(figsize=(11, 3.5 + 1.9 * panel_rows))
    grid = figure.add_gridspec(1 + panel_rows, COLUMNS, height_ratios=[2, *[1] * panel_rows], hspace=0.55, wspace=0.3)
    figure.subplots_adjust(left=0.07, right=0.97, bottom=0.08 if panel_rows else 0.15, top=0.93)
    if "heldout_action_error" in names and not any("return_mean" in row for row in rows):
        _draw_heldout(figure.add_subplot(grid[0, :]), rows)
    else:
        _draw_return(figure.add_subplot(grid[0, :]), rows, data_return)
    for index, name in enumerate(names):
        axes = figure.add_subplot(grid[1 + index // COLUMNS, index % COLUMNS])
        steps, values = _series(rows, name)
        axes.plot(steps, values, linewidth=1, marker="." if len(steps) < 10 else None)
        axes.set_title(name, fontsize=10)
        axes.tick_params(labelsize=8)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _series(rows: list[dict[str, Any]], name: str) -> np.ndarray:
    """`[2, N]`: steps and values."""
    return np.array([(row["step"], row[name]) for row in rows if name in row]).reshape(-1, 2).T


def _draw_heldout(axes: Axes, rows: list[dict[str, Any]]) -> None:
    has_critic = any("td_loss" in row for row in rows)
    axes.plot(*_series(rows, "heldout_td_loss" if has_critic else "heldout_action_error"), "o-", label="held-out steps")
    if has_critic:
        axes.plot(*_series(rows, "td_loss"), linewidth=0.8, label="training steps")
    title = f"{'TD' if has_critic else 'Action'} error (there is no simulator to give a return)"
    axes.set(title=title, xlabel="updates", ylim=(0, None))
    axes.legend()


def _draw_return(axes: Axes, rows: list[dict[str, Any]], data_return: float | None) -> None:
    (steps, mean), (_, std) = _series(rows, "return_mean"), _series(rows, "return_std")
    if len(steps):
        axes.plot(steps, mean, marker="o", label="policy: mean ± standard deviation over episodes")
        axes.fill_between(steps, mean - std, mean + std, alpha=0.15)
    if any("collected_return" in row for row in rows):
        axes.plot(*_series(rows, "collected_return"), linewidth=0.8, label="while exploring")
    if data_return is not None:
        axes.axhline(data_return, color="0.3", linestyle="--", label=f"data: {data_return:.5g}")
    axes.set(title="return" if len(steps) else "return (not evaluated)", xlabel="updates")
    axes.set_xlim(0, 1.02 * max(1, rows[-1]["step"]) if rows else 1)
    if axes.lines:
        axes.legend()
