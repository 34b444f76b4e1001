"""`env.corrupt`: noise, flicker, drop-out and delay, alike for logged episodes and for a simulator's."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rrl.config.env import CorruptConfig
from rrl.core.observations import Observation, named_parts
from rrl.data.episodes import Episodes
from rrl.data.scales import Scales
from rrl.data.spec import Spec


def clean_units(spec: Spec, scales: Scales, has_data: bool) -> dict[str, Any]:
    """`Spec.clean`: by part, the means and the standard deviations of its visible entries, or of an image's pixels."""
    bounds = np.cumsum(list(spec.vector_sizes.values()), dtype=int)
    means, stds = (np.split(it.numpy(), bounds) for it in (scales.frame_mean, scales.frame_std))
    units = dict(zip(spec.vector_sizes, zip(means, stds, strict=True), strict=False))
    if spec.one_hot_layout:  # a category gets no noise, and a lost one is the first
        firsts, is_number = np.array([(at, code < 0) for at, (_, code) in enumerate(spec.one_hot_layout) if code < 1]).T
        units[""] = means[0][firsts] * is_number, stds[0][firsts] * is_number
    if spec.origin:
        units[""] = units[""][0] + spec.visible(np.array(spec.origin)), units[""][1]
    units |= {name: tuple(scales.pixels[name].mean(1, keepdim=True).numpy()) for name in spec.images}
    found = {name: ((mean * has_data).tolist(), std.tolist()) for name, (mean, std) in units.items()}
    return found | {name: ([start for start, _ in entries], [0]) for name, entries in spec.labels.items()}


@dataclass(frozen=True)
class Corruption:
    """It changes the entries that the policy sees, except for the actuators' positions."""

    config: CorruptConfig
    spec: Spec

    def of_episodes(self, episodes: Episodes, seed: int) -> Episodes:
        parts = {name: self._widened(name, part) for name, part in named_parts(episodes.observations).items()}
        for index, (first, length) in enumerate(zip(episodes.first_frames, episodes.lengths, strict=True)):
            own = {name: part[first : first + length + 1] for name, part in parts.items()}
            for name, frames in named_parts(CorruptedEpisode(self, seed, index)(own.get("", own))).items():
                own[name][:] = frames
        return replace(episodes, observations=parts.get("", parts))

    def _widened(self, name: str, part: np.ndarray) -> np.ndarray:
        """A copy. Whole numbers that are amounts must be able to take noise, or their mean."""
        is_whole_amount = name in self.spec.vector_sizes and part.dtype.kind != "f"
        return part.astype(np.float32 if is_whole_amount else part.dtype)


class CorruptedEpisode:
    """Takes an episode's observations `[T, ...]` in order. The result does not depend on how many come at a time."""

    def __init__(self, corruption: Corruption, *seed: int) -> None:
        self.corruption, self.config, self.spec = corruption, corruption.config, corruption.spec
        self.flicker = np.random.default_rng([*seed, 0])
        self.generators = {
            name: [np.random.default_rng([*seed, kind, at]) for kind in (1, 2)]
            for at, name in enumerate(self.spec.clean)
        }
        self.waiting: dict[str, np.ndarray] = {}  # by part, the last `delay` frames

    def __call__(self, observations: Observation) -> Observation:
        parts = dict(named_parts(observations))
        is_lost = self.flicker.random(len(next(iter(parts.values())))) < self.config.flicker
        for name in self.spec.clean:
            parts[name] = part = self.corruption._widened(name, parts[name])
            entries = self.spec.entries_of(name)
            visible = (..., list(entries)) if entries else ...
            positions = part[..., list(self.spec.actuator)] if self.spec.actuator else None
            part[visible] = self._corrupted(name, part[visible], is_lost)
            if positions is not None:
                part[..., list(self.spec.actuator)] = positions
        return parts.get("", parts)

    def _corrupted(self, name: str, frames: np.ndarray, is_lost: np.ndarray) -> np.ndarray:
        config, (noise, dropout), count = self.config, self.generators[name], len(frames)
        if config.delay:  # until the first frame's successor arrives, that frame repeats
            line = np.concatenate([self.waiting.get(name, frames[:1].repeat(config.delay, 0)), frames])
            frames, self.waiting[name] = line[:count], line[count:]
        flat, (mean, std) = frames.reshape(count, -1), map(np.array, self.spec.clean[name])
        values = flat + config.noise * std * noise.standard_normal(flat.shape) if config.noise else flat
        is_lost = is_lost[:, None] | (config.dropout > 0 and dropout.random(flat.shape) < config.dropout)
        values = np.where(is_lost, mean, values).reshape(frames.shape)
        return (
            values
            if frames.dtype.kind == "f"
            else values.round().clip(*((0, 255) if frames.dtype == np.uint8 else (None, np.inf)))
        )
