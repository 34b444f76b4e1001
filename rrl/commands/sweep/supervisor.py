"""Starts a job's process and watches it, so that a job may crash or run out of memory alone. Imports no torch."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from rrl.config import Settings
from rrl.core import how_process_ended, print_note
from rrl.core.storage import open_to_append
from rrl.runs import RunFolder

POLL_SECONDS = 0.1
KILL_WAIT_SECONDS = 120  # well over the 30 that Slurm leaves between SIGTERM and SIGKILL by default
STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM)
# The job ignores Ctrl-C, and the SIGUSR2 by which Slurm warns submitit. It stops when its supervisor tells it to.
_START = """
import json, signal, sys
[signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN) for name in ("SIGINT", "SIGUSR2")]
sys.path[:], job = json.loads(sys.stdin.readline())
from rrl.commands.sweep.job import serve
sys.exit(serve(job))
"""


@dataclass(frozen=True)
class JobSpec:
    """Everything that a job's process needs."""

    folder: str
    settings: Settings
    typed: dict[str, Any]
    cwd: str
    variables: dict[str, str] = field(default_factory=dict)  # added to its environment
    # The rest is set only for a job on the sweep's own machine.
    slot: int = 0  # which of the parallel workers runs it
    log_to_file: bool = False
    sweep_lock: str | None = None  # a file that the sweep keeps locked until it stops or dies

    def encode(self) -> str:
        return json.dumps(asdict(self)).encode().hex()  # so that no config ever interpolates it

    @classmethod
    def decode(cls, text: str) -> "JobSpec":
        return cls(**json.loads(bytes.fromhex(text)))

    def fail(self, cause: str) -> None:
        RunFolder(self.folder).mark_failed(cause, OmegaConf.to_yaml(self.settings))

    def sweep_has_stopped(self) -> bool:
        if self.sweep_lock:
            with suppress(Timeout), FileLock(self.sweep_lock).acquire(blocking=False):
                return True
        return False


class Supervisor:
    def __call__(self, job: JobSpec) -> None:
        # A scheduler's SIGTERM stops the job first. Returning then would tell the sweep that the job is over.
        while run_process(job) in STOPPED and not job.sweep_lock:
            time.sleep(KILL_WAIT_SECONDS)

    def run_from_config(self, config: Any) -> None:
        """The task function for a Hydra launcher, through which the job travels as one argument."""
        self(JobSpec.decode(config.job[0]))

    def checkpoint(self, job: JobSpec) -> Any:
        """submitit calls this on pre-emption or a timeout, to learn what to requeue."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


def run_process(job: JobSpec) -> int:
    """Returns the process's exit status."""
    folder = RunFolder(job.folder)
    folder.path.mkdir(parents=True, exist_ok=True)
    print_note(f"{folder.path.name}: started")
    command, variables = [sys.executable, "-c", _START], os.environ | job.variables
    with open_to_append(folder.log) if job.log_to_file else nullcontext() as log:
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log or sys.__stderr__, "stderr": log}
        process = subprocess.Popen(command, bufsize=0, cwd=job.cwd, env=variables, **streams)
        assert process.stdin
        # Leaving this block, also for a requeue, closes the pipe. The job then saves and exits, and the block waits.
        with process, suppress(BrokenPipeError):
            process.stdin.write(json.dumps([list(map(str, sys.path)), job.encode()]).encode() + b"\n")
            while process.poll() is None and not job.sweep_has_stopped():
                time.sleep(POLL_SECONDS)
    status = process.returncode
    if status and status not in STOPPED and (status < 0 or folder.status() != "failed"):
        job.fail(f"The job's process {how_process_ended(status)}.")
    with suppress(BrokenPipeError):
        print_note(f"{folder.path.name}: {'interrupted' if status in STOPPED else folder.status()}")
    return status
