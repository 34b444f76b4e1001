"""Repeats a function's kernels without Python, autograd or allocations, as a CUDA graph does on a GPU.

docs/performance.md says when that applies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from rrl.data import Batch
from rrl.runtime.device import no_autocast
from rrl.runtime.trace.record import Recording, leaves, map_leaves
from rrl.runtime.trace.replay import Replay

PLAIN_CALLS = 10  # come first, so that the optimiser's state exists, and so that a very short run records nothing

Result = TypeVar("Result")
_allowed = ContextVar("tracing", default=True)


@contextmanager
def tracing(allowed: bool) -> Iterator[None]:
    """If not `allowed`, whatever is made `Traced` in here is simply called."""
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


class Traced(Generic[Result]):
    """Calls `function`, which must work on CPU tensors, and keep all its state in tensors that it changes in place.

    Two calls in a row are recorded. If they are the same, later calls with the same shapes replay them. That rules out
    `.item()` and counters, but not `.tolist()`, `.numpy()` or something that happens only every so many calls.
    The tensors that a replay returns are overwritten by the next one.
    """

    def __init__(self, function: Callable[..., Result], enabled: bool = True) -> None:
        self.function, self.enabled, self.calls = function, enabled and _allowed.get(), 0
        self.inputs: list[Any] = []
        self.first: Any = None
        self.replay: Replay | None = None

    def __call__(self, *arguments: Tensor | Batch) -> Result:
        self.calls += 1
        if not self.enabled or self.calls <= PLAIN_CALLS or not self._take(arguments):
            return self.function(*arguments)
        if self.replay:
            with no_autocast(torch.device("cpu")):  # the recording has the casts
                return cast(Result, self.replay())
        with Recording() as recording:
            result = self.function(*self.inputs)
        seen = recording.steps, map_leaves(Tensor, recording.place, result)
        if recording.can_replay and seen == self.first:
            self.replay = Replay(recording, seen[1])
        self.enabled = recording.can_replay and (self.first is None or self.replay is not None)
        self.first = None if self.first else seen
        return result

    def _take(self, arguments: tuple[Tensor | Batch, ...]) -> bool:
        """Copies the `arguments` to the tensors that the recording reads. False if their shapes or types differ."""
        if not self.inputs:
            self.inputs = [Batch.combine(Tensor.clone, it) if isinstance(it, Batch) else it.clone() for it in arguments]
        pairs = list(zip(_tensors(self.inputs), _tensors(arguments), strict=True))
        if any((own.shape, own.dtype) != (given.shape, given.dtype) for own, given in pairs):
            return False
        for own, given in pairs:
            own.copy_(given)
        return True


def _tensors(arguments: Any) -> list[Tensor]:
    return leaves(Tensor, [vars(it) if isinstance(it, Batch) else it for it in arguments])
