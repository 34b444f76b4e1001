"""Turns a recording into plain calls on tensors that are allocated once."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tag, Tensor, UntypedStorage

from rrl.runtime.trace.record import Place, Recording, Step, leaves, map_leaves

# These read only the shape of their argument.
FACTORIES = ("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")


class Replay:
    def __init__(self, recording: Recording, result: Any) -> None:
        """`result` is what the recorded call returned, with a `Place` for each tensor."""
        kept = {place.storage for place in leaves(Place, result)}
        once, steps = _split_off_constants(_needed(recording.steps, kept))
        storages = _share_storages(steps, recording.sizes, kept.union(*map(_writes, once)))

        @cache
        def tensor(place: Place) -> Tensor:
            storage = place.storage
            if isinstance(storage, int):
                if storage not in storages:
                    storages[storage] = UntypedStorage(recording.sizes[storage])
                storage = storages[storage]
            return torch.empty(0, dtype=place.dtype).set_(storage, *place.layout)

        self.result, self.constant_steps = map_leaves(Place, tensor, result), len(once)
        self.unbound = [(it, map_leaves(Place, tensor, [it.args, it.kwargs, it.results])) for it in once + steps]
        self.calls: list[Callable[[], object]] = []

    @torch.inference_mode()
    def __call__(self) -> Any:
        for call in self.calls:
            call()
        if self.unbound:
            self.calls = [_run_and_bind(step, *tensors) for step, tensors in self.unbound][self.constant_steps :]
            self.unbound = []
        return self.result


def _name(step: Step) -> str:
    return str(step.operator.__name__).partition(".")[0]


def _reads(step: Step) -> set[Any]:
    is_factory = _name(step) in FACTORIES or "empty" in _name(step)
    return set() if is_factory else {place.storage for place in leaves(Place, [step.args, step.kwargs])}


def _writes(step: Step) -> set[Any]:
    return {place.storage for place in leaves(Place, [step.results, step.changes])}


def _is_random(step: Step) -> bool:
    return Tag.nondeterministic_seeded in getattr(step.operator, "tags", ())


def _needed(steps: list[Step], kept: set[Any]) -> list[Step]:
    """Those that lead to a result, change a lasting tensor, or advance the random generator."""
    live, found = set(kept), []
    for step in reversed(steps):
        is_used = any(it in live or not isinstance(it, int) for it in _writes(step))
        if (is_used or _is_random(step)) and "empty" not in _name(step):
            live |= _reads(step)
            found.append(step)
    return found[::-1]


def _split_off_constants(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """The steps whose results are the same in every call, and the others."""
    changed, constants = {place.storage for step in steps for place in step.changes}, set[Any]()
    once, always = list[Step](), list[Step]()
    for step in steps:
        if _reads(step) <= constants and not _writes(step) & changed and not _is_random(step):
            constants |= _writes(step)
            once.append(step)
        else:
            always.append(step)
    return once, always


def _share_storages(steps: list[Step], sizes: list[int], kept: set[Any]) -> dict[int, UntypedStorage]:
    """A result takes over the storage of one that is no longer needed, which is then likely to be in the cache."""
    used = [{it for it in _reads(step) | _writes(step) if isinstance(it, int)} - kept for step in steps]
    last = {number: at for at, numbers in enumerate(used) for number in numbers}
    shared, free = dict[int, UntypedStorage](), defaultdict[int, list[UntypedStorage]](list)
    for at, numbers in enumerate(used):
        for number in numbers:
            if number not in shared:
                shared[number] = free[sizes[number]].pop() if free[sizes[number]] else UntypedStorage(sizes[number])
        for number in numbers:
            if last[number] == at:
                free[sizes[number]].append(shared[number])
    return shared


def _run_and_bind(step: Step, args: list[Any], kwargs: dict[str, Any], results: list[Tensor]) -> Callable[[], object]:
    """Runs the step once, by the quickest call that accepts its arguments, and returns that call."""
    name = _name(step)
    call: Callable[[], object] | None = None
    if name in ("clone", "_to_copy"):
        call = partial(results[0].copy_, args[0])
    elif name in FACTORIES:
        call = partial(results[0].fill_, args[-1] if "full" in name else "ones" in name)
    elif name in ("sum", "mean") and len(args) == 1:
        call = partial(getattr(torch, name), *args, None, **kwargs, out=results[0])
    elif name in ("threshold_backward", "tanh_backward", "sigmoid_backward", "silu_backward"):
        call = partial(step.operator.overloadpacket.grad_input, *args, grad_input=results[0])
    elif name in ("select_backward", "slice_backward"):
        part = getattr(torch.ops.aten, name.removesuffix("_backward"))(results[0], *args[2:])
        call = partial(_zero_except, results[0], part, args[0])
    elif isinstance(function := getattr(torch, name, None), BuiltinFunctionType) and len(results) < 2:
        call = partial(function, *args, **kwargs, **({"out": results[0]} if results else {}))
    elif not results and hasattr(Tensor, name):
        call = partial(getattr(Tensor, name), *args, **kwargs)
    with suppress(TypeError):
        if call:
            call()
            return call
    call = partial(_run_and_copy, step, args, kwargs, results)
    call()
    return call


def _zero_except(whole: Tensor, part: Tensor, values: Tensor) -> None:
    whole.zero_()
    part.copy_(values)


def _run_and_copy(step: Step, args: list[Any], kwargs: dict[str, Any], results: list[Tensor]) -> None:
    torch.set_grad_enabled(step.grad_enabled)  # leaving the inference mode restores it
    found = step.operator(*args, **kwargs)
    for result, value in zip(results, [found] if isinstance(found, Tensor) else found or (), strict=False):
        if result is not None:
            result.copy_(value)
