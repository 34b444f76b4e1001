"""The history encoder: from frames to one feature vector a step, for learning and acting alike."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rrl.errors import require, suggest
from rrl.nn.memory import MEMORIES
from rrl.types import Batch, Carry, Scales, Spec

INPUT_LIMIT = 20.0  # standard deviations; one wild frame must not swamp the network


@dataclass
class ModelConfig:
    """The `model.*` keys. Every model is built from the same ones."""

    name: str
    state_shape: list[int] | None
    hidden_size: int
    num_layers: int
    head_sizes: list[int]
    differences: bool
    previous_action: bool
    layer_norm: bool

    def __post_init__(self) -> None:
        require(self.name in MEMORIES, f"There is no model {self.name!r}. {suggest(self.name, MEMORIES)}")
        require(self.hidden_size >= 1, "model.hidden_size must be at least 1.")
        fewest = 0 if self.name == "mlp" else 1
        require(self.num_layers >= fewest, f"model.num_layers must be at least {fewest}.")
        require(
            self.head_sizes and all(isinstance(size, int) and size > 1 for size in self.head_sizes),
            "model.head_sizes must list at least one width, each 2 or more, such as [256,256].",
        )


class HistoryEncoder(nn.Module):
    """Standardises each frame, adds its change and the action before it, and runs the memory over them.

    The features are the memory's input beside its output, so the head never waits for the memory to
    learn to pass the present frame through.
    """

    frame_mean: Tensor
    frame_std: Tensor
    change_std: Tensor

    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales | None = None) -> None:
        """Without `scales`, they are left to be loaded with the weights."""
        super().__init__()
        self.spec, self.model = spec, model
        size = spec.state_size
        self.register_buffer("frame_mean", scales.frame_mean.clone() if scales else torch.zeros(size))
        self.register_buffer("frame_std", scales.frame_std.clone() if scales else torch.ones(size))
        self.register_buffer("change_std", scales.change_std.clone() if scales else torch.ones(size))
        self.looks_back = model.differences or model.previous_action
        inputs = size + model.differences * size + model.previous_action * spec.actions.size + self.looks_back
        self.memory = MEMORIES[model.name](inputs, model.hidden_size, model.num_layers)
        self.output_size = inputs + self.memory.output_size

    def initial_carry(self, *batch_shape: int) -> Carry:
        zeros = self.frame_mean.new_zeros
        return {
            "memory": zeros((*batch_shape, *self.memory.carry_shape)),
            "frame": zeros((*batch_shape, *self.spec.state_shape)),
            "started": zeros(batch_shape, dtype=torch.bool),
        }

    def forward(
        self, frames: Tensor, previous_actions: Tensor, carry: Carry, first: Tensor | None = None
    ) -> tuple[Tensor, Carry]:
        """Encode `frames` `[*batch, T, *state_shape]` to `[*batch, T, output_size]`.

        `previous_actions` `[*batch, T, *action]` led to the frames, and `first` `[*batch, T]` marks
        frames that open an episode. The batch shape is the carry's.
        """
        batch_shape, state_shape = carry["started"].shape, self.spec.state_shape
        steps = frames.shape[len(batch_shape)]
        if frames.shape != (*batch_shape, steps, *state_shape):
            raise ValueError(
                f"Expected frames [*{list(batch_shape)}, T, *{list(state_shape)}], got {list(frames.shape)}."
            )
        rows = math.prod(batch_shape)
        flat = frames.reshape(rows, steps, self.spec.state_size)
        first = None if first is None else first.reshape(rows, steps)

        inputs = [(flat - self.frame_mean) / self.frame_std]
        if self.looks_back:
            opening = ~carry["started"].reshape(rows, 1) & (torch.arange(steps, device=flat.device) == 0)
            opening = (opening if first is None else opening | first)[..., None]
            past = self._past(flat, carry["frame"], previous_actions)
            inputs += [torch.where(opening, 0.0, past), opening.to(flat.dtype)]
        x = torch.cat(inputs, -1).clamp(-INPUT_LIMIT, INPUT_LIMIT)

        y, memory = self.memory(x, carry["memory"].reshape(rows, *self.memory.carry_shape), first)
        return torch.cat([x, y], -1).reshape(*batch_shape, steps, self.output_size), {
            "memory": memory.reshape(carry["memory"].shape),
            "frame": flat[:, -1].reshape(carry["frame"].shape),
            "started": torch.ones_like(carry["started"]),
        }

    def _past(self, frames: Tensor, frame_before: Tensor, actions: Tensor) -> Tensor:
        """What each of `frames` `[B, T, state_size]` is told of the step before it."""
        rows, steps, _ = frames.shape
        parts = []
        if self.model.differences:
            # A hidden rate is a tiny difference of large numbers, which a memory finds only slowly.
            parts.append(frames.diff(dim=1, prepend=frame_before.reshape(rows, 1, -1)) / self.change_std)
        if self.model.previous_action:
            actions = actions.reshape(rows, steps, -1)
            if self.spec.discrete:
                actions = actions == torch.arange(self.spec.actions.size, device=actions.device)
            parts.append(actions.to(frames.dtype))
        return torch.cat(parts, -1)

    def encode(self, batch: Batch) -> Tensor:
        """`[B, T+1, output_size]`: the supervised steps and their successors, with burn-in cut away."""
        rows, steps = batch.mask.shape
        carry = self.initial_carry(rows) | {"frame": batch.previous_frame, "started": batch.started}
        features, _ = self(batch.observations, batch.previous_actions, carry)
        if features.shape[1] == steps + 1:
            return features
        columns = batch.burn_in[:, None] + torch.arange(steps + 1, device=features.device)
        return features.gather(1, columns[..., None].expand(-1, -1, self.output_size))
