"""Records the kernels that a function runs, with its backward pass, as a flat list of steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tag, Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode  # as "Extending PyTorch" documents it


@dataclass(frozen=True)
class Place:
    """Where a tensor lies. The `storage` of an intermediate result is its number, so that recordings can be equal."""

    storage: UntypedStorage | int
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]  # the offset, the shape and the strides


@dataclass(frozen=True)
class Step:
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Place | None]  # new tensors
    changes: list[Place]  # arguments that it changes in place
    grad_enabled: bool  # oneDNN's LSTM keeps its gates only if this is set


def map_leaves(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [map_leaves(kind, function, part) for part in value]
    if isinstance(value, dict):
        return {name: map_leaves(kind, function, part) for name, part in value.items()}
    return function(value) if isinstance(value, kind) else value


def leaves(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(kind, found.append, value)
    return found


class Recording(TorchDispatchMode):
    """Views are not steps, since each `Place` describes its own."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.numbers = WeakKeyDictionary[UntypedStorage, int]()  # of the intermediate results
        self.sizes: list[int] = []  # in bytes, by number
        self.can_replay = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports torch's compiler, which takes a second

    def place(self, tensor: Tensor) -> Place:
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return Place(self.numbers.get(storage := tensor.untyped_storage(), storage), tensor.dtype, layout)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        if self.can_replay:
            self._add(operator, args, kwargs, result)
        return result

    def _add(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs = leaves(Tensor, [args, kwargs])
        if operator is torch.ops.aten.lift_fresh.default:  # a literal, as in `x[0] = 1` or `torch.tensor([1, 2])`
            operator, args, kwargs, inputs = torch.tensor, [result.tolist()], {"dtype": result.dtype}, []
        elif Tag.inplace_view in operator.tags:
            return
        elif _depends_on_values(operator, args) or torch.is_inference_mode_enabled():
            self.can_replay = False
        self.can_replay &= "batch_norm" not in operator.__name__  # it changes its statistics without declaring that
        changes = [] if operator is torch.tensor else _changed(operator, args, kwargs)
        given = {tensor.untyped_storage() for tensor in inputs}
        results = result if isinstance(result, list | tuple) else [result]
        new = {it.untyped_storage() for it in leaves(Tensor, results)} - given
        for tensor in leaves(Tensor, results):
            if (storage := tensor.untyped_storage()) in new:
                self.numbers[storage] = len(self.sizes)
                self.sizes.append(storage.nbytes())
        if new or changes:
            parts = [args, kwargs, results if new else [], changes, torch.is_grad_enabled()]
            self.steps.append(Step(operator, *map_leaves(Tensor, self.place, parts)))


def _changed(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    declared = operator._schema.arguments
    values = dict(zip((it.name for it in declared), args, strict=False)) | kwargs
    return leaves(Tensor, [values.get(it.name) for it in declared if it.alias_info and it.alias_info.is_write])


def _depends_on_values(operator: Any, args: Any) -> bool:
    """Whether Python learns of a tensor's values, directly or through a result's shape."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in leaves(Tensor, args[1]))
    return Tag.data_dependent_output in operator.tags or Tag.dynamic_output_shape in operator.tags
