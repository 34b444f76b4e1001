"""Defers Ctrl-C and SIGTERM until the loop reaches a point where it can save."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from rrl.envs.workers import IN_SIMULATOR
from rrl.training import ranks

PATIENCE_SECONDS = 5.0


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
        return self

    def __exit__(self, *exception: object) -> None:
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

    def check(self) -> None:
        if self.received:
            raise StopRequested

    def check_all_ranks(self) -> None:
        """Under torchrun, all ranks stop at the same update, whichever of them got the signal."""
        if self.share():
            raise StopRequested

    def share(self) -> int:
        self._shared = self._shared or ranks.maximum(self.received)
        self.received = self.received or self._shared
        return self._shared
