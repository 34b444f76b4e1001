"""The `Spec`, which describes a task and prepares raw observations for the networks, and the `Batch` they train on."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rrl.core.observations import Observation, Shape, map_parts, named_parts
from rrl.data.actions import ACTION_TYPES, Actions, Choices

Frames: TypeAlias = Tensor | dict[str, Tensor]
"""A frame is the part of an observation that the agent sees, unscaled: numbers, labels, and images as stored."""

SMALL_TASK = 10  # the largest observation size (hidden entries included) plus action size of a small task
Carry: TypeAlias = dict[str, Tensor]
"""The recurrent hidden state, and anything else a policy keeps between steps. Batch axes come first."""
Scalars: TypeAlias = dict[str, Tensor]
"""Scalar losses or metrics, by name."""


@dataclass(frozen=True)
class Spec:
    """Describes a single frame and a single action. Any axes in front of a frame's own are batch or time axes.

    A part of the frame that is neither in `labels` nor in `images` holds plain numbers.
    """

    observation_shape: Shape | dict[str, Shape]  # as the simulator returns it; by part for a Dict or Tuple
    observe: tuple[Any, ...] | None  # the parts that the agent sees, or the indices of a single array's last axis
    actions: Actions
    labels: dict[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)  # each visible entry's (start, count)
    images: dict[str, str] = field(default_factory=dict)  # where the channels are: first or last

    @cached_property
    def frame_shape(self) -> Shape | dict[str, Shape]:
        """What the agent sees of an observation."""
        shape = self.observation_shape
        if self.observe is None:
            return shape
        if isinstance(shape, dict):
            return {name: shape[name] for name in self.observe}
        return (*shape[:-1], len(self.observe))

    @property
    def state_shape(self) -> Shape | dict[str, Shape]:
        """One frame as the networks see it, where labels are one-hot."""
        widths = {name: (sum(count for _, count in entries),) for name, entries in self.labels.items()}
        shapes = named_parts(self.frame_shape) | widths
        return shapes.get("", shapes)

    @cached_property
    def vector_sizes(self) -> dict[str, int]:
        """The parts that hold plain numbers, and the size of each."""
        shapes = named_parts(self.frame_shape).items()
        return {name: math.prod(shape) for name, shape in shapes if name not in self.labels | self.images}

    @property
    def state_size(self) -> int:
        """How many plain numbers a frame has, not counting labels and images."""
        return sum(self.vector_sizes.values())

    @property
    def is_small(self) -> bool:
        """Small tasks get smaller networks, fewer updates and one thread."""
        return sum(map(math.prod, named_parts(self.observation_shape).values())) + self.actions.size <= SMALL_TASK

    @property
    def discrete(self) -> bool:
        return isinstance(self.actions, Choices)

    @property
    def choices(self) -> Choices:
        assert isinstance(self.actions, Choices)
        return self.actions

    def visible(self, observations: Any) -> Any:
        """The entries `[..., *frame_shape]` that the agent sees of arrays or tensors `[..., *observation_shape]`."""
        if isinstance(observations, dict):
            return {name: observations[name] for name in named_parts(self.frame_shape)}
        if self.observe is None:
            return observations
        if isinstance(observations, Tensor):
            return observations.index_select(-1, torch.tensor(self.observe, device=observations.device))
        return observations.take(self.observe, axis=-1)

    def prepare(self, observations: Frames, floats: torch.dtype = torch.float32) -> Frames:
        """From raw observations to the networks' input. Training, `Policy.act` and the ONNX graph all call this."""
        frames = {}
        for name, part in named_parts(self.visible(observations)).items():
            stays_bytes = name in self.images and part.dtype == torch.uint8
            frames[name] = part.to(torch.long if name in self.labels else torch.uint8 if stays_bytes else floats)
        return frames.get("", frames)

    def tensors(self, observations: Observation, floats: torch.dtype = torch.float32) -> Frames:
        """`prepare` for NumPy arrays. It shares their memory where it can."""

        def as_tensor(part: np.ndarray) -> Tensor:
            indexable = np.int64 if part.dtype.kind == "u" and part.itemsize > 1 else None  # torch has only uint8
            return torch.as_tensor(np.require(part, indexable, ["C", "W"]))

        parts = self.visible(observations) if isinstance(observations, dict) else observations  # drops text parts
        return self.prepare(map_parts(as_tensor, parts), floats)

    def find_invalid(self, observations: Observation) -> str | None:
        """What is wrong with the visible values of `[..., *observation_shape]`, if anything."""
        for name, part in named_parts(self.visible(observations)).items():
            place = f" in {name}" if name else ""
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                return f"NaN or infinity{place}"
            if name in self.labels:
                starts, counts = np.array(self.labels[name]).T
                entries = part.reshape(-1, len(starts))
                unknown = (entries < starts) | (entries >= starts + counts) | (entries % 1 != 0)
                if unknown.any():
                    return f"the label {entries[unknown][0]}{place}, which its space does not have,"
        return None

    def to_dict(self) -> dict[str, Any]:
        action_type = next(name for name, kind in ACTION_TYPES.items() if isinstance(self.actions, kind))
        return {**asdict(self), "action_type": action_type}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Spec":
        """Also reads format version 1, which has neither `labels` nor `images`."""
        fields = dict(stored)
        fields["actions"] = ACTION_TYPES[fields.pop("action_type")](**stored["actions"])
        return Spec(**fields)


def channels_first(images: Tensor, layout: str) -> Tensor:
    """`[N, *shape]` to `[N, C, H, W]`. The frames of a stack become further channels."""
    images = images.movedim(-1, -3) if layout == "last" else images
    return images.reshape(images.shape[0], -1, *images.shape[-2:])


@dataclass(frozen=True)
class Batch:
    """B slices of one episode each: up to K frames of burn-in, T supervised steps (with a loss), and a next frame.

    Rows are left-aligned, so a row near its episode's start has less burn-in and more padding.
    An action is `[A]` within ±1, or its index among the discrete choices.
    """

    observations: Frames  # [B, K+T+1, *frame_shape]
    previous_actions: Tensor  # [B, K+T+1, *action]: the action that led to each frame
    previous_frame: Frames  # [B, *frame_shape]: the frame before the row
    started: Tensor  # [B] bool: false where the row begins at its episode's first frame
    burn_in: Tensor  # [B] long: how many frames come before the first supervised step
    actions: Tensor  # [B, T, *action]
    rewards: Tensor  # [B, T], in the user's units
    terminated: Tensor  # [B, T] bool: do not bootstrap
    mask: Tensor  # [B, T] bool: false on padding

    @staticmethod
    def combine(function: Callable[..., Tensor], *batches: "Batch") -> "Batch":
        """Apply `function` to the corresponding tensors of the `batches`."""
        fields = [vars(batch) for batch in batches]
        return Batch(**{name: map_parts(function, *(tensors[name] for tensors in fields)) for name in fields[0]})
