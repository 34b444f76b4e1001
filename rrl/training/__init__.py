"""The training loop, what feeds and evaluates it, and where it runs: devices, precision, signals and ranks."""

from rrl.training.device import (
    compute_context,
    default_threads,
    device_for_slot,
    gpu_slots,
    pick_device,
    seeded,
    usable_cores,
)
from rrl.training.evaluator import Evaluator, Method
from rrl.training.loop import Loop
from rrl.training.signals import Signals
from rrl.training.sources import make_source
from rrl.training.task import Task
from rrl.training.updater import pick_precision, require_gpu_for, to_device
