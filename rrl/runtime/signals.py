"""Defers Ctrl-C and SIGTERM until the loop reaches a point where it can save."""

import signal
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from rrl.core.errors import IN_SIMULATOR
from rrl.runtime import ranks

PATIENCE_SECONDS = 5.0
_current: ContextVar["Signals | None"] = ContextVar("signals", default=None)


class StopRequested(BaseException):
    """Raised at a safe point after a signal has arrived. A simulator's `except Exception` must not swallow it."""


class Signals:
    """Inside this context, the first signal is only recorded. A second Ctrl-C stops at once."""

    def __init__(self, on_first: Callable[[], object] = lambda: None) -> None:
        self.on_first = on_first
        self.received, self._shared = 0, 0
        self._handlers: dict[int, Any] = {}
        self._left, self._overdue = threading.Event(), False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            self._handlers = {number: signal.signal(number, self._record) for number in (signal.SIGINT, signal.SIGTERM)}
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self._left.set()
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _record(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.received:
            self.on_first()
            threading.Thread(target=self._watch, daemon=True).start()
        elif self._overdue and IN_SIMULATOR.is_set():
            self._overdue = False
            raise StopRequested
        self.received = self.received if self._overdue else number

    def _watch(self) -> None:
        """A simulator that hangs never reaches a safe point, so a further signal interrupts it."""
        while not self._left.wait(PATIENCE_SECONDS):
            if IN_SIMULATOR.is_set():
                self._overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def share(self) -> int:
        self._shared = self._shared or ranks.maximum(self.received)
        self.received = self.received or self._shared
        return self._shared


def check_stop(all_ranks: bool = False) -> None:
    """Marks a safe point. It raises `StopRequested` if a signal has arrived inside the innermost `Signals`.

    With `all_ranks`, torchrun's ranks must all call it, and they all stop, whichever of them got the signal.
    """
    if (signals := _current.get()) and (signals.share() if all_ranks else signals.received):
        raise StopRequested
