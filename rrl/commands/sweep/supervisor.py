"""Starts a job's process and watches it, so that a job may crash or run out of memory alone. Imports no torch."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from rrl.config import Settings
from rrl.core import how_process_ended, print_note
from rrl.runs import RunFolder

POLL_SECONDS = 0.1
KILL_WAIT_SECONDS = 120  # well over the 30 that Slurm leaves between SIGTERM and SIGKILL by default
STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM)
# The job ignores Ctrl-C, and the SIGUSR2 by which Slurm warns submitit. It stops when its supervisor tells it to.
_START = """
import json, signal, sys
[signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN) for name in ("SIGINT", "SIGUSR2")]
sys.path[:] = json.loads(sys.stdin.readline())
from rrl.commands.sweep.job import serve
sys.exit(serve(int(sys.argv[1])))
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


class JobServer:
    """A process that imports torch once, and forks a new one for each job in turn."""

    def __init__(self, cwd: str, variables: dict[str, str]) -> None:
        self.statuses, writer = os.pipe()
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": sys.__stderr__, "pass_fds": [writer]}
        command = [sys.executable, "-c", _START, str(writer)]
        self.process = subprocess.Popen(command, bufsize=0, cwd=cwd, env=variables, **streams)
        os.close(writer)
        self._send(json.dumps(list(map(str, sys.path))))

    def _send(self, line: str) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(line.encode() + b"\n")

    def run(self, job: JobSpec) -> int:
        """Returns the exit status of the job's process, or the server's own if that has died."""
        self._send(job.encode())
        while not select.select([self.statuses], [], [], POLL_SECONDS)[0]:
            if job.sweep_has_stopped():
                self.stop()
        return int(status) if (status := os.read(self.statuses, 16)) else self.process.wait()

    def stop(self) -> None:
        """Closes the pipe, at which a running job saves and exits, and waits for that."""
        with self.process:
            pass

    def close(self) -> None:
        self.stop()
        os.close(self.statuses)


_idle_servers = defaultdict[str, list[JobServer]](list)  # by the working folder and the environment


def close_servers() -> None:
    for servers in list(_idle_servers.values()):
        with suppress(IndexError):
            while True:
                servers.pop().close()


def _run_on_a_server(job: JobSpec) -> int:
    variables = os.environ | job.variables
    idle = _idle_servers[json.dumps([job.cwd, variables], sort_keys=True)]
    try:
        server = idle.pop()  # in one step, since the workers are threads
    except IndexError:
        server = JobServer(job.cwd, variables)
    try:
        status = server.run(job)
    except BaseException:  # such as a requeue
        server.close()
        raise
    if job.sweep_lock and server.process.poll() is None:
        idle.append(server)
    else:
        server.close()
    return status


def run_process(job: JobSpec) -> int:
    """Returns the process's exit status."""
    folder = RunFolder(job.folder)
    folder.path.mkdir(parents=True, exist_ok=True)
    print_note(f"{folder.path.name}: started")
    status = _run_on_a_server(job)
    if status and status not in STOPPED and (status < 0 or folder.status() != "failed"):
        job.fail(f"The job's process {how_process_ended(status)}.")
    with suppress(BrokenPipeError):
        print_note(f"{folder.path.name}: {'interrupted' if status in STOPPED else folder.status()}")
    return status
