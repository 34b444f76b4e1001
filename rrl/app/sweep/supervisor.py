"""What a launcher runs for each job: it starts the job's own process, and watches it. Imports no torch.

With a process of its own, a job may crash or run out of memory and take no other with it.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import DictConfig

from rrl.app.settings import Settings, to_yaml
from rrl.errors import say
from rrl.runtime.run_folder import RunFolder

POLL_SECONDS = 0.2
KILL_WAIT_SECONDS = 120  # well over the 30 that Slurm leaves between SIGTERM and SIGKILL by default
STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM)
# Ctrl-C, and the SIGUSR2 by which Slurm warns submitit, reach a job only as its supervisor's request to stop.
_START = """
import json, signal, sys
[signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN) for name in ("SIGINT", "SIGUSR2")]
sys.path[:], ticket = json.loads(sys.stdin.readline())
from rrl.app.sweep.job import serve
sys.exit(serve(ticket))
"""


@dataclass(frozen=True)
class Tether:
    """Ties jobs on this machine to their sweep, through locks that the system frees when a process dies."""

    folder: str
    pid: int
    slots: int = 1  # jobs at a time
    threads: int = 1  # for each

    def lock(self, name: object = "sweep") -> FileLock:
        return FileLock(Path(self.folder, f"{name}.lock"))

    def ask_to_stop(self) -> None:
        Path(self.folder, "stop").touch()

    def orphaned(self) -> bool:
        if os.getpid() != self.pid:
            with suppress(Timeout), self.lock().acquire(blocking=False):
                return True
        return False

    def cut(self) -> bool:
        return Path(self.folder, "stop").exists() or self.orphaned()

    @contextmanager
    def slot(self) -> Iterator[int | None]:
        """Waits for a free one; None if the sweep stops first."""
        with ExitStack() as stack:
            number, held = -1, False
            while not held and not self.cut():
                number = (number + 1) % self.slots
                with suppress(Timeout):
                    held = bool(stack.enter_context(self.lock(number).acquire(blocking=False)))
                if not held and number == self.slots - 1:
                    time.sleep(POLL_SECONDS)
            yield number if held else None


@dataclass(frozen=True)
class Ticket:
    """All that a job needs. It travels through the launcher as one argument."""

    folder: str
    settings: Settings
    typed: dict[str, Any]
    cwd: str
    slot: int = 0

    def encoded(self) -> str:
        return json.dumps(asdict(self)).encode().hex()  # so that no config ever interpolates it

    @classmethod
    def decoded(cls, text: str) -> "Ticket":
        return cls(**json.loads(bytes.fromhex(text)))

    def fail(self, cause: str) -> None:
        RunFolder(self.folder).mark_failed(cause, to_yaml(self.settings))


class Supervisor:
    """Hydra's task function. It has a tether where the jobs run on the sweep's own machine."""

    tether: Tether | None = None

    def __call__(self, config: DictConfig) -> None:
        ticket, tether = Ticket.decoded(config.ticket), self.tether
        if tether is None:
            # A scheduler's SIGTERM stops the job first. To return now would tell the sweep that it is over.
            while _run(ticket, None) in STOPPED:
                time.sleep(KILL_WAIT_SECONDS)
            return
        if os.getpid() != tether.pid:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # joblib kills every job as soon as one worker dies
        with tether.slot() as slot:
            if slot is not None:
                _run(replace(ticket, slot=slot), tether)
        if tether.orphaned():
            os._exit(1)  # a pool's worker would linger for minutes


def _run(ticket: Ticket, tether: Tether | None) -> int:
    folder = RunFolder(ticket.folder)
    folder.path.mkdir(parents=True, exist_ok=True)
    say(f"{folder.path.name}: started")
    with ExitStack() as stack:
        log = stack.enter_context(folder.log.open("a")) if tether and tether.slots > 1 else None
        process = subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=log or sys.__stderr__,
            stderr=log,
            cwd=ticket.cwd,
            env=os.environ | ({"OMP_NUM_THREADS": str(tether.threads)} if tether else {}),
            bufsize=0,
        )
        assert process.stdin
        # Leaving closes the pipe, upon which the job saves and ends, and waits for that. So does a requeue.
        with process, suppress(BrokenPipeError):
            process.stdin.write(json.dumps([list(map(str, sys.path)), ticket.encoded()]).encode() + b"\n")
            while process.poll() is None and not (tether and tether.cut()):
                time.sleep(POLL_SECONDS)
    status = process.returncode
    if status and status not in STOPPED and (status < 0 or folder.status() != "failed"):
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else None
        ticket.fail(f"The job's process {how or f'ended with status {status}'}.")
    with suppress(BrokenPipeError):
        say(f"{folder.path.name}: {'interrupted' if status in STOPPED else folder.status()}")
    return status
