"""Where and how a computation runs: devices, ranks, signals, seeding, the optimiser's kernel and the tracer."""

from rrl.runtime.device import compute_context, default_threads, device_for_slot, gpu_slots, pick_device, usable_cores
from rrl.runtime.seeding import reseed, seeded
from rrl.runtime.signals import Signals, check_stop
