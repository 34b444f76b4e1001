"""Plain figures of a data set, and the warnings that follow from them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from rrl.core import listing, warn
from rrl.core.observations import named_parts
from rrl.data import Dataset, Episodes, Spec, row_blocks

WIDEST = 1000  # entries of a part that get a range each; an image gets one
SAMPLE = 100_000  # steps that give the usual size of a change
JUMP = 2.5  # times the change that only one step in twenty exceeds


def spread(values: np.ndarray) -> dict[str, float]:
    return {"min": float(values.min()), "mean": float(values.mean(dtype=np.float64)), "max": float(values.max())}


def survey(dataset: Dataset, spec: Spec) -> dict[str, Any]:
    episodes = dataset.episodes
    ranges = dict(_ranges(dataset, spec))
    if constant := [name for name, figures in ranges.items() if figures["min"] == figures["max"]]:
        warn(f"These columns are constant, so nothing can be learned of their effect: {listing(constant)}.")
    labels = None
    if spec.discrete and episodes.actions.size == len(episodes.actions):
        labels = dict(zip(*(part.tolist() for part in np.unique(episodes.actions, return_counts=True)), strict=True))
        if unused := [str(label) for label in getattr(spec.actions, "labels", ()) if label not in labels]:
            warn(f"These actions are never taken, so nothing can be learned of them: {listing(unused)}.")
    _warn_of_jumps(episodes, spec)
    return {
        "lengths": spread(episodes.lengths),
        "returns": spread(episodes.returns) if dataset.has_rewards else None,
        "ends": {
            "terminated": int(episodes.ends_terminated.sum()),
            "truncated": int((~episodes.ends_terminated).sum()),
            "with_final_observation": int(episodes.complete.sum()),
        },
        "ranges": ranges,
        "action_counts": labels and {str(label): count for label, count in labels.items()},
    }


def _ranges(dataset: Dataset, spec: Spec) -> Iterator[tuple[str, dict[str, float]]]:
    episodes = dataset.episodes
    arrays = [
        (name or "observation", part, dataset.features) for name, part in named_parts(episodes.observations).items()
    ]
    arrays += [] if spec.discrete else [("action", episodes.actions, dataset.columns.get("action", []))]
    for title, array, columns in arrays + [("reward", episodes.rewards, [])] * dataset.has_rewards:
        flat = array.reshape(len(array), -1)
        if flat.shape[1] > WIDEST or title in spec.images or (spec.images.keys() == {""} and title == "observation"):
            yield title, spread(flat)
            continue
        columns = columns if len(columns) == flat.shape[1] else [title] * flat.shape[1]
        totals, seen = Counter(columns), Counter[str]()
        for name, *figures in zip(columns, flat.min(0), flat.mean(0, np.float64), flat.max(0), strict=True):
            yield (
                f"{name}[{seen[name]}]" if totals[name] > 1 else name,
                dict(zip(("min", "mean", "max"), map(float, figures), strict=True)),
            )
            seen[name] += 1


def _warn_of_jumps(episodes: Episodes, spec: Spec) -> None:
    """A reset moves most entries of an observation at once, by far more than a step does."""
    parts = [part.reshape(len(part), -1) for part in named_parts(episodes.observations).values()]
    parts = [part for part in parts if part.shape[1] <= WIDEST and part.dtype.kind == "f"]
    last = episodes.first_frames + episodes.lengths
    inner = np.ones(last[-1] + 1, dtype=bool)  # the frames that follow a logged one of their own episode
    inner[episodes.first_frames] = inner[last[~episodes.complete]] = False
    if not parts or np.count_nonzero(inner) < 20:
        return

    def read(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([part[rows] for part in parts], 1, dtype=np.float64)

    sample = np.flatnonzero(inner)
    sample = sample[:: 1 + len(sample) * sum(part.shape[1] for part in parts) // (20 * SAMPLE)]
    usual = np.quantile(np.abs(read(sample) - read(sample - 1)), 0.95, axis=0)
    smooth = (usual > 0) & (usual < 1.5 * read(sample).std(0))  # noise shows no resets
    if not smooth.any():
        return

    def sizes(rows: np.ndarray) -> np.ndarray:
        return np.abs(read(rows) - read(rows - 1))[:, smooth] / usual[smooth]

    pieces = (
        rows.start + np.flatnonzero(inner[rows]) for rows in row_blocks(np.broadcast_to(0, (len(inner), len(usual))))
    )
    jumps = np.concatenate([rows[(sizes(rows) > JUMP).mean(1) > 0.5] for rows in pieces])
    if len(jumps):
        episode = int(np.searchsorted(last, jumps[0]))
        warn(
            f"The observations jump {len(jumps):,} times with no end flag, first in episode {episode} at step "
            f"{jumps[0] - episodes.first_frames[episode]} (counting from 0). "
            "If those are resets, flags are missing or a row off."
        )
    seams = episodes.first_frames[1:][:SAMPLE]
    if len(seams) > 1 and (share := (sizes(seams).max(1) < 1.5).mean()) > 0.5:
        warn(
            f"At {share:.0%} of the episodes' ends the observations go on with no jump. If the system ran on there, "
            "the flags are a row off, or mark time limits at most."
        )
