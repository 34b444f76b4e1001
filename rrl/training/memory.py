"""Refuses settings that would take more memory than there is, before anything is allocated."""

import math
from collections.abc import Iterator
from dataclasses import fields
from itertools import pairwise
from typing import Any

import torch

from rrl.config import Config
from rrl.config.fields import Section
from rrl.core import UserError
from rrl.core.observations import named_parts
from rrl.data.blocks import free_bytes
from rrl.training.task import Task

# The estimates are on the low side, so that no run that fits is refused.
WEIGHT_BYTES, LAYER_BYTES = 16, 100_000  # a weight with its gradient and Adam's moments; a layer's Python objects
SIMULATOR_BYTES = 20_000
SAVED_BYTES = 8  # of each unit's output, which the backward pass needs


def require_memory_for(config: Config, task: Task | None = None) -> None:
    """Without a `task`, only the keys that have a value already count."""
    device = task.device if task else torch.device("cpu")
    for keys, needed, on_device in _needs(config, task):
        on_gpu = on_device and device.type == "cuda"
        if needed > (free := torch.cuda.mem_get_info(device)[0] if on_gpu else free_bytes()):
            problem = (
                f"would take about {needed / 1e9:,.1f} GB of {'GPU ' * on_gpu}memory, and {free / 1e9:,.1f} GB is free"
            )
            remedy = (
                "Keep it on the host: train.stream=true."
                if keys == ["The data"]
                else f"Lower {keys[0].partition('=')[0]}."
            )
            others = f", with {', '.join(keys[1:])}," * (len(keys) > 1)
            raise UserError(f"{keys[0]}{others} {problem}. {remedy}")


def _size(value: Any) -> float:
    return max(value) if isinstance(value, list) else 0 if isinstance(value, str) else value


def _needs(config: Config, task: Task | None) -> Iterator[tuple[list[str], float, bool]]:
    """What needs memory, how many bytes, and whether they are on the training device."""
    sections = [part for part in vars(config).values() if isinstance(part, Section)]
    declared = [(part.prefix + it.name, vars(part)[it.name], it.metadata) for part in sections for it in fields(part)]

    def shown(*keys: str) -> list[str]:
        """The largest value first, since that is the likely mistake."""
        found = sorted((it for it in declared if it[0] in keys), key=lambda it: -_size(it[1]))
        return [f"{key}={value}".replace(" ", "") for key, value, _ in found]

    def with_rule(rule: str) -> list[tuple[str, Any]]:
        return [(key, value * rules[rule]) for key, value, rules in declared if value and rule in rules]

    for key, needed in with_rule("bytes_each"):
        yield shown(key), needed, False
    yield shown("eval.num_envs"), SIMULATOR_BYTES * min(config.eval.num_envs, config.eval.episodes), False
    if not task:
        return
    model, train, info = config.model, config.train, task.info()
    heads, layers = [model.hidden_size, *model.head_sizes], model.num_layers
    weights = max(0, layers - 1 + model.has_memory) * model.hidden_size**2 + sum(map(math.prod, pairwise(heads)))
    sizes = "model.hidden_size", "model.num_layers", "model.head_sizes"
    yield shown(*sizes), WEIGHT_BYTES * weights + LAYER_BYTES * (layers + len(heads)), True

    steps, repeats = train.slice_steps or info.longest_logged or 1, with_rule("head_rows_each")
    frame = sum(map(math.prod, named_parts(task.spec.frame_shape).values()))
    frames = train.burn_in * bool(train.slice_steps) + steps
    encoded = frames * (frame + SAVED_BYTES * (layers * model.hidden_size + model.attention_weights(frames)))
    scored = steps * (1 + sum(rows for _, rows in repeats) * (not info.discrete)) * SAVED_BYTES * sum(model.head_sizes)
    keys = "train.batch_size", "train.seq_len", "train.burn_in", "model.window", *(key for key, _ in repeats), *sizes
    yield shown(*keys), train.batch_size * (encoded + scored), True

    if config.is_online:
        for key in ("replay_size", "warmup"):
            yield (
                shown(f"online.{key}"),
                getattr(config.online, key) * info.frame_bytes,
                key == "replay_size" and not train.stream,
            )
    if task.dataset and task.device.type == "cuda" and not train.stream:
        episodes = task.dataset.episodes
        seen = frame / sum(map(math.prod, named_parts(task.spec.observation_shape).values()))
        yield ["The data"], seen * sum(part.nbytes for part in named_parts(episodes.observations).values()), True
