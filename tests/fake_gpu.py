"""A stand-in for a GPU, which computes on the CPU and is stricter than a real one.

Its tensors report the `meta` device and hold real values. An operation that mixes them with CPU tensors fails, and each
read of a value by the host is recorded.
"""

import traceback
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, aten = torch.device("meta"), torch.ops.aten
# The host needs a value to know these results, or their sizes.
READS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "bincount"}
READS |= {"unique_dim", "allclose", "histc"}


class MixedDevices(AssertionError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} ran outside FakeGPU")

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        made = self.detach().clone()
        return torch.nn.Parameter(made, self.requires_grad) if isinstance(self, torch.nn.Parameter) else made

    def tolist(self):
        return self.cpu().tolist()

    is_meta = False


class _Constants(TorchFunctionMode):
    """torch drops the values of a list that is sent straight to the meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnDevice):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(it, dtype=torch.long).to(DEVICE) if isinstance(it, list) else it for it in parts)
            value = [it if isinstance(it, torch.Tensor) else args[0].new_full((), it) for it in args[2:]]
            args = (args[0], index, *value)
        return function(*args, **kwargs)


class FakeGPU(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.operations, self._stack = Counter(), 0, ExitStack()

    def __enter__(self):
        def enter(mode):  # a tensor subclass cannot make views in inference mode
            mode.stand_in = torch.no_grad()
            mode.stand_in.__enter__()

        methods = {"__enter__": enter, "__exit__": lambda mode, *error: mode.stand_in.__exit__(*error)}
        self._stack.enter_context(mock.patch.multiple(torch.inference_mode, **methods))
        self._stack.enter_context(_Constants())
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stack.close()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        has_ours, target = any(isinstance(it, OnDevice) for it in tensors), kwargs.get("device")
        if not has_ours and target != DEVICE:
            return function(*args, **kwargs)
        self.operations += 1
        stays = isinstance(args[0], OnDevice) if name == "copy_" else target in (None, DEVICE)
        # As on a GPU, a CPU scalar may be an operand. A CPU index is legal there too, but is copied at every use.
        foreign = [
            it for it in tensors if not isinstance(it, OnDevice) and (it.ndim or (it is args[0] and name[-1] == "_"))
        ]
        if foreign and name not in ("copy_", "_to_copy"):
            raise MixedDevices(f"{function} has a CPU tensor of shape {list(foreign[0].shape)}")
        is_masked = name in ("index", "index_put_") and any(it is not None and it.dtype == torch.bool for it in args[1])
        is_masked |= name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in READS or is_masked or (not stays and name in ("copy_", "_to_copy")):
            places = [
                it for it in traceback.extract_stack() if "site-packages" not in it.filename and it.filename != __file__
            ]
            self.reads[f"{places[-1].filename}:{places[-1].lineno}"] += 1
        plain_args, plain_kwargs = tree_map(lambda it: it.held if isinstance(it, OnDevice) else it, (args, kwargs))
        result = function(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if target else {}))
        if not stays:
            return result
        result = tree_map(lambda it: OnDevice(it) if isinstance(it, torch.Tensor) else it, result)
        return return_and_correct_aliasing(function, args, kwargs, result) if has_ours else result
