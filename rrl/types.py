"""What the layers hand each other: the task's `Spec`, the data's `Scales`, a `Batch`, a `Carry`."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rrl.actions import ACTION_TYPES, Actions, Choices
from rrl.actions import ContinuousActions as ContinuousActions
from rrl.actions import DiscreteActions as DiscreteActions
from rrl.observations import Frames, Observation, Shape, each, named

Carry: TypeAlias = dict[str, Tensor]
"""All that is remembered of an episode. Each tensor has the batch shape in front; zeros mean a new episode."""
Terms: TypeAlias = dict[str, Tensor]
"""Scalar losses or figures, by name."""


@dataclass(frozen=True)
class Spec:
    """ONE frame and one action. Whatever stands before a frame's axes is batch or time.

    A part of the frame that is neither in `labels` nor in `images` holds plain numbers.
    """

    observation_shape: Shape | dict[str, Shape]  # as the simulator returns it; by part for a Dict or Tuple
    observe: tuple[Any, ...] | None  # the parts that the agent sees, or the indices of a bare array's last axis
    actions: Actions
    labels: dict[str, tuple[tuple[int, int], ...]] = field(default_factory=dict)  # each seen entry's (start, count)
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
        shapes = named(self.frame_shape) | widths
        return shapes.get("", shapes)

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The parts that hold plain numbers, and how many each."""
        shapes = named(self.frame_shape).items()
        return {name: math.prod(shape) for name, shape in shapes if name not in self.labels | self.images}

    @property
    def state_size(self) -> int:
        """The plain numbers in a frame."""
        return sum(self.numbers.values())

    @property
    def discrete(self) -> bool:
        return isinstance(self.actions, Choices)

    @property
    def choices(self) -> Choices:
        assert isinstance(self.actions, Choices)
        return self.actions

    def visible(self, observations: Observation) -> Observation:
        """`[..., *observation_shape]` to `[..., *frame_shape]`, for data and simulator alike."""
        if isinstance(observations, dict):
            return {name: observations[name] for name in named(self.frame_shape)}
        return observations if self.observe is None else observations.take(self.observe, axis=-1)

    def tensors(self, observations: Observation, floats: torch.dtype = torch.float32) -> Frames:
        """What is visible, in the types that it is kept in: bytes stay bytes in an image."""
        frames = {}
        for name, part in named(self.visible(observations)).items():
            packed = name in self.images and part.dtype == np.uint8
            dtype = torch.long if name in self.labels else torch.uint8 if packed else floats
            frames[name] = torch.as_tensor(np.require(part, requirements=["C", "W"]), dtype=dtype)
        return frames.get("", frames)

    def fault(self, observations: Observation) -> str | None:
        """What is wrong with the visible values of `[..., *observation_shape]`, if anything."""
        for name, part in named(self.visible(observations)).items():
            place = f" in {name}" if name else ""
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                return f"NaN or infinity{place}"
            if name in self.labels:
                starts, counts = np.array(self.labels[name]).T
                entries = part.reshape(-1, len(starts))
                foreign = (entries < starts) | (entries >= starts + counts) | (entries % 1 != 0)
                if foreign.any():
                    return f"the label {entries[foreign][0]}{place}, which its space does not have,"
        return None

    def to_dict(self) -> dict[str, Any]:
        action_type = next(name for name, kind in ACTION_TYPES.items() if isinstance(self.actions, kind))
        return {**asdict(self), "action_type": action_type}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Spec":
        """Format 1 has neither `labels` nor `images`."""
        fields = dict(stored)
        fields["actions"] = ACTION_TYPES[fields.pop("action_type")](**stored["actions"])
        return Spec(**fields)


@dataclass(frozen=True)
class Scales:
    """The data's units, so that no setting depends on them."""

    frame_mean: Tensor  # [state_size]
    frame_std: Tensor  # [state_size]
    change_std: Tensor  # [state_size], of the difference between successive frames
    reward_shift: float
    reward_std: float
    action_variance: float  # of continuous actions within ±1
    pixels: dict[str, Tensor] = field(default_factory=dict)  # by image, [2, C]: each channel's mean and deviation

    @staticmethod
    def neutral(spec: Spec) -> "Scales":
        """For when nothing is measured yet, or the scales are to be loaded with the weights."""
        return Scales(torch.zeros(spec.state_size), torch.ones(spec.state_size), torch.ones(spec.state_size), 0, 1, 0)


@dataclass(frozen=True)
class Batch:
    """B slices of one episode each: up to K frames of burn-in, T supervised steps, and a successor.

    Rows are aligned left, so a row near its episode's start has less burn-in and more padding.
    An action is `[A]` within ±1, or its position among the choices.
    """

    observations: Frames  # [B, K+T+1, *frame_shape]
    previous_actions: Tensor  # [B, K+T+1, *action]: the action that led to each frame
    previous_frame: Frames  # [B, *frame_shape]: the frame before the row
    started: Tensor  # [B] bool: false where the row opens its episode, and nothing came before
    burn_in: Tensor  # [B] long: how many frames stand before the first supervised step
    actions: Tensor  # [B, T, *action]
    rewards: Tensor  # [B, T], in the user's units
    terminated: Tensor  # [B, T] bool: do not bootstrap
    mask: Tensor  # [B, T] bool: false on padding

    @staticmethod
    def combine(function: Callable[..., Tensor], *batches: "Batch") -> "Batch":
        """`function` of the batches' matching tensors."""
        return Batch(**{name: each(function, *(vars(batch)[name] for batch in batches)) for name in vars(batches[0])})
