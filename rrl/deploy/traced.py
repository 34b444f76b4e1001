"""Replays a policy's step without Python's overhead, once it has been called often with one batch shape."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rrl.core.observations import named_parts
from rrl.data import Carry, Frames
from rrl.runtime.trace import Traced

PLAIN_STEPS = 200  # recording costs about as much as this many steps save


class TracedStep(threading.local):
    """Each thread has its own recording, since a replay works in fixed buffers."""

    def __init__(self) -> None:
        self.shape, self.calls = None, 0
        self.traced: Traced[Carry] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedStep, ()

    def __call__(
        self, step: Callable[[Frames, Carry, Tensor], Carry], observation: Frames, carry: Carry, first: Tensor
    ) -> Carry:
        """The result of `step`, which must do the same in every call."""
        if first.shape != self.shape:
            self.shape, self.calls, self.traced = first.shape, 0, None  # type: ignore[assignment]
        self.calls += 1
        if self.calls <= PLAIN_STEPS:
            return step(observation, carry, first)
        parts, names = named_parts(observation), sorted(carry)
        if not self.traced:
            part_names = list(parts)

            def flat_step(first: Tensor, *tensors: Tensor) -> Carry:
                given = dict(zip(part_names, tensors, strict=False))
                return step(given.get("", given), dict(zip(names, tensors[len(given) :], strict=True)), first)

            self.traced = Traced(flat_step)
        after = self.traced(first, *parts.values(), *map(carry.__getitem__, names))
        return {name: part.clone() for name, part in after.items()}  # the next replay overwrites them
