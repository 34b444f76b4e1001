"""One job of a sweep, in its own process: it is started, resumed or found finished."""

import os
import signal
import sys
import threading
import traceback

from rrl.app.resume import resume
from rrl.app.start import start
from rrl.app.sweep.supervisor import Ticket
from rrl.errors import DivergedError, Interrupted, SimulatorCrashed, UserError, cause_of, say
from rrl.runtime.device import spread
from rrl.runtime.run_folder import RunFolder


def serve(encoded: str) -> int:
    threading.Thread(target=_stop_with_the_supervisor, daemon=True).start()
    return perform(Ticket.decoded(encoded))


def perform(ticket: Ticket) -> int:
    """The exit status."""
    folder = RunFolder(ticket.folder)
    with folder.locked(wait=True):  # the same job of an earlier attempt may still be saving
        try:
            if not is_done(ticket):
                _train(ticket, folder)
        except KeyboardInterrupt as stop:
            return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
        except Exception as error:
            ticket.fail(cause_of(error))
            expected = isinstance(error, UserError | DivergedError | SimulatorCrashed)
            say(f"error: {error}" if expected else traceback.format_exc())
            return 1
    return 0


def is_done(ticket: Ticket) -> bool:
    folder = RunFolder(ticket.folder)
    if folder.status() != "finished":
        return False
    return ticket.settings["eval"]["method"] != "fqe" or bool(folder.read_result().get("fqe"))


def _train(ticket: Ticket, folder: RunFolder) -> None:
    device = spread(ticket.settings["device"], ticket.slot)
    if folder.checkpoint.exists():
        resume(folder, {"device": device, "train.threads": ticket.settings["train"]["threads"]})
        return
    if not folder.policy.exists():  # an earlier attempt ended before it had learned anything
        for file in (folder.config, folder.metrics, folder.result):
            file.unlink(missing_ok=True)
    start(ticket.settings | {"device": device}, ticket.typed, folder)


def _stop_with_the_supervisor() -> None:
    """The pipe ends when the supervisor closes it, or dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
