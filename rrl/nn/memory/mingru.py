"""minGRU, a gated linear recurrence. With `train.seq_len=episode` it remembers for thousands of steps."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from rrl.config import Config, ModelConfig, TaskInfo, setting
from rrl.nn import Memory, no_autocast, register_memory

OUTPUT_GAIN = 3.0  # scales the output up, so that large inputs beside it do not dominate the head
MAX_TIMESCALE = 10_000_000


@dataclass(frozen=True, kw_only=True)
class MinGRUConfig(ModelConfig):
    timescale: float = setting(auto=True, at_least=1, at_most=MAX_TIMESCALE)  # of the slowest unit at initialisation

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        if steps := config.train.slice_steps:
            # When acting, a unit that is slower than a slice would reach states that it never saw in training.
            return {"model.timescale": config.train.burn_in + steps}
        return {"model.timescale": episode_timescale(max(task.longest_logged, task.step_limit * config.is_online))}


def episode_timescale(longest_episode: int) -> float:
    return min(10 * longest_episode, MAX_TIMESCALE)


class MinGRU(Memory):
    """h ← (1 - z) h + z c. The gate z and the candidate c depend on the input alone, so all steps run in parallel.

    The output is h from before the step's own update. The head sees that step's input anyway, and an unusual input,
    such as the one that asks for a cue, would otherwise overwrite the state just when it is needed.
    """

    def __init__(self, input_size: int, config: MinGRUConfig) -> None:
        width = config.hidden_size
        super().__init__((config.num_layers, width), width)
        input_sizes = [input_size] + [width] * (config.num_layers - 1)
        self.layers = nn.ModuleList(nn.Linear(size, 2 * width) for size in input_sizes)
        log_timescale = math.log(config.timescale or 1)
        with torch.no_grad():
            for layer in self.layers:
                # A unit whose gate has the bias -log(n) holds a value for about n steps.
                layer.get_parameter("bias")[:width] = -torch.linspace(0, log_timescale, width)
                layer.get_parameter("weight")[:width] *= max(1, log_timescale / 2)  # so a rare input can open any gate

    def forward(self, x: Tensor, carry: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        carries: list[Tensor] = []
        no_reset = 1 if first is None else ~first[..., None]
        for layer, before in zip(self.layers, carry.split(1, 1), strict=True):
            x = layer_norm(x, x.shape[-1:]) if carries else x
            with no_autocast(x.device):  # bfloat16 would round a decay of 0.999 to 1
                gate, candidate = layer(x).chunk(2, -1)
            gate = gate.sigmoid()
            # The carry enters as an extra first step, which makes `states` `[B, T+1, H]`.
            states = scan(pad((1 - gate) * no_reset, (0, 0, 1, 0)), torch.cat([before, gate * candidate.tanh()], 1))
            x = states[:, 1:]
            carries.append(states[:, -1])
        return OUTPUT_GAIN * layer_norm(states[:, :-1] * no_reset, (self.output_size,)), torch.stack(carries, 1)


register_memory("mingru", MinGRU, MinGRUConfig)


def scan(keep: Tensor, add: Tensor) -> Tensor:
    """h(t) = keep(t) h(t-1) + add(t), from h(-1) = 0; all `[B, T, H]`.

    Each pair of steps is merged into one, and the half-length problem is solved in the same way: O(T) work in
    O(log T) rounds. It only multiplies and adds, so a `keep` of zero is exact, and nothing grows with T.
    """
    steps = add.shape[1]
    if steps == 1:
        return add
    if steps % 2:
        return scan(pad(keep, (0, 0, 0, 1)), pad(add, (0, 0, 0, 1)))[:, :steps]
    (keep_even, keep_odd), (add_even, add_odd) = (part.unflatten(1, (-1, 2)).unbind(2) for part in (keep, add))
    odd = scan(keep_odd * keep_even, torch.addcmul(add_odd, keep_odd, add_even))
    even = torch.addcmul(add_even, keep_even, pad(odd, (0, 0, 1, -1)))
    return torch.stack([even, odd], 2).flatten(1, 2)
