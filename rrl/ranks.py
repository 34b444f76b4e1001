"""One run in several processes under torchrun. In a lone process, nothing here has any effect.

Every rank draws the same batch and learns from its own rows of it. Means and gradients are pooled,
so all ranks take the step that one process would take on the whole batch.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rrl.errors import RankLost

PATIENCE = timedelta(days=1)  # the first rank evaluates alone while the others wait; a dead one is noticed at once

Value = TypeVar("Value")
_JOINED, _POOLING = ContextVar("joined", default=False), ContextVar("pooling", default=False)


def launched() -> bool:
    return {"RANK", "MASTER_ADDR"} <= set(os.environ) and int(os.environ.get("WORLD_SIZE", 1)) > 1


def count() -> int:
    return dist.get_world_size() if _JOINED.get() else 1


def index() -> int:
    return dist.get_rank() if _JOINED.get() else 0


def leads() -> bool:
    """Only the first rank evaluates, prints and writes."""
    return index() == 0


@contextmanager
def joined() -> Iterator[None]:
    with ExitStack() as stack:
        if launched():
            if not dist.is_initialized():
                gpus = torch.cuda.is_available() and dist.is_nccl_available()
                dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=PATIENCE)
                stack.callback(dist.destroy_process_group)
            stack.callback(_JOINED.reset, _JOINED.set(True))
        if not leads():
            nowhere = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(redirect_stdout(nowhere))
            stack.enter_context(redirect_stderr(nowhere))
        yield


@contextmanager
def pooling() -> Iterator[None]:
    """Within it, all ranks must pool the same things in the same order."""
    token = _POOLING.set(count() > 1)
    try:
        yield
    finally:
        _POOLING.reset(token)


def pool_mean(mean: Tensor, steps: Tensor) -> Tensor:
    """From this rank's `mean` over that many `steps` to the mean over all ranks' steps.

    A plain average of the ranks' gradients would favour the rank with the most padding, so each is weighted here.
    """
    if not _POOLING.get():
        return mean
    sums = torch.stack([mean.detach() * steps, steps.to(mean.dtype)])
    _collective(dist.all_reduce, sums)
    total = sums[1].clamp(min=1)
    return sums[0] / total + (count() * steps / total) * (mean - mean.detach())


def pool_gradients(optimizer: torch.optim.Optimizer) -> None:
    if _POOLING.get():
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / count()
        _collective(dist.all_reduce, flat)
        for gradient, pooled in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            gradient.copy_(pooled.view_as(gradient))


def largest(number: int) -> int:
    if count() == 1:
        return number
    _collective(dist.all_reduce, held := torch.tensor(number), dist.ReduceOp.MAX)
    return int(held)


def gathered(value: Value) -> list[Value]:
    """Each rank's `value`, in order."""
    values = [value] * count()
    if count() > 1:
        _collective(dist.all_gather_object, values, value)
    return values


def copy_leaders(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            _collective(dist.broadcast, tensor.detach(), 0)


def _collective(function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except RuntimeError as error:
        raise RankLost(f"Rank {index()} stops, because another rank has ended or cannot be reached.") from error
