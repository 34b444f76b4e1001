"""One job of a sweep, in its own process: it is started, resumed, or found to be finished."""

import gc
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module

import numpy as np

from rrl.commands.job.start import resume, start
from rrl.commands.sweep.supervisor import JobSpec
from rrl.config import dotted
from rrl.core import DivergedError, Interrupted, SimulatorCrashed, UserError, cause_of, print_note
from rrl.core.storage import open_to_append
from rrl.evaluation import METHODS
from rrl.registry import load_plugins
from rrl.runs import RunFolder
from rrl.runtime import device_for_slot

PRELOADED = ("matplotlib.figure", "matplotlib.backends.backend_agg", "minari", "h5py")  # what most jobs import later


def serve(statuses: int) -> int:
    """Forks a process for each job on standard input, and writes its exit status to the descriptor `statuses`.

    Nothing here may start CUDA or torch's threads, which do not survive a fork.
    """
    for module in PRELOADED:
        import_module(module)
    gc.freeze()  # so that a job's collector does not copy these pages
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler signals the job too, whose status must get through
    for line in sys.stdin:
        if not (child := os.fork()):
            return _run_forked(JobSpec.decode(line))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(BrokenPipeError):
            os.write(statuses, str(status).encode())
    return 0


def _run_forked(job: JobSpec) -> int:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    np.random.seed()  # a simulator that uses the global generator would otherwise repeat itself in every job
    if job.log_to_file:
        with open_to_append(RunFolder(job.folder).log) as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
    threading.Thread(target=_stop_with_the_supervisor, daemon=True).start()
    return run_in_this_process(job)


def run_in_this_process(job: JobSpec) -> int:
    """Returns the exit status."""
    folder = RunFolder(job.folder)
    with folder.locked(wait=True):  # the same job of an earlier attempt may still be saving
        try:
            if not is_done(job):
                _train(job, folder)
        except KeyboardInterrupt as stop:
            return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
        except Exception as error:
            job.fail(cause_of(error))
            expected = isinstance(error, UserError | DivergedError | SimulatorCrashed)
            print_note(f"error: {error}" if expected else traceback.format_exc())
            return 1
    return 0


def is_done(job: JobSpec) -> bool:
    """A run is `finished` before an evaluation that comes at its end, so that one must be there too."""
    if RunFolder(job.folder).status() != "finished":
        return False
    return METHODS[job.settings["eval"]["method"]].periodic or objective(job) is not None


def objective(job: JobSpec) -> float | None:
    """What a search maximises; None unless the job has finished."""
    folder, method = RunFolder(job.folder), dotted(job.settings).get("eval.method", "")
    return METHODS[method].objective(folder.read_result()) if folder.status() == "finished" else None


def _train(job: JobSpec, folder: RunFolder) -> None:
    load_plugins(job.settings["plugins"])
    device = device_for_slot(job.settings["device"], job.slot)
    if folder.checkpoint.exists():
        resume(folder, {"device": device, "train.threads": job.settings["train"]["threads"]})
        return
    if not folder.policy.exists():  # an earlier attempt ended before it had learned anything
        for file in (folder.config, folder.metrics, folder.result):
            file.unlink(missing_ok=True)
    start(job.settings | {"device": device}, job.typed, folder)


def _stop_with_the_supervisor() -> None:
    """The pipe ends when the supervisor closes it, or dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
