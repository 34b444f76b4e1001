"""A causal transformer over a bounded window. Its carry is the cache of keys and values, so a step's cost is fixed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from rrl.config import Config, ModelConfig, TaskInfo, setting
from rrl.nn import Memory, register_memory

MAX_WINDOW, MIN_CHUNK = 2_048, 64
BIAS_GAIN = 10.0  # Adam moves a weight by about its rate in a step, and a useful bias is several units large
HIDDEN = -1e9  # finite, so that it exports to ONNX


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(ModelConfig):
    continuous_lr_scale = 0.3
    window: int = setting(auto=True, at_least=2, at_most=MAX_WINDOW)  # steps that a layer attends to, with the present
    heads: int = setting(4, at_least=1, at_most=64)

    @property
    def reach(self) -> float:
        return self.num_layers * (self.window - 1) + 1

    def attention_weights(self, frames: int) -> int:
        return self.num_layers * self.heads * min(self.window, frames)

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        steps = config.train.slice_steps
        steps = config.train.burn_in + steps if steps else max(task.longest_logged, task.step_limit * config.is_online)
        return {"model.window": min(steps + 1, MAX_WINDOW)}


class Block(nn.Module):
    """Attention and a dense layer, each after a LayerNorm and with a skip connection."""

    def __init__(self, width: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads, self.inner = heads, heads * -(-width // heads)
        self.project, self.merge = nn.Linear(width, 3 * self.inner), nn.Linear(self.inner, width)
        # With the default weights, one step among many is so faint in the output that a critic is slow to notice it.
        for weight in (self.project.weight[2 * self.inner :], self.merge.weight):
            nn.init.orthogonal_(weight, 2**0.5)
        self.dense = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        # Each head learns a bias for each distance. The first starts even, and the others prefer ever nearer steps.
        slopes = (window ** torch.linspace(0, 1, heads) - 1) / window
        self.distance_bias = nn.Parameter(-slopes[:, None] * torch.arange(window) / BIAS_GAIN)

    def forward(self, x: Tensor, cache: Tensor, distance: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is `[B, T, width]`, and the `cache` `[B, P, 2 * inner]`, which is returned with these T steps added.

        `distance` `[T, P+T]` and `visible` `[B, T, P+T]` relate each step to each key.
        """
        query, entry = self.project(layer_norm(x, x.shape[-1:])).split([self.inner, 2 * self.inner], -1)
        cache = torch.cat([cache, entry], 1)
        query, key, value = (it.unflatten(-1, (self.heads, -1)).transpose(1, 2) for it in (query, *cache.chunk(2, -1)))
        bias = (BIAS_GAIN * self.distance_bias).index_select(1, distance.flatten()).unflatten(1, distance.shape)
        scores = (query * query.shape[-1] ** -0.5) @ key.mT + torch.where(visible[:, None], bias, HIDDEN)
        x = x + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.dense(layer_norm(x, x.shape[-1:])), cache


class Transformer(Memory):
    """The carry has a row for each of the last `window - 1` steps: each layer's key and value, and 1 if it is set."""

    def __init__(self, input_size: int, config: TransformerConfig) -> None:
        width, window = config.hidden_size, config.window or 2
        blocks = [Block(width, config.heads, window) for _ in range(config.num_layers)]
        super().__init__((window - 1, 2 * blocks[0].inner * len(blocks) + 1), width)
        self.window, self.embed, self.blocks = window, nn.Linear(input_size, width), nn.ModuleList(blocks)

    def forward(self, x: Tensor, carry: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A long sequence is read in chunks, so that the work grows only in proportion to it."""
        outputs, size = [], max(self.window, MIN_CHUNK)
        for start in range(0, x.shape[1], size):
            resets = None if first is None else first[:, start : start + size]
            output, carry = self._chunk(x[:, start : start + size], carry, resets)
            outputs.append(output)
        return torch.cat(outputs, 1), carry

    def run_with(self, others: Any, x: Tensor) -> list[Tensor]:
        return [it(x, it.zero_carry[:0].expand(len(x), -1, -1))[0] for it in (self, *others)]  # no empty rows to score

    def _chunk(self, x: Tensor, carry: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        past, steps = carry.shape[1], x.shape[1]
        times = torch.arange(past + steps, device=x.device)
        distance, flags = times[past:, None] - times, pad(carry[..., -1], (0, steps), value=1.0)  # [B, P+T]
        visible = ((distance >= 0) & (distance < self.window))[None]
        if past:
            visible = visible & (flags[:, None] > 0.5)
        if first is not None:
            episode = pad(first.long().cumsum(1), (past, 0))
            visible = visible & (episode[:, past:, None] == episode[:, None])
        x, caches = self.embed(x), []
        for block, cache in zip(self.blocks, carry[..., :-1].chunk(len(self.blocks), -1), strict=True):
            x, cache = block(x, cache, distance.clamp(0, self.window - 1), visible)
            caches.append(cache)
        carry = torch.cat([*caches, flags[..., None]], -1)
        if first is not None:
            carry = torch.where((episode == episode[:, -1:])[..., None], carry, 0.0)
        return layer_norm(x, x.shape[-1:]), carry[:, 1 - self.window :]


register_memory("transformer", Transformer, TransformerConfig)
