"""Describes a data set for `rrl inspect`: summary statistics, warnings about likely faults, and a picture."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rrl.commands.survey.memory_span import Span
from rrl.core import atomic_write, format_names, warn
from rrl.core.observations import named_parts
from rrl.data import Dataset, Episodes, Spec, row_blocks

MAX_ENTRIES = 1000  # an array with more entries a step, or an image, gets one range instead of one for each entry
SAMPLE_STEPS = 100_000  # used to estimate how much observations usually change in a step
JUMP_FACTOR = 2.5  # a jump is this many times the 95th percentile of an entry's change
MAX_LINES, MAX_STEPS, MAX_POINTS = 8, 600, 100_000  # in a panel of the picture


def _min_mean_max(values: np.ndarray) -> dict[str, float]:
    return {"min": float(values.min()), "mean": float(values.mean(dtype=np.float64)), "max": float(values.max())}


def survey(dataset: Dataset, spec: Spec) -> dict[str, Any]:
    episodes = dataset.episodes
    ranges = dict(_ranges(dataset, spec))
    if constant := [name for name, stats in ranges.items() if stats["min"] == stats["max"]]:
        warn(f"These columns are constant, so nothing can be learned of their effect: {format_names(constant)}.")
    action_counts, terminated = None, int(episodes.ends_terminated.sum())
    if spec.discrete and episodes.actions.size == len(episodes.actions):
        labels, counts = (part.tolist() for part in np.unique(episodes.actions, return_counts=True))
        action_counts = dict(zip(map(str, labels), counts, strict=True))
        if unused := [str(label) for label in getattr(spec.actions, "labels", ()) if label not in labels]:
            warn(f"These actions are never taken, so nothing can be learned of them: {format_names(unused)}.")
    _warn_of_jumps(episodes)
    ends = {"terminated": terminated, "truncated": len(episodes.lengths) - terminated}
    return {
        "lengths": _min_mean_max(episodes.lengths),
        "returns": _min_mean_max(episodes.whole_returns) if dataset.has_rewards else None,
        "ends": ends | {"with_final_observation": int(episodes.complete.sum())},
        "ranges": ranges,
        "action_counts": action_counts,
    }


def _ranges(dataset: Dataset, spec: Spec) -> Iterator[tuple[str, dict[str, float]]]:
    episodes, parts = dataset.episodes, named_parts(dataset.episodes.observations)
    frames, steps = episodes.logged_frames, np.ones(len(episodes.rewards), dtype=bool)
    arrays = [(name or "observation", part, frames, dataset.table.observation) for name, part in parts.items()]
    arrays += [] if spec.discrete else [("action", episodes.actions, steps, dataset.table.action)]
    for title, array, logged, columns in arrays + [("reward", episodes.rewards, steps, ())] * dataset.has_rewards:
        flat = array.reshape(len(array), -1)
        means = flat.mean(0, np.float64, where=logged[:, None])
        if (
            flat.shape[1] > MAX_ENTRIES
            or title in spec.images
            or (spec.images.keys() == {""} and title == "observation")
        ):
            yield title, {"min": float(flat.min()), "mean": float(means.mean()), "max": float(flat.max())}
            continue
        columns = columns if len(columns) == flat.shape[1] else (title,) * flat.shape[1]
        totals, seen = Counter(columns), Counter[str]()
        for name, low, mean, high in zip(columns, flat.min(0), means, flat.max(0), strict=True):
            unique_name = f"{name}[{seen[name]}]" if totals[name] > 1 else name
            yield unique_name, {"min": float(low), "mean": float(mean), "max": float(high)}
            seen[name] += 1


def _warn_of_jumps(episodes: Episodes) -> None:
    """Checks the end flags: a reset changes most entries of an observation at once, by far more than a step does."""
    parts = [part.reshape(len(part), -1) for part in named_parts(episodes.observations).values()]
    parts = [part for part in parts if part.shape[1] <= MAX_ENTRIES and part.dtype.kind == "f"]
    last = episodes.first_frames + episodes.lengths
    inner = episodes.logged_frames
    inner[episodes.first_frames] = False
    if not parts or np.count_nonzero(inner) < 20:
        return

    def read(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([part[rows] for part in parts], 1, dtype=np.float64)

    sample = np.flatnonzero(inner)
    sample = sample[:: 1 + len(sample) * sum(part.shape[1] for part in parts) // (20 * SAMPLE_STEPS)]
    usual = np.quantile(np.abs(read(sample) - read(sample - 1)), 0.95, axis=0)
    smooth = (usual > 0) & (usual < 1.5 * read(sample).std(0))  # a reset cannot be seen in pure noise
    if not smooth.any():
        return

    def relative_changes(rows: np.ndarray) -> np.ndarray:
        return np.abs(read(rows) - read(rows - 1))[:, smooth] / usual[smooth]

    blocks = row_blocks(np.broadcast_to(0, (len(inner), len(usual))))
    inner_blocks = (rows.start + np.flatnonzero(inner[rows]) for rows in blocks)
    jumps = np.concatenate([rows[(relative_changes(rows) > JUMP_FACTOR).mean(1) > 0.5] for rows in inner_blocks])
    if len(jumps):
        episode = int(np.searchsorted(last, jumps[0]))
        place = f"in episode {episode} at step {jumps[0] - episodes.first_frames[episode]} (counting from 0)"
        advice = "If those are resets, end flags are missing or off by one row."
        warn(f"The observations jump {len(jumps):,} times with no end flag, first {place}. {advice}")
    starts = episodes.first_frames[1:][:SAMPLE_STEPS]
    if len(starts) > 1 and (share := (relative_changes(starts).max(1) < 1.5).mean()) > 0.5:
        advice = "If the system was not reset there, the end flags are off by one row, or mark only time limits."
        warn(f"At {share:.0%} of the episodes' ends the observations go on with no jump. {advice}")


@rc_context({"text.parse_math": False, "font.size": 9})  # a $ in a column's name must not start a formula
def draw_data(path: Path, dataset: Dataset, report: dict, span: Span | None) -> None:
    episodes, figure = dataset.episodes, Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplot_mosaic([["returns", "lengths", "actions", "memory"], ["frames"] * 4])
    shown = slice(None, None, 1 + len(episodes.lengths) // MAX_POINTS)
    indices, terminated = np.arange(len(episodes.lengths))[shown], episodes.ends_terminated[shown]
    axes["returns"].set(title="returns" if dataset.has_rewards else "no rewards", xlabel="episode")
    if dataset.has_rewards:
        axes["returns"].plot(indices, episodes.returns[shown], ".")
    for label, chosen in (("terminated", terminated), ("truncated", ~terminated)):
        axes["lengths"].plot(indices[chosen], episodes.lengths[shown][chosen], ".", label=label)
    axes["lengths"].set(title="lengths", xlabel="episode")
    axes["lengths"].legend()

    axes["actions"].set(title="actions", yticks=[])
    if counts := report["action_counts"]:
        common = sorted(counts, key=counts.get)[-MAX_LINES:]
        tick_labels = [label[:16] for label in common]
        axes["actions"].barh(range(len(common)), [counts[label] for label in common], tick_label=tick_labels)
    else:
        actions = episodes.actions[:: 1 + len(episodes.actions) // MAX_POINTS]
        axes["actions"].hist(actions.reshape(len(actions), -1)[:, :MAX_LINES].astype(float), 30, histtype="step")

    for name, curve in span.curves.items() if span else ():
        axes["memory"].plot(*zip(*sorted(curve.items()), strict=True), ".-", label=name.replace("_", " "))
    axes["memory"].set(title="variance left unexplained", xlabel="steps of history", ylim=(-0.03, 1.3))
    axes["memory"].set_xscale("symlog", linthresh=1)
    if span:
        axes["memory"].axvline(span.steps, color="0.3", linestyle=":")
        axes["memory"].legend(fontsize=8)
    _draw_frames(axes["frames"], dataset, list(report["ranges"]))
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _draw_frames(axes: Axes, dataset: Dataset, names: list[str]) -> None:
    part = next(iter(named_parts(dataset.episodes.observations).values()))[:MAX_STEPS]
    frames = part.reshape(len(part), -1)[:, :MAX_LINES].astype(float)
    lines = axes.plot((frames - frames.mean(0)) / frames.std(0).clip(min=1e-30), linewidth=1)
    starts = dataset.episodes.first_frames[1:]
    axes.vlines(starts[starts < len(frames)] - 0.5, *axes.get_ylim(), color="0.3", linestyle=":")
    axes.set(title="the first observations, standardised; dotted lines separate episodes", xlabel="frame")
    if len(names) >= part[0].size:
        axes.legend(lines, [name[:30] for name in names[: len(lines)]], loc="center left", bbox_to_anchor=(1, 0.5))
