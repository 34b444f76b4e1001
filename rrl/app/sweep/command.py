"""A whole sweep: which jobs are left to run, stopping them together, and the verdict."""

import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from rrl.app import settings
from rrl.app.sweep import arguments
from rrl.app.sweep.engine import Batch, Engine
from rrl.app.sweep.job import is_done
from rrl.app.sweep.plan import Plan
from rrl.app.sweep.supervisor import Tether, Ticket
from rrl.errors import Interrupted, JobsFailed, UserError, cause_of, pasteable, require, say
from rrl.report.groups import compare
from rrl.report.runs import read_run
from rrl.report.text import terminal
from rrl.runtime.device import usable_cores
from rrl.runtime.run_folder import RunFolder, dotted
from rrl.runtime.signals import Signals


def sweep(overrides: Sequence[str], config_dir: str | None) -> Path:
    parser = OverridesParser.create(config_loader=settings.config_loader(config_dir))
    own = [argument for argument in overrides if not arguments.is_hydras(argument)]
    hydras = [argument for argument in overrides if arguments.is_hydras(argument)]
    engine = Engine(settings.parse(arguments.split(own, parser)[0]), hydras, config_dir)
    fixed, swept = arguments.split([*engine.take_params(), *own], parser)
    if engine.searches:
        require(
            str(engine.hydra.sweeper.get("direction", "maximize")).endswith("maximize"),
            "A search maximises the return or the FQE value. Leave hydra.sweeper.direction out.",
        )
        require(swept, "A search needs a key to search, such as 'algo.critic_lr=tag(log, interval(1e-4, 1e-2))'.")
    else:
        arguments.require_a_grid(swept)
    common = settings.compose(settings.parse(fixed), config_dir)
    require(
        not engine.searches
        or dotted(common).get("eval.method") != "fqe"
        or "algo.gamma" not in [override.key_or_group for override in swept],
        "Values under different discounts cannot be compared, so a search by eval.method=fqe must fix algo.gamma.",
    )
    out = common.get("out") or engine.named_folder()
    folder = RunFolder(str(out)) if out else RunFolder.fresh("sweep")
    folder.require_unused()

    jobs = Jobs(engine, Plan(folder.path, fixed, config_dir, engine.searches))
    with tempfile.TemporaryDirectory(prefix="rrl-sweep-") as scratch:
        try:
            jobs.tether = Tether(scratch, os.getpid())
            engine.sweep([str(override.input_line) for override in swept], folder.path, jobs.run)
        except ValueError as error:  # Optuna cannot name a best trial where none has finished
            if isinstance(error, UserError) or not jobs.tickets or any(map(is_done, jobs.tickets.values())):
                raise
    _conclude(jobs, folder.path)
    return folder.path


class Jobs:
    tether: Tether

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.engine, self.plan = engine, plan
        self.tickets: dict[str, Ticket] = {}  # all so far, by folder

    def run(self, batch: Batch) -> list[float | None]:
        planned = [self.plan.ticket(picked) for picked in batch]
        mistakes = [mistake for _, mistake in planned if mistake]
        unlucky = self.engine.searches and len(set(map(str, mistakes))) > 1  # its next draws may be valid
        if not self.tickets and len(mistakes) == len(planned) and not unlucky:
            raise mistakes[0]  # it is in the command, not in a job
        fresh = {ticket.folder: (ticket, mistake) for ticket, mistake in planned if ticket.folder not in self.tickets}
        left = []
        for ticket, mistake in fresh.values():
            self.tickets[ticket.folder] = ticket
            if mistake and RunFolder(ticket.folder).status() != "finished":
                ticket.fail(cause_of(mistake))
            elif not is_done(ticket):
                left.append(ticket)
        finished = sum(is_done(ticket) for ticket, _ in fresh.values())
        say(f"{len(left)} of {len(batch)} jobs to run, {finished} already finished, in {self.plan.folder}")
        if left:
            self._launch(left)
        return [score(ticket) for ticket, _ in planned]

    def _launch(self, tickets: list[Ticket]) -> None:
        again = f"To go on, run the same command with {pasteable('out', self.plan.folder)}"
        signals = Signals(on_first=self.tether.ask_to_stop)
        with ExitStack() as stack:
            if workers := self.engine.local_workers():
                slots = min(workers, len(tickets))
                threads = min(usable_cores() // slots, int(os.environ.get("OMP_NUM_THREADS") or usable_cores()))
                self.engine.supervisor.tether = replace(self.tether, slots=slots, threads=max(1, threads))
                stack.enter_context(self.tether.lock())
                stack.enter_context(signals)
            try:
                losses = self.engine.launch(tickets)
            except KeyboardInterrupt as stop:
                still = "" if workers else " waiting; the jobs are still on the cluster"
                raise Interrupted(f"Stopped{still}. {again}", signal.SIGINT) from stop
            except Exception as error:
                if not signals.received:
                    raise UserError(f"The launcher failed: {cause_of(error)}.\n{again}") from error
        if signals.received:
            raise Interrupted(f"Stopped and saved. {again}", signals.received)
        for ticket, loss in zip(tickets, losses, strict=True):
            if loss and RunFolder(ticket.folder).status() not in ("finished", "failed"):
                ticket.fail(loss)


def score(ticket: Ticket) -> float | None:
    """What a search maximises."""
    if not is_done(ticket):
        return None
    result = RunFolder(ticket.folder).read_result()
    return result["fqe"]["value"] if result.get("fqe") else result["return_mean"]


def _conclude(jobs: Jobs, folder: Path) -> None:
    tickets = list(jobs.tickets.values())
    print(terminal(compare([read_run(Path(ticket.folder), folder) for ticket in tickets])))
    scores = {ticket.folder: value for ticket in tickets if (value := score(ticket)) is not None}
    if jobs.engine.searches and scores:
        print(f"best  {max(scores, key=scores.__getitem__)}")
    print(f"next  rrl report {pasteable('runs', folder)}")
    if unfinished := sum(not is_done(ticket) for ticket in tickets):
        raise JobsFailed(
            f"{unfinished} of {len(tickets)} jobs did not finish. The same command with {pasteable('out', folder)} "
            "tries those again."
        )
