"""The `Spec`, which describes a task and prepares raw observations for the networks, and the `Batch` they train on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rrl.core.observations import Observation, Shape, map_parts, named_parts
from rrl.data.actions import ACTION_TYPES, Actions, Choices, ContinuousActions
from rrl.data.table_columns import TableColumns

Frames: TypeAlias = Tensor | dict[str, Tensor]
"""A frame is the part of an observation that the agent sees, unscaled: numbers, labels, and images as stored."""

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
    table: TableColumns = field(default_factory=TableColumns)
    # For each of a frame's plain numbers, its lowest and highest value in the data, and its largest change in a step.
    ranges: tuple[tuple[float, float, float], ...] = field(default=(), repr=False)
    # The commands that the data never shows: an entry of the action, and an interval within ±1.
    unseen_actions: tuple[tuple[int, float, float], ...] = field(default=(), repr=False, compare=False)
    # For each of a frame's plain numbers, after how many equal readings its sensor counts as stuck, or 0 for never.
    stuck_after: tuple[int, ...] = field(default=(), repr=False, compare=False)
    # Subtracted from a vector observation in float64, if float32 would blur some entry's changes. Usually empty.
    origin: tuple[float, ...] = field(default=(), repr=False)
    inner: dict[str, tuple[int, ...]] = field(default_factory=dict, repr=False)  # `observe`, within a Dict's parts
    privileged: dict[str, Any] = field(default_factory=dict, repr=False)  # if set, the fields of `for_critics`
    # By part, the mean and the standard deviation before `env.corrupt`. It is empty if the run had none.
    clean: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def for_critics(self) -> "Spec":
        """Under `env.privileged` it hides nothing. Only networks with this spec are given the hidden entries."""
        return replace(self, observe=None, inner={}, **self.privileged) if self.privileged else self

    @property
    def reads_hidden(self) -> bool:
        return bool(self.privileged) and self.observe is None

    def entries_of(self, part: str) -> tuple[int, ...] | None:
        """The visible indices of a visible `part`'s last axis, or None for all."""
        return self.inner.get(part) if part else self.observe

    @cached_property
    def frame_shape(self) -> Shape | dict[str, Shape]:
        """What the agent sees of an observation."""
        shape = self.observation_shape
        if self.one_hot_layout:
            return (len(self.one_hot_layout),)
        if self.observe is None:
            return shape
        if isinstance(shape, dict):
            return {
                it: (*shape[it][:-1], len(self.inner[it])) if it in self.inner else shape[it] for it in self.observe
            }
        return (*shape[:-1], len(self.observe))

    @cached_property
    def one_hot_layout(self) -> list[tuple[int, int]]:
        """For a table with categories, each number of a frame: its entry, and its category's index or else -1."""
        categories = self.table.categories
        if self.labels or not categories:
            return []
        codes = {entry: range(len(labels)) for entry, labels in categories.items()}
        entries = self.observe or range(len(self.table.observation))
        return [(entry, code) for entry in entries for code in codes.get(entry, [-1])]

    @cached_property
    def needed_entries(self) -> list[int]:
        """The entries of a table's observation that a policy reads."""
        return sorted({*(self.observe or range(len(self.table.observation))), *(self.actuator * self.limits_rate)})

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
    def size(self) -> int:
        """How many numbers an observation and an action have together. The default sizes and rates follow it.

        Hidden entries count, since a task is no easier for having to infer them.
        """
        return sum(map(math.prod, named_parts(self.observation_shape).values())) + self.actions.size

    @property
    def discrete(self) -> bool:
        return isinstance(self.actions, Choices)

    @property
    def choices(self) -> Choices:
        assert isinstance(self.actions, Choices)
        return self.actions

    @property
    def amounts(self) -> ContinuousActions:
        assert isinstance(self.actions, ContinuousActions)
        return self.actions

    @property
    def limits_rate(self) -> bool:
        return not self.discrete and bool(self.amounts.rate)

    @property
    def without_rate(self) -> "Spec":
        return replace(self, actions=replace(self.amounts, rate=()))

    @cached_property
    def after_centering(self) -> "Spec":
        """The spec of observations that have been `centered`."""
        typical = tuple(it - origin for it, origin in zip(self.table.typical, self.origin, strict=False))
        return replace(self, origin=(), table=replace(self.table, typical=typical)) if self.origin else self

    def centered(self, observations: Any) -> Any:
        return observations - observations.new_tensor(self.origin) if self.origin else observations

    def of_entries(self, entries: Sequence[int]) -> "Spec":
        """Its `prepare` gives these entries of a vector, with categories one-hot."""
        return replace(self, observe=tuple(entries))

    def is_unseen(self, actions: Tensor) -> Tensor:
        """`[..., A]` bool: which entries of `actions` `[..., A]` within ±1 are unlike any in the data."""
        found, entries = actions != actions, torch.arange(actions.shape[-1], device=actions.device)
        for entry, low, high in self.unseen_actions:
            found = found | ((actions > low) & (actions < high) & (entries == entry))
        return found

    @property
    def actuator(self) -> tuple[int, ...]:
        return () if self.discrete else self.amounts.actuator

    @property
    def needs_previous_action(self) -> bool:
        """A move means nothing without the position that it starts from, so the networks must see one of the two."""
        return self.limits_rate and not (self.actuator and set(self.actuator) <= set(self.observe or self.actuator))

    def actuator_position(self, observations: Any, previous: Tensor, acted: Tensor) -> tuple[Tensor, Tensor | None]:
        """Where moves start, `[*batch, size]` within ±1, and where that is known, `[*batch]` or None for everywhere.

        It is the actuators' reading in the raw `observations`, or else the `previous` action of the rows that `acted`.
        """
        if not self.actuator:
            return previous, acted
        return self.amounts.to_unit(observations[..., list(self.actuator)].to(previous.dtype)), None

    def visible(self, observations: Any) -> Any:
        """The entries `[..., *frame_shape]` that the agent sees of arrays or tensors `[..., *observation_shape]`."""
        if isinstance(observations, dict):
            return {name: self.visible_part(name, observations[name]) for name in named_parts(self.frame_shape)}
        return self.visible_part("", observations)

    def visible_part(self, name: str, part: Any) -> Any:
        if (entries := self.entries_of(name)) is None:
            return part
        if isinstance(part, Tensor):
            return part.index_select(-1, torch.tensor(entries, device=part.device))
        return part.take(entries, axis=-1)

    def prepare(self, observations: Frames, floats: torch.dtype = torch.float32) -> Frames:
        """From raw observations to the networks' input. Training, `Policy.act` and the ONNX graph all call this."""
        observations = self.centered(observations)
        if self.one_hot_layout and isinstance(observations, Tensor):
            entries, codes = torch.tensor(self.one_hot_layout, device=observations.device).unbind(1)
            values = observations.index_select(-1, entries).to(floats)
            return torch.where(codes < 0, values, (values == codes.to(floats)).to(floats))
        frames = {}
        for name, part in named_parts(self.visible(observations)).items():
            stays_bytes = name in self.images and part.dtype == torch.uint8
            frames[name] = part.to(torch.long if name in self.labels else torch.uint8 if stays_bytes else floats)
        return frames.get("", frames)

    def tensors(self, observations: Observation, floats: torch.dtype = torch.float32) -> Frames:
        """`prepare` for NumPy arrays."""
        return self.prepare(self.raw_tensors(observations), floats)

    def raw_tensors(self, observations: Observation) -> Frames:
        """Tensors that share the arrays' memory where they can."""

        def as_tensor(part: np.ndarray) -> Tensor:
            indexable = np.int64 if part.dtype.kind == "u" and part.itemsize > 1 else None  # torch has only uint8
            return torch.as_tensor(np.require(part, indexable, ["C", "W"]))

        if isinstance(observations, dict):  # without its text
            observations = {name: observations[name] for name in named_parts(self.frame_shape)}
        return map_parts(as_tensor, observations)

    def find_invalid(self, observations: Any) -> str | None:
        """What is wrong with the visible values of `[..., *observation_shape]`, if anything."""
        if self.table.hold is not None:
            observations = map_parts(lambda part: np.where(np.isnan(part), self.table.typical, part), observations)
        if self.limits_rate and self.actuator and not np.isfinite(np.take(observations, self.actuator, -1)).all():
            return "NaN or infinity in env.actuator"
        for entry, labels in self.table.categories.items():
            if entry in self.needed_entries and not np.isin(np.take(observations, entry, -1), range(len(labels))).all():
                return f"a value of {self.table.observation[entry]} that is no category from 0 to {len(labels) - 1},"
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
        """Also reads format version 1, which has no `labels` or `images`, and version 2, which has no `table`."""
        fields: dict[str, Any] = stored | {"table": TableColumns(**stored.get("table", {}))}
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
    An action is `[A]` within ±1, or its index among the discrete choices. Under a rate limit, `actions` are moves.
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
    next_actions: Tensor  # [B, T, *action]: the logged action of the step after
    has_next: Tensor  # [B, T] bool: false where the episode has no such action
    allowed: Tensor | None = None  # [B, T+1, size] bool, for data with action masks
    previous_rewards: Tensor | None = None  # [B, K+T+1]: of the step that led to each frame, in the user's units
    time_steps: Tensor | None = None  # [B, K+T+1] long: each frame's place in its episode
    returns_to_go: Tensor | None = None  # [B, K+T+1]: the sum of the rewards from each frame on. None online
    whole: Frames | None = None  # under `env.privileged`: the frame before the row, and the row's, with nothing hidden

    def for_critics(self) -> "Batch":
        if self.whole is None:
            return self
        before, frames = (map_parts(lambda part, at=at: part[:, at], self.whole) for at in (0, slice(1, None)))
        return replace(self, observations=frames, previous_frame=before, whole=None)

    @staticmethod
    def combine(function: Callable[..., Tensor], *batches: "Batch") -> "Batch":
        """Apply `function` to the corresponding tensors of the `batches`."""
        fields = [vars(batch) for batch in batches]
        names = [name for name in fields[0] if all(tensors[name] is not None for tensors in fields)]
        return Batch(**{name: map_parts(function, *(tensors[name] for tensors in fields)) for name in names})
