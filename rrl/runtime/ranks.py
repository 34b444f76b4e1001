"""One run in several processes under torchrun. In a single process, nothing here has any effect.

Every rank draws the same batch and learns from its own rows of it. Means and gradients are all-reduced,
so all ranks take the step that one process would take on the whole batch.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rrl.core import RankLost

TIMEOUT = timedelta(days=1)  # long, because rank 0 evaluates while the others wait; a dead rank is noticed at once
PEER_IS_GONE = "(closed|reset) by (remote )?peer|broken pipe|remote process exited"  # as Gloo and NCCL word it
MAX_CAUSE = 600  # characters
Value = TypeVar("Value")
_JOINED = ContextVar("joined", default=False)


def launched() -> bool:
    return {"RANK", "MASTER_ADDR"} <= set(os.environ) and int(os.environ.get("WORLD_SIZE", 1)) > 1


def count() -> int:
    return dist.get_world_size() if _JOINED.get() else 1


def index() -> int:
    return dist.get_rank() if _JOINED.get() else 0


def is_leader() -> bool:
    """Only the first rank evaluates, prints and writes."""
    return index() == 0


@contextmanager
def process_group() -> Iterator[None]:
    with ExitStack() as stack:
        if launched():
            if not dist.is_initialized():
                gpus = torch.cuda.is_available() and dist.is_nccl_available()
                dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=TIMEOUT)
                stack.callback(dist.destroy_process_group)
            stack.callback(_JOINED.reset, _JOINED.set(True))
        if not is_leader():
            devnull = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(redirect_stdout(devnull))
            stack.enter_context(redirect_stderr(devnull))
        yield


def weighted_mean(steps: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from each rank's mean over its `steps` unpadded steps to the mean over all ranks' steps.

    A plain average of the ranks would favour the one with the most padding.
    """
    _collective(dist.all_reduce, total := steps.clone())

    def mean_over_ranks(mean: Tensor) -> Tensor:
        _collective(dist.all_reduce, weighted := mean * (steps / total.clamp(min=1)))
        return weighted

    return mean_over_ranks


def maximum(number: int) -> int:
    if count() == 1:
        return number
    _collective(dist.all_reduce, result := torch.tensor(number), dist.ReduceOp.MAX)
    return int(result)


def gather(value: Value) -> list[Value]:
    """Each rank's `value`, in order."""
    values = [value] * count()
    if count() > 1:
        _collective(dist.all_gather_object, values, value)
    return values


def broadcast(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            _collective(dist.broadcast, tensor.detach(), 0)


def _collective(function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except RuntimeError as error:
        if "out of memory" in str(error):  # on this rank, and reported like any other lack of memory
            raise
        cause = " ".join(str(error).split())[:MAX_CAUSE]  # NCCL gives its reason after the first line
        if re.search(PEER_IS_GONE, str(error), re.IGNORECASE):
            raise RankLost(
                f"Rank {index()} stops, because another rank has ended or cannot be reached: {cause}"
            ) from error
        raise RankLost(f"Rank {index()} could not exchange data with the other ranks: {cause}") from error
