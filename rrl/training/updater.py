"""How an update is run: precision, copying the batch to the device, splitting it among ranks, and CUDA graphs."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from rrl.algos.common import Learner
from rrl.config import Config
from rrl.core import UserError, require
from rrl.data import Batch, Scalars
from rrl.registry import ACTORS, MEMORIES
from rrl.runtime import ranks
from rrl.runtime.seeding import seeded

EAGER_UPDATES = 3  # run before a graph is captured, so that the optimiser's state and the kernels' plans exist
BFLOAT16_MIN_WIDTH, BFLOAT16_MAX_FRAMES = 128, 128  # units in a layer, and frames in a slice


def require_gpu_for(device: torch.device, keys: list[str], cuda_graph: bool) -> None:
    """Refuses settings that this device cannot run. `keys` are the boolean settings that the user switched on."""
    require(ranks.count() == 1 or not cuda_graph, "train.cuda_graph does not run under torchrun. Set it to false.")
    for key in ("train.cuda_graph", "train.stream"):
        require(device.type == "cuda" or key not in keys, f"{key} needs a GPU. Leave it out.")


def autocast_update(learner: Learner, batch: Batch, precision: str) -> dict[str, Tensor]:
    """Weights, gradients, last layers and losses are float32 at either precision."""
    device = batch.mask.device.type
    # The cache is off, because a CUDA graph must not reuse a weight that was cast before its capture.
    with torch.autocast(device, torch.bfloat16, cache_enabled=False) if precision == "bfloat16" else nullcontext():
        return learner.update(batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """A batch that was gathered on the host goes through pinned memory, so that the copy does not wait."""
    if batch.mask.device == device:
        return batch
    return Batch.combine(lambda part: part.pin_memory().to(device, non_blocking=True), batch)


def update_on_ranks(learner: Learner, update: Callable[[Batch], Scalars], batch: Batch) -> Scalars:
    """This rank's part of an update on `batch`, which every rank has drawn."""
    if ranks.count() == 1:
        return update(batch)
    rows = Batch.combine(lambda part: part[ranks.index() :: ranks.count()], batch)
    # Each rank draws its own noise, while the generator that draws the batches stays in step on all of them.
    seed = int(torch.randint(2**62, (ranks.count(),))[ranks.index()])
    learner.mean_over_ranks = ranks.weighted_mean(rows.mask.sum())
    try:
        with seeded(batch.mask.device, seed):
            return update(rows)
    finally:
        learner.mean_over_ranks = None


def can_trace(learner: Learner, config: Config, device: torch.device) -> bool:
    """A subclass or a plug-in's memory may keep state in Python, which a replay would not see."""
    is_safe = vars(type(learner)).get("traceable", False) and not (
        MEMORIES.plugin_of(config.model.name) or ACTORS.plugin_of(config.model.actor)
    )
    return is_safe and not learner.config.has_schedule and device.type == "cpu" and ranks.count() == 1


class GraphedUpdate:
    """Replays a whole update, with its backward pass and optimiser step, as one launch. Untested on GPUs."""

    def __init__(self, learner: Learner, precision: str, device: torch.device) -> None:
        self.learner, self.precision, self.device = learner, precision, device
        self.stream, self.graph, self.calls = torch.cuda.Stream(device), torch.cuda.CUDAGraph(), 0

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """The returned tensors are overwritten by the next call."""
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= EAGER_UPDATES:
                return self._eager(batch)
            if self.calls == EAGER_UPDATES + 1:
                self._capture(batch)
            Batch.combine(Tensor.copy_, self.batch, batch)
            self.graph.replay()
        return self.metrics

    def _eager(self, batch: Batch) -> dict[str, Tensor]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            metrics = autocast_update(self.learner, batch, self.precision)
        torch.cuda.current_stream().wait_stream(self.stream)
        return metrics

    def _capture(self, batch: Batch) -> None:
        """Records the kernels without running them."""
        self.batch = Batch.combine(Tensor.clone, batch)
        self.learner.optimizer.zero_grad()
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.metrics = autocast_update(self.learner, self.batch, self.precision)


def bfloat16_is_faster(config: Config) -> bool:
    """Narrow layers gain nothing from it, and over a long slice a recurrent cell's rounding errors add up."""
    train, widest = config.train, max(config.model.hidden_size, *config.model.head_sizes)
    return widest >= BFLOAT16_MIN_WIDTH and (train.slice_steps or math.inf) + train.burn_in <= BFLOAT16_MAX_FRAMES


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware supports bfloat16. Emulated bfloat16 is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def pick_precision(wanted: str, device: torch.device, faster: bool) -> str:
    if wanted == "bfloat16" and not has_bfloat16(device):
        raise UserError(f"train.precision=bfloat16 needs hardware that {device} lacks here. Use train.precision=auto.")
    if wanted != "auto":
        return wanted
    return "bfloat16" if faster and device.type == "cpu" and has_bfloat16(device) else "float32"
