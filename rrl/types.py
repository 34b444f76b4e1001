"""What the layers hand each other: the task's `Spec`, the data's `Scales`, a `Batch`, a `Carry`."""

import math
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

Carry: TypeAlias = dict[str, Tensor]
"""All that is remembered of an episode. Each tensor has the batch shape in front; zeros mean a new episode."""


@dataclass(frozen=True)
class ContinuousActions:
    """Actions of `shape` within flat bounds. Networks see them flat and within ±1."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """`[N, *shape]` in the user's units to `[N, size]`, clipped to ±1."""
        low, high = np.array(self.low), np.array(self.high)
        half_range = np.where(high > low, (high - low) / 2, 1.0)
        unit = (actions.reshape(len(actions), self.size) - (high + low) / 2) / half_range
        return unit.clip(-1, 1).astype(np.float32)

    def decode(self, unit: np.ndarray) -> np.ndarray:
        """`[*batch, size]` within ±1 to `[*batch, *shape]` in the user's units."""
        low, high = np.array(self.low), np.array(self.high)
        actions = ((high + low) / 2 + unit * (high - low) / 2).clip(low, high)
        return actions.astype(np.float32).reshape((*unit.shape[:-1], *self.shape))


@dataclass(frozen=True)
class DiscreteActions:
    """A choice among sorted `labels`. Networks see a label's position."""

    labels: tuple[Any, ...]

    @property
    def size(self) -> int:
        return len(self.labels)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """`[N]` or `[N, 1]` labels to `[N]` positions."""
        return np.searchsorted(np.array(self.labels), actions.reshape(len(actions))).astype(np.int64)

    def decode(self, positions: np.ndarray) -> np.ndarray:
        """`[*batch]` positions to `[*batch]` labels."""
        return np.array(self.labels)[positions]


Actions: TypeAlias = ContinuousActions | DiscreteActions


@dataclass(frozen=True)
class Spec:
    """ONE frame and one action. Whatever stands before a frame's axes is batch or time."""

    observation_shape: tuple[int, ...]  # as the simulator returns it
    observe: tuple[int, ...] | None  # what the agent sees of the last axis; None for all
    actions: Actions

    @property
    def state_shape(self) -> tuple[int, ...]:
        """One frame as the networks see it."""
        if self.observe is None:
            return self.observation_shape
        return (*self.observation_shape[:-1], len(self.observe))

    @property
    def state_size(self) -> int:
        return math.prod(self.state_shape)

    @property
    def discrete(self) -> bool:
        return isinstance(self.actions, DiscreteActions)

    def visible(self, observations: np.ndarray) -> np.ndarray:
        """`[..., *observation_shape]` to `[..., *state_shape]`, for data and simulator alike."""
        return observations if self.observe is None else observations.take(self.observe, axis=-1)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "action_type": "discrete" if self.discrete else "continuous"}

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Spec":
        kind = DiscreteActions if stored["action_type"] == "discrete" else ContinuousActions
        return Spec(stored["observation_shape"], stored["observe"], kind(**stored["actions"]))


@dataclass(frozen=True)
class Scales:
    """The data's units, so that no setting depends on them."""

    frame_mean: Tensor  # [state_size]
    frame_std: Tensor  # [state_size]
    change_std: Tensor  # [state_size], of the difference between successive frames
    reward_shift: float
    reward_std: float
    action_variance: float  # of continuous actions within ±1


@dataclass(frozen=True)
class Batch:
    """B slices of one episode each: up to K frames of burn-in, T supervised steps, and a successor.

    Rows are aligned left, so a row near its episode's start has less burn-in and more padding.
    An action is `[A]` within ±1, or a position among the labels.
    """

    observations: Tensor  # [B, K+T+1, *state_shape]
    previous_actions: Tensor  # [B, K+T+1, *action]: the action that led to each frame
    previous_frame: Tensor  # [B, *state_shape]: the frame before the row
    started: Tensor  # [B] bool: false where the row opens its episode, and nothing came before
    burn_in: Tensor  # [B] long: how many frames stand before the first supervised step
    actions: Tensor  # [B, T, *action]
    rewards: Tensor  # [B, T], in the user's units
    terminated: Tensor  # [B, T] bool: do not bootstrap
    mask: Tensor  # [B, T] bool: false on padding
