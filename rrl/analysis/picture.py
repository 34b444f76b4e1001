"""The picture that `rrl inspect` draws."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rrl.analysis.memory_probe import Errors
from rrl.core import atomic_write
from rrl.core.observations import named_parts
from rrl.data import Dataset

MAX_LINES, MAX_STEPS, MAX_POINTS = 8, 600, 100_000


@rc_context({"text.parse_math": False, "font.size": 9})  # a column's name is text, whatever signs it has
def draw_data(path: Path, dataset: Dataset, report: dict, memory: dict[str, Errors]) -> None:
    episodes, figure = dataset.episodes, Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplot_mosaic([["returns", "lengths", "actions", "memory"], ["frames"] * 4])
    shown = slice(None, None, 1 + len(episodes.lengths) // MAX_POINTS)
    numbers = np.arange(len(episodes.lengths))[shown]
    axes["returns"].set(title="returns" if dataset.has_rewards else "no rewards", xlabel="episode")
    if dataset.has_rewards:
        axes["returns"].plot(numbers, episodes.returns[shown], ".")
    for label, chosen in (
        ("truly ended", episodes.ends_terminated[shown]),
        ("cut short", ~episodes.ends_terminated[shown]),
    ):
        axes["lengths"].plot(numbers[chosen], episodes.lengths[shown][chosen], ".", label=label)
    axes["lengths"].set(title="lengths", xlabel="episode")
    axes["lengths"].legend()

    axes["actions"].set(title="actions", yticks=[])
    if counts := report["action_counts"]:
        common = sorted(counts, key=counts.get)[-MAX_LINES:]
        axes["actions"].barh(
            range(len(common)), [counts[label] for label in common], tick_label=[label[:16] for label in common]
        )
    else:
        actions = episodes.actions[:: 1 + len(episodes.actions) // MAX_POINTS]
        axes["actions"].hist(actions.reshape(len(actions), -1)[:, :MAX_LINES].astype(float), 30, histtype="step")

    for offset, field in zip((-0.2, 0.2), Errors._fields, strict=True):
        heights = [getattr(errors, field) for errors in memory.values()]
        axes["memory"].bar(np.arange(len(memory)) + offset, heights, 0.4, label=field.replace("_", " "))
    axes["memory"].set(title="variance left unexplained", ylim=(0, 1.3))
    axes["memory"].set_xticks(range(len(memory)), [name.replace("_", "\n") for name in memory])
    axes["memory"].legend()
    _draw_frames(axes["frames"], dataset, list(report["ranges"]))
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _draw_frames(axes: Axes, dataset: Dataset, names: list[str]) -> None:
    part = next(iter(named_parts(dataset.episodes.observations).values()))[:MAX_STEPS]
    frames = part.reshape(len(part), -1)[:, :MAX_LINES].astype(float)
    lines = axes.plot((frames - frames.mean(0)) / frames.std(0).clip(min=1e-30), linewidth=1)
    starts = dataset.episodes.first_frames[1:]
    axes.vlines(starts[starts < len(frames)] - 0.5, *axes.get_ylim(), color="0.3", linestyle=":")
    axes.set(title="the first observations, standardised; dotted lines part the episodes", xlabel="frame")
    if len(names) >= part[0].size:
        axes.legend(lines, [name[:30] for name in names[: len(lines)]], loc="center left", bbox_to_anchor=(1, 0.5))
