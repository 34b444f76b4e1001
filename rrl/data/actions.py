"""The action types. Each converts between the user's units and the form that the networks use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

MAX_JOINT_ACTIONS = 256  # up to this many multi-discrete combinations, each gets its own Q-value


@dataclass(frozen=True)
class ContinuousActions:
    """Actions of `shape`, with flattened bounds. Networks see them flattened and scaled to ±1.

    An entry with `labels` is a choice, which networks see as one number for each label: 1 if chosen, and else -1.
    With a `rate`, networks output a move: -1 and 1 are then the ends of the range that this step can reach. So no
    algorithm can propose, or bootstrap from, an action that breaks the limit.
    """

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    rate: tuple[float, ...] = ()  # each entry's largest change in a step, which may be infinite
    actuator: tuple[int, ...] = ()  # the observation's entries that show where each actuator stands
    labels: tuple[tuple[float, ...], ...] = ()  # for each entry, and empty for an amount

    @cached_property
    def widths(self) -> list[int]:
        """How many numbers the networks see of each entry."""
        return [len(labels) or 1 for labels in self.labels] or [1] * len(self.low)

    @property
    def size(self) -> int:
        return sum(self.widths)

    def to_unit(self, values: Tensor) -> Tensor:
        """`[*batch, entries]` in the user's units to `[*batch, size]`, clipped to ±1."""
        low, high = values.new_tensor([self.low, self.high])
        unit = ((values - (high + low) / 2) / torch.where(high > low, (high - low) / 2, 1.0)).clamp(-1, 1)
        if not self.labels:
            return unit
        entries = zip(self.labels, values.split(1, -1), unit.split(1, -1), strict=True)
        parts = [2.0 * (raw == raw.new_tensor(labels)) - 1 if labels else amount for labels, raw, amount in entries]
        return torch.cat([part.to(unit.dtype) for part in parts], -1)

    def to_user_units(self, unit: Tensor) -> Tensor:
        """`[*batch, size]` within ±1 to `[*batch, *shape]` in the user's units. The ONNX graph calls this too."""
        low, high = unit.new_tensor([self.low, self.high])
        pieces = unit.split(self.widths, -1) if self.labels else ()
        amounts = torch.cat([piece[..., :1] for piece in pieces], -1) if pieces else unit
        values = ((high + low) / 2 + amounts * (high - low) / 2).clamp(low, high)
        if pieces:
            entries = zip(self.labels, pieces, values.unbind(-1), strict=True)
            parts = [unit.new_tensor(labels)[it.argmax(-1)] if labels else amount for labels, it, amount in entries]
            values = torch.stack(parts, -1)
        return values.reshape((*unit.shape[:-1], *self.shape))

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """`[N, *shape]` in the user's units to `[N, size]`."""
        return self.to_unit(torch.from_numpy(actions.astype(float).reshape(len(actions), -1))).float().numpy()

    def decode(self, unit: np.ndarray) -> np.ndarray:
        return self.to_user_units(torch.tensor(unit, dtype=torch.float64)).float().numpy()

    def snap(self, unit: Tensor) -> Tensor:
        """Rounds each choice in `[*batch, size]` to its best label. Gradients pass as if it did not."""
        if not self.labels:
            return unit
        parts = []
        for labels, piece in zip(self.labels, unit.split(self.widths, -1), strict=True):
            chosen = piece.argmax(-1, keepdim=True) == torch.arange(len(labels) or 1, device=unit.device)
            parts.append(2 * chosen.to(unit.dtype) - 1 + (piece - piece.detach()) if labels else piece)
        return torch.cat(parts, -1)

    @cached_property
    def unit_rate(self) -> list[float]:
        """`[size]`: the rate on the scale of ±1, on which 2 is no limit."""
        spans = np.maximum(np.subtract(self.high, self.low), 1e-30)
        return np.repeat(np.minimum(2 * np.array(self.rate or math.inf) / spans, 2), self.widths).tolist()

    @property
    def move_size(self) -> list[float]:
        """For each entry, the change in the user's units that a change of 1 in a network's output makes."""
        return np.minimum(np.subtract(self.high, self.low) / 2, self.rate or math.inf).tolist()

    def reach(self, position: Tensor, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The lowest and highest `[*batch, size]` within a step of `position`, or of anywhere if it is not `known`."""
        rate = position.new_tensor(self.unit_rate)
        rate = rate if known is None else torch.where(known[..., None], rate, 2.0)
        return (position - rate).clamp(min=-1), (position + rate).clamp(max=1)

    def to_move(self, unit: Tensor, position: Tensor, known: Tensor | None = None) -> Tensor:
        """The move `[*batch, size]` that leads to `unit`. Beyond ±1, it breaks the rate limit."""
        low, high = self.reach(position, known)
        return 2 * (unit - low) / (high - low) - 1

    def from_move(self, move: Tensor, position: Tensor, known: Tensor | None = None) -> Tensor:
        low, high = self.reach(position, known)
        return low + (move + 1) / 2 * (high - low)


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

    @property
    def mask_size(self) -> int:
        return self.size

    def allowed(self, mask: Tensor) -> Tensor:
        """Which of the `[*batch, size]` scores a Boolean `mask` `[*batch, mask_size]` allows."""
        return mask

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

    If there are `labels`, entry i takes one of the sorted `labels[i]` instead.

    Up to `MAX_JOINT_ACTIONS` combinations form one branch. Above that, each entry is a branch, and Q is their sum.
    """

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    counts: tuple[int, ...]
    labels: tuple[tuple[float, ...], ...] = ()

    @property
    def branches(self) -> tuple[int, ...]:
        return (math.prod(self.counts),) if math.prod(self.counts) <= MAX_JOINT_ACTIONS else self.counts

    @property
    def mask_size(self) -> int:
        """A mask lists the first entry's choices, then the second's, and so on."""
        return sum(self.counts)

    @cached_property
    def values(self) -> list[np.ndarray]:
        """Each entry's choices, in the user's units."""
        ranges = (np.arange(start, start + count) for start, count in zip(self.starts, self.counts, strict=True))
        return list(map(np.array, self.labels or ranges))

    def allowed(self, mask: Tensor) -> Tensor:
        if len(self.branches) > 1:
            return mask
        joint, *others = mask.split(list(self.counts), -1)
        for other in others:
            joint = (joint[..., None] & other[..., None, :]).flatten(-2)
        return joint

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """`[N, *shape]` to positions."""
        entries = tuple(map(np.searchsorted, self.values, actions.reshape(len(actions), -1).T))
        return (
            np.stack(entries, -1) if len(self.branches) > 1 else np.asarray(np.ravel_multi_index(entries, self.counts))
        )

    def decode(self, positions: np.ndarray) -> np.ndarray:
        """Positions to `[*batch, *shape]`."""
        entries = np.moveaxis(positions, -1, 0) if len(self.branches) > 1 else np.unravel_index(positions, self.counts)
        chosen = np.stack(list(map(np.take, self.values, entries)), -1)
        return chosen.reshape((*chosen.shape[:-1], *self.shape))


Actions: TypeAlias = ContinuousActions | DiscreteActions | MultiDiscreteActions
ACTION_TYPES = {"continuous": ContinuousActions, "discrete": DiscreteActions, "multi_discrete": MultiDiscreteActions}
