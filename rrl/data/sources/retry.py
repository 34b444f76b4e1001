"""Asks a busy server again."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from rrl.core import print_note

BUSY, ATTEMPTS, LONGEST_WAIT = (429, 500, 502, 503, 504), 5, 120.0
Result = TypeVar("Result")


def response_of(error: BaseException | None) -> tuple[int | None, Any]:
    """The HTTP status and headers behind an error of urllib or of the hub's client."""
    if error is None:
        return None, {}
    response: Any = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    return (status, response.headers) if status else response_of(error.__cause__)


def with_retries(request: Callable[[], Result]) -> Result:
    for attempt in range(ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            status, headers = response_of(error)
            if status not in BUSY:
                raise
            if (wait := _seconds(headers.get("Retry-After", ""), 2.0**attempt)) > LONGEST_WAIT:
                print_note(f"The server is busy (HTTP {status}), and asks for a wait of {wait / 60:.0f} minutes.")
                raise
            print_note(f"The server is busy (HTTP {status}). Trying again in {wait:.0f} s.")
            time.sleep(wait)
    return request()


def _seconds(retry_after: str, default: float) -> float:
    with suppress(ValueError):
        seconds = (
            int(retry_after) if retry_after.isdigit() else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
        return max(0.0, seconds)
    return default
