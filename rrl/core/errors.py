"""Errors that end a command with a short message instead of a traceback."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

IN_SIMULATOR = threading.Event()  # set while this process waits for a simulator, which a signal may then interrupt


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the remedy; exit status 2."""


class DivergedError(RuntimeError):
    """Training produced NaN or infinity; exit status 1."""


class SimulatorCrashed(RuntimeError):
    """A simulator exited, or its worker process failed; exit status 1."""


class RankLost(RuntimeError):
    """Another process of the same torchrun job has exited; exit status 1."""


class JobsFailed(RuntimeError):
    """A sweep has ended, and not all of its jobs finished; exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved; exit status 128 + the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def exit_is_a_crash() -> Iterator[None]:
    """A simulator that calls `sys.exit(0)` must not end the command as if it had succeeded."""
    try:
        yield
    except SystemExit as error:
        raise SimulatorCrashed(f"A simulator or a plug-in called sys.exit({error.code!r}).") from error


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
