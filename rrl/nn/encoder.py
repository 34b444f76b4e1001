"""The history encoder: from frames to one feature vector a step, for learning and acting alike."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.core.observations import Shape, named_parts
from rrl.data import Batch, Carry, Frames, Scales, Spec, channels_first
from rrl.nn.memory import Memory
from rrl.registry import MEMORIES

INPUT_LIMIT = 20.0  # standard deviations; inputs are clipped, so that an outlier cannot dominate the network
MAX_MAP_SIDE = 8  # convolutions halve an image until no side is longer than this
RETURN_GAIN = 3.0  # a share of the largest return, or of an episode, times this varies about as much as a frame
SCALE_NAMES = ("frame_mean", "frame_std", "change_std")


class OneHot(nn.Module):
    entry: Tensor
    label: Tensor

    def __init__(self, entries: tuple[tuple[int, int], ...]) -> None:
        """`entries` gives each entry's first label and its number of labels."""
        super().__init__()
        columns = [(entry, start + step) for entry, (start, count) in enumerate(entries) for step in range(count)]
        self.size = len(columns)
        self.register_buffer("entry", torch.tensor([entry for entry, _ in columns]), persistent=False)
        self.register_buffer("label", torch.tensor([label for _, label in columns]), persistent=False)

    def forward(self, labels: Tensor) -> Tensor:
        return labels.reshape(labels.shape[0], -1)[:, self.entry] == self.label


class ConvEncoder(nn.Module):
    pixels: Tensor  # [2, C]: each channel's mean and standard deviation

    def __init__(self, shape: Shape, layout: str, size: int) -> None:
        super().__init__()
        self.layout, self.size = layout, size
        _, channels, height, width = channels_first(torch.empty(1, *shape, device="meta"), layout).shape
        self.register_buffer("pixels", torch.stack([torch.zeros(channels), torch.ones(channels)]))
        self.layers = nn.Sequential()
        while not self.layers or max(height, width) > MAX_MAP_SIDE:
            stride, maps = 2 if max(height, width) > MAX_MAP_SIDE else 1, 32 if self.layers else 16
            self.layers.extend([nn.Conv2d(channels, maps, 3, stride, padding=1), nn.ReLU()])
            channels, height, width = maps, -(-height // stride), -(-width // stride)
        # Normalised, so that the memory sees the image on the scale of the other inputs.
        self.layers.extend([nn.Flatten(), nn.Linear(channels * height * width, size), nn.LayerNorm(size)])

    def forward(self, images: Tensor) -> Tensor:
        mean, std = self.pixels[..., None, None]
        standardized = (channels_first(images, self.layout).to(mean.dtype) - mean) / std
        return self.layers(standardized.clamp(-INPUT_LIMIT, INPUT_LIMIT))


class HistoryEncoder(nn.Module):
    """Embeds each frame, appends its difference from the previous frame and the previous action, and runs the memory.

    The features are the memory's input concatenated with its output. With this skip connection, the head sees the
    current frame before the memory has learned to pass it through.
    """

    frame_mean: Tensor
    frame_std: Tensor
    change_std: Tensor
    reward_scales: (
        Tensor  # if it reads rewards: their shift and standard deviation, a return's size, an episode's length
    )

    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales | None = None) -> None:
        """Leave out `scales` if they will be loaded with the weights."""
        super().__init__()
        self.spec, self.model = spec, model
        size, shapes = spec.state_size, named_parts(spec.frame_shape)
        for name in SCALE_NAMES:
            self.register_buffer(name, torch.empty(size))
        parts: list[OneHot | ConvEncoder] = [OneHot(entries) for entries in spec.labels.values()]
        parts += [ConvEncoder(shapes[name], layout, model.hidden_size) for name, layout in spec.images.items()]
        self.parts = nn.ModuleList(parts)
        self.uses_previous_action = model.previous_action or spec.needs_previous_action
        self.uses_previous_step = model.differences or self.uses_previous_action
        inputs = size + model.differences * size + self.uses_previous_action * spec.actions.size
        inputs += self.uses_previous_step + sum(part.size for part in parts)
        if model.reads_rewards:
            self.register_buffer("reward_scales", torch.empty(4))
        inputs += model.previous_reward + 2 * (model.target_return is not None)
        self.memory: Memory = MEMORIES.get(model.name).module(inputs, model)
        self.output_size = inputs + self.memory.output_size
        self.set_scales(scales or Scales.identity(spec))

    def set_scales(self, scales: Scales) -> None:
        scales = scales.seen_by(self.spec)
        if self.model.reads_rewards:
            own = scales.reward_shift, scales.reward_std, scales.return_size, scales.longest
            self.reward_scales.copy_(torch.tensor(own))
        for name in SCALE_NAMES:
            self.get_buffer(name).copy_(getattr(scales, name))
        for name, part in zip(self.spec.labels | self.spec.images, self.parts, strict=True):
            if name in scales.pixels:
                part.get_buffer("pixels").copy_(scales.pixels[name])

    def frame_scales(self) -> Scales:
        images = zip(self.spec.labels | self.spec.images, self.parts, strict=True)
        pixels = {name: part.get_buffer("pixels") for name, part in images if name in self.spec.images}
        return Scales(self.frame_mean, self.frame_std, self.change_std, 0, 1, 0, pixels)

    @torch.no_grad()
    def widen_scales(self, batch: Batch) -> None:
        """Raise the scales to the batch's, since a better policy reaches states that random play never did."""
        batch = self._own(batch)
        numbers = self._numbers(batch.observations, *batch.previous_actions.shape[:2]).double()
        for scale, offsets in ((self.frame_std, numbers - self.frame_mean), (self.change_std, numbers.diff(1, 1))):
            scale.clamp_(min=offsets.square().mean((0, 1)).sqrt().to(scale.dtype))

    def history_features(self) -> Tensor:
        """`[output_size]` bool: the features that depend on earlier steps, and not on the present frame alone."""
        size, marked = self.spec.state_size, torch.zeros(self.output_size, dtype=torch.bool)
        marked[size : size + self.model.differences * size + self.uses_previous_action * self.spec.actions.size] = True
        marked[self.output_size - self.memory.output_size :] = self.model.has_memory
        return marked

    def initial_carry(self, *batch_shape: int) -> Carry:
        memory = self.memory.initial_carry().expand((*batch_shape, *self.memory.carry_shape)).clone()
        frame = self.frame_mean.new_zeros((*batch_shape, self.spec.state_size))
        carry = {"memory": memory, "frame": frame, "started": frame.new_zeros(batch_shape, dtype=torch.bool)}
        if self.model.target_return is not None:
            carry["progress"] = frame.new_zeros((*batch_shape, 2))  # the return so far, and the time step
        return carry

    def forward(
        self,
        frames: Frames,
        previous_actions: Tensor,
        carry: Carry,
        first: Tensor | None = None,
        rewards: Tensor | None = None,
    ) -> tuple[Tensor, Carry]:
        """Encode `frames` `[*batch, T, *frame_shape]` to `[*batch, T, output_size]`.

        `previous_actions` `[*batch, T, *action]` led to the frames, and `first` `[*batch, T]` marks
        frames that start an episode. The batch shape is the carry's. If the model reads rewards, it needs
        the `rewards` `[*batch, T]` that led to the frames.
        """
        batch_shape = carry["started"].shape
        rows, steps = math.prod(batch_shape), previous_actions.shape[len(batch_shape)]
        first = None if first is None else first.reshape(rows, steps)
        x, numbers, more = *self._inputs(frames, previous_actions, carry, first), {}
        if self.model.reads_rewards:
            if rewards is None:
                raise ValueError("This model reads the reward of each step before, so it needs `rewards`.")
            is_start = _starts(carry["started"].reshape(rows), steps, first)
            rewards, to_go, times = rewards.reshape(rows, steps).to(x.dtype), None, None
            if self.model.target_return is not None:
                progress = _progress(carry["progress"].reshape(rows, 2), rewards, is_start)
                to_go, times = self.model.target_return - progress[..., 0], progress[..., 1]
                more["progress"] = progress[:, -1].reshape(carry["progress"].shape)
            x = self._with_rewards(x, rewards, is_start, to_go, times)
        y, memory = self.memory(x, carry["memory"].reshape(rows, *self.memory.carry_shape), first)
        features = torch.cat([x, y], -1).reshape(*batch_shape, steps, self.output_size)
        memory, frame = memory.reshape(carry["memory"].shape), numbers[:, -1].reshape(carry["frame"].shape)
        return features, {"memory": memory, "frame": frame, "started": torch.ones_like(carry["started"])} | more

    def _inputs(self, frames: Frames, actions: Tensor, carry: Carry, first: Tensor | None) -> tuple[Tensor, Tensor]:
        """The memory's input `[B, T, inputs]`, and the frames' numbers `[B, T, state_size]`. B is the flat batch."""
        batch_shape, shapes, given = carry["started"].shape, named_parts(self.spec.frame_shape), named_parts(frames)
        rows, steps = math.prod(batch_shape), actions.shape[len(batch_shape)]
        for name, shape in shapes.items():
            if given[name].shape != (*batch_shape, steps, *shape):
                wanted = f"[*{list(batch_shape)}, T, *{list(shape)}]"
                raise ValueError(f"Expected {name or 'frames'} {wanted}, got {list(given[name].shape)}.")
        flat = self._numbers(frames, rows, steps)
        inputs = [(flat - self.frame_mean) / self.frame_std]
        if self.uses_previous_step:
            is_start = _starts(carry["started"].reshape(rows), steps, first)[..., None]
            past = self._previous_step(flat, carry["frame"], actions)
            inputs += [torch.where(is_start, 0.0, past), is_start.to(flat.dtype)]
        for name, encoder in zip(self.spec.labels | self.spec.images, self.parts, strict=True):
            vectors = encoder(given[name].reshape(rows * steps, *shapes[name]))
            inputs.append(vectors.reshape(rows, steps, -1).to(flat.dtype))
        return torch.cat(inputs, -1).clamp(-INPUT_LIMIT, INPUT_LIMIT), flat

    def _with_rewards(self, x: Tensor, rewards: Any, is_start: Tensor, to_go: Any, times: Any) -> Tensor:
        """`x` `[B, T, inputs]` with what the model reads of the others, which are `[B, T]`."""
        shift, std, size, longest = self.reward_scales
        inputs = [torch.where(is_start, 0.0, (rewards - shift) / std)] if self.model.previous_reward else []
        inputs += (
            [] if self.model.target_return is None else [RETURN_GAIN * to_go / size, RETURN_GAIN * times / longest]
        )
        return torch.cat([x, torch.stack(inputs, -1).clamp(-INPUT_LIMIT, INPUT_LIMIT).to(x.dtype)], -1)

    def _own(self, batch: Batch) -> Batch:
        return batch.for_critics() if self.spec.reads_hidden else batch

    def _numbers(self, frames: Frames, *leading: int) -> Tensor:
        """The numeric entries of all parts (not labels or images), as `[*leading, state_size]`."""
        parts = [named_parts(frames)[name].reshape(*leading, size) for name, size in self.spec.vector_sizes.items()]
        return torch.cat(parts, -1) if parts else self.frame_mean.expand(*leading, 0)

    def _previous_step(self, numbers: Tensor, numbers_before: Tensor, actions: Tensor) -> Tensor:
        """Inputs about the previous step: the differences of `numbers` `[B, T, state_size]`, and the action."""
        rows, steps, size = numbers.shape
        parts = []
        if self.model.differences:
            # A hidden velocity is a tiny difference of large numbers, which a memory learns only slowly.
            earlier = torch.cat([numbers_before.reshape(rows, 1, size), numbers[:, :-1]], 1)
            parts.append((numbers - earlier) / self.change_std)
        if self.uses_previous_action:
            actions = self.spec.choices.one_hot(actions) if self.spec.discrete else actions
            parts.append(actions.reshape(rows, steps, -1).to(numbers.dtype))
        return torch.cat(parts, -1)

    def encode(self, batch: Batch) -> Tensor:
        """`[B, T+1, output_size]`: the features of the trained steps and their successors, without the burn-in."""
        return self.encode_with((), batch)[0]

    def encode_with(self, others: Sequence["HistoryEncoder"], batch: Batch) -> list[Tensor]:
        """What `encode` gives for this encoder and for `others` of the same model and scales, for less work.

        List target networks last.
        """
        if others and self.spec.images:  # each has convolutions of its own
            return [it.encode(batch) for it in (self, *others)]
        batch, (rows, steps) = self._own(batch), batch.mask.shape
        before = {"frame": self._numbers(batch.previous_frame, rows), "started": batch.started}
        x = self._inputs(batch.observations, batch.previous_actions, before, None)[0]
        if self.model.reads_rewards:
            is_start = _starts(batch.started, x.shape[1], None)
            x = self._with_rewards(x, batch.previous_rewards, is_start, batch.returns_to_go, batch.time_steps)
        features = [torch.cat([x, y], -1) for y in self.memory.run_with([it.memory for it in others], x)]
        if x.shape[1] == steps + 1:
            return features
        places = torch.arange(x.shape[:2].numel(), device=x.device).view(rows, -1)[:, : steps + 1]
        places = (places + batch.burn_in[:, None]).flatten()
        return [it.flatten(0, 1).index_select(0, places).unflatten(0, (rows, -1)) for it in features]


def _starts(started: Tensor, steps: int, first: Tensor | None) -> Tensor:
    """`[B, T]`: the frames that begin an episode, in rows that have or have not `started` `[B]`."""
    is_start = ~started[:, None] & (torch.arange(steps, device=started.device) == 0)
    return is_start if first is None else is_start | first


def _progress(before: Tensor, rewards: Tensor, is_start: Tensor) -> Tensor:
    """`[B, T, 2]`: the return so far and the time step at each frame, from those `before` `[B, 2]`."""
    found = []
    for reward, reset in zip(rewards.unbind(1), is_start.unbind(1), strict=True):
        found.append(
            before := torch.where(reset[:, None], 0.0, before + torch.stack([reward, torch.ones_like(reward)], 1))
        )
    return torch.stack(found, 1)


def encoders_in(network: nn.Module) -> list[HistoryEncoder]:
    return [module for module in network.modules() if isinstance(module, HistoryEncoder)]
