"""The action types. Each converts between the user's units and the form that the networks use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

MAX_JOINT_ACTIONS = 256  # up to this many multi-discrete combinations, each gets its own Q-value


@dataclass(frozen=True)
class ContinuousActions:
    """Actions of `shape`, with flattened bounds. Networks see them flattened and scaled to ±1."""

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

    def to_user_units(self, unit: Tensor) -> Tensor:
        """`[*batch, size]` within ±1 to `[*batch, *shape]` in the user's units. The ONNX graph calls this too."""
        low, high = unit.new_tensor([self.low, self.high])
        return ((high + low) / 2 + unit * (high - low) / 2).clamp(low, high).reshape((*unit.shape[:-1], *self.shape))

    def decode(self, unit: np.ndarray) -> np.ndarray:
        return self.to_user_units(torch.tensor(unit, dtype=torch.float64)).float().numpy()


class Choices:
    """Discrete actions. A network outputs `size` scores, split into `branches`, and one is picked in each branch.

    A position is the index of a pick within its branch: `[*batch]`, or `[*batch, len(branches)]` for several.
    """

    @property
    def branches(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return sum(self.branches)

    def split(self, scores: Tensor) -> tuple[Tensor, ...]:
        return scores.split(list(self.branches), -1)

    def pick(self, scores: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """The positions that `choose` gives for each branch of `scores` `[*batch, size]`."""
        picks = [choose(branch) for branch in self.split(scores)]
        return torch.stack(picks, -1) if len(picks) > 1 else picks[0]

    def scores_at(self, scores: Tensor, positions: Tensor) -> list[Tensor]:
        """For each branch, its `[*batch]` score at the position."""
        pairs = zip(self.split(scores), self._columns(positions), strict=True)
        return [branch.gather(-1, column).squeeze(-1) for branch, column in pairs]

    def one_hot(self, positions: Tensor) -> Tensor:
        """`[*batch, size]` Booleans."""
        pairs = zip(self._columns(positions), self.branches, strict=True)
        return torch.cat([column == torch.arange(count, device=column.device) for column, count in pairs], -1)

    def _columns(self, positions: Tensor) -> tuple[Tensor, ...]:
        return positions.split(1, -1) if len(self.branches) > 1 else (positions[..., None],)


@dataclass(frozen=True)
class DiscreteActions(Choices):
    """A choice among sorted `labels`. Networks see a label's position."""

    labels: tuple[Any, ...]

    @property
    def branches(self) -> tuple[int, ...]:
        return (len(self.labels),)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """`[N]` or `[N, 1]` labels to `[N]` positions."""
        return np.searchsorted(np.array(self.labels), actions.reshape(len(actions))).astype(np.int64)

    def decode(self, positions: np.ndarray) -> np.ndarray:
        """`[*batch]` positions to `[*batch]` labels."""
        return np.array(self.labels)[positions]


@dataclass(frozen=True)
class MultiDiscreteActions(Choices):
    """An array of `shape` of discrete choices. Flattened entry i takes one of `counts[i]` values from `starts[i]` up.

    Up to `MAX_JOINT_ACTIONS` combinations form one branch. Above that, each entry is a branch, and Q is their sum.
    """

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def branches(self) -> tuple[int, ...]:
        return (math.prod(self.counts),) if math.prod(self.counts) <= MAX_JOINT_ACTIONS else self.counts

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """`[N, *shape]` to positions."""
        entries = actions.reshape(len(actions), -1).astype(np.int64) - self.starts
        return entries if len(self.branches) > 1 else np.asarray(np.ravel_multi_index(tuple(entries.T), self.counts))

    def decode(self, positions: np.ndarray) -> np.ndarray:
        """Positions to `[*batch, *shape]`."""
        entries = positions if len(self.branches) > 1 else np.stack(np.unravel_index(positions, self.counts), -1)
        return (entries + self.starts).reshape((*entries.shape[:-1], *self.shape))


Actions: TypeAlias = ContinuousActions | DiscreteActions | MultiDiscreteActions
ACTION_TYPES = {"continuous": ContinuousActions, "discrete": DiscreteActions, "multi_discrete": MultiDiscreteActions}
