"""Errors that end a command with a short message instead of a traceback."""


class UserError(ValueError):
    """A mistake in the user's input. The message names the cause and the remedy; exit status 2."""


class DivergedError(RuntimeError):
    """Training produced NaN or infinity; exit status 1."""


class SimulatorCrashed(RuntimeError):
    """A simulator's own process failed; exit status 1."""


class RankLost(RuntimeError):
    """Another of torchrun's processes has ended; exit status 1."""


class JobsFailed(RuntimeError):
    """A sweep has ended, and not all of its jobs finished; exit status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved; exit status 128 + the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def cause_of(error: BaseException) -> str:
    """The error's type and first line, which is how `result.json` records a failure."""
    return f"{type(error).__name__}: {first_line(error)}"
