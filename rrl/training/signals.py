"""Defers Ctrl-C and SIGTERM until the loop reaches a point where it can save."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from rrl.training import ranks


class StopRequested(Exception):
    """Raised at a safe point after a signal has arrived."""


class Signals:
    """Inside this context, the first signal is only recorded. A second Ctrl-C stops at once."""

    def __init__(self, on_first: Callable[[], object] = lambda: None) -> None:
        self.on_first = on_first
        self.received, self._shared = 0, 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            self._handlers = {number: signal.signal(number, self._record) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _record(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.received:
            self.on_first()
        self.received = number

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
