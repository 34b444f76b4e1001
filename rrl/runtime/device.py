"""Where a run computes: the device, the CPU threads, and the random generators that go with them."""

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rrl.config.sizes import count_by_size
from rrl.core import UserError, print_note, require
from rrl.runtime import ranks
from rrl.runtime.seeding import seeded

CUDA_12_WHEELS = "https://download.pytorch.org/whl/cu126"  # they run on every driver for CUDA 12
JOB_BYTES = 1_500_000_000  # on a GPU, besides the data: a CUDA context, the libraries' kernels and workspaces, a batch


def pick_device(name: str) -> torch.device:
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", name)
    require(match, f"device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    count, fault = (0, None) if name == "cpu" else _find_gpus()
    if fault:
        require(name == "auto", f"device={name} cannot be used: {fault}")
        print_note(f"This runs on the CPU, because {fault}")
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if ranks.count() > 1:
        require(":" not in name, f"device={name} would put all ranks on one GPU. Use device=cuda: each takes its own.")
        index = int(os.environ.get("LOCAL_RANK", 0))
        require(index < count, f"Rank {index} has no GPU: this machine has {count}. Start fewer, or use device=cpu.")
        torch.cuda.set_device(index)  # NCCL sends through the current device
    else:
        index = int((match and match[1]) or 0)
    found = f"only cuda:0 to cuda:{count - 1}" if count else f"no GPU that torch {torch.__version__} can use"
    require(index < count, f"device={name} is absent: this machine has {found}. Use device=cpu or device=auto.")
    if _has_kernels(index):
        return torch.device("cuda", index)
    problem = f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)}"
    if name != "auto":
        raise UserError(f"device={name} cannot be used: {problem}. Install a torch that has, or use device=cpu.")
    print_note(f"This runs on the CPU, because {problem}.")
    return torch.device("cpu")


def _find_gpus() -> tuple[int, str | None]:
    """How many GPUs torch can use, and why CUDA failed to start if it did. Torch tells that only in a warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return torch.cuda.device_count(), None
    if not caught:
        return 0, None
    warning = " ".join(str(caught[0].message).split())
    if not (driver := re.search(r"driver .* too old \(found version (\d+)\)", warning)):
        return 0, f"CUDA failed to start ({warning})."
    supported = int(driver[1]) // 1000, int(driver[1]) % 1000 // 10
    problem = "the NVIDIA driver supports CUDA {}.{}".format(*supported)
    problem += f", and torch {torch.__version__} was built for CUDA {torch.version.cuda}. Update the driver"
    if supported[0] < 12:
        return 0, f"{problem}: no torch that rrl supports was built for one so old."
    return 0, f"{problem}, or run: pip install --force-reinstall torch --index-url {CUDA_12_WHEELS}"


def _has_kernels(index: int) -> bool:
    """A binary serves later GPUs of its own generation, and PTX (`compute_`) serves every later GPU."""
    gpu = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none for ROCm
    return not built or any(
        (int(major), int(minor)) <= gpu and (kind == "compute" or int(major) == gpu[0]) for kind, major, minor in built
    )


def device_for_slot(name: str, slot: int) -> str:
    """The device for the job in a sweep's `slot`: GPUs are assigned round-robin, unless `name` picks one."""
    count = _find_gpus()[0] if name in ("auto", "cuda") else 0
    return f"cuda:{slot % count}" if count and _has_kernels(slot % count) else name


def gpu_slots(name: str, data_bytes: int) -> int | None:
    """How many jobs on `device=name` fit in the GPUs' free memory at once, or None if they run on the CPU."""
    if name == "cpu":
        return None
    used = [gpu for gpu in range(_find_gpus()[0]) if name in ("auto", "cuda", f"cuda:{gpu}") and _has_kernels(gpu)]
    if not used:
        return None
    least_free = min(torch.cuda.mem_get_info(gpu)[0] for gpu in used)  # each GPU gets the same number of jobs
    return len(used) * max(1, least_free // (JOB_BYTES + data_bytes))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(task_size: int) -> int:
    """More threads than free cores are far slower than one thread, so use half the cores, or all of Slurm's grant."""
    share = int(os.environ.get("SLURM_CPUS_PER_TASK") or usable_cores() // 2)
    return max(1, min(count_by_size(task_size, 1, 1, 4), share, torch.get_num_threads()))


def keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and page faults then take a third of an update."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # the most that it accepts
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)


def no_autocast(device: torch.device) -> AbstractContextManager:
    """Turns autocast off, wherever it could be on."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if casting else nullcontext()


@contextmanager
def true_float32() -> Iterator[None]:
    """By default cuDNN rounds the inputs of recurrent layers and convolutions to TF32, with a mantissa of 10 bits."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # torch refuses to read this flag if only the two settings that it covers were changed
    try:
        yield
    finally:
        cudnn.allow_tf32 = before == ("tf32", "tf32")
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextmanager
def compute_context(device: torch.device, threads: int, seed: int) -> Iterator[None]:
    """Set torch's threads, seeds and precision for a run, and restore the caller's afterwards."""
    keep_freed_memory()
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        # Pinned memory and streams belong to the current GPU, which would otherwise be the first.
        with (
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            seeded(device, seed),
            true_float32(),
        ):
            yield
    finally:
        torch.set_num_threads(before)


def rng_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    return state | {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def restore_rng(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
