"""A whole sweep: which jobs are left to run, launching them, and the summary at the end."""

import signal
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from rrl.commands.report.groups import group_runs
from rrl.commands.report.runs import read_run
from rrl.commands.report.text import terminal_table
from rrl.commands.sweep.job import is_done, objective
from rrl.commands.sweep.launchers import launch
from rrl.commands.sweep.plan import Planner, is_hydra_argument, require_grid, split_swept
from rrl.commands.sweep.supervisor import JobSpec, close_servers
from rrl.commands.sweep.sweepers import QUIET, configured_folder, is_search, run_sweeper, take_params
from rrl.config.arguments import parse
from rrl.config.compose import Composer
from rrl.core import Interrupted, JobsFailed, UserError, cause_of, print_note, require, shell_argument
from rrl.runs import RunFolder


def run_sweep(arguments: Sequence[str], composer: Composer) -> Path:
    own = [argument for argument in arguments if not is_hydra_argument(argument)]
    hydra_arguments = [*QUIET, *filter(is_hydra_argument, arguments)]
    config = composer.compose_hydra(parse(split_swept(own, composer)[0]), hydra_arguments)
    fixed, swept = split_swept([*take_params(config), *own], composer)
    if searches := is_search(config):
        if not str(config.hydra.sweeper.get("direction", "maximize")).endswith("maximize"):
            raise UserError("A search always maximises. Leave hydra.sweeper.direction out.")
        require(swept, "A search needs a key to search, such as 'algo.critic_lr=tag(log, interval(1e-4, 1e-2))'.")
    else:
        require_grid(swept)
    out = composer.compose(parse(fixed)).get("out") or configured_folder(config)
    folder = RunFolder(str(out)) if out else RunFolder.fresh("sweep")
    folder.require_unused()
    config.hydra.sweep.dir, config.hydra.sweep.subdir = str(folder.path).replace("${", r"\${"), "."
    OmegaConf.set_struct(config, False)

    sweep = Sweep(config, Planner(folder.path, fixed, composer, [it.key_or_group for it in swept if searches]))
    sweep.planner.require_comparable(swept if searches else [])
    try:
        run_sweeper(config, [str(override.input_line) for override in swept], folder.path, sweep.run_batch)
    except ValueError as error:  # Optuna cannot name a best trial if none has finished
        if isinstance(error, UserError) or not sweep.jobs or any(map(is_done, sweep.jobs.values())):
            raise
    finally:
        close_servers()
    sweep.conclude()
    return folder.path


class Sweep:
    def __init__(self, config: DictConfig, planner: Planner) -> None:
        self.config, self.planner, self.folder = config, planner, planner.folder
        self.jobs: dict[str, JobSpec] = {}  # all so far, by folder

    def run_batch(self, batch: Sequence[Sequence[str]]) -> list[float | None]:
        planned = [self.planner.plan(picked) for picked in batch]
        mistakes = [mistake for _, mistake in planned if mistake]
        may_recover = self.planner.searched and len(set(map(str, mistakes))) > 1  # a search's next draws may be valid
        if not self.jobs and len(mistakes) == len(planned) and not may_recover:
            raise mistakes[0]  # the mistake is in the command, and not in one job
        new = {job.folder: (job, mistake) for job, mistake in planned if job.folder not in self.jobs}
        left = []
        for job, mistake in new.values():
            self.jobs[job.folder] = job
            if mistake and RunFolder(job.folder).status() != "finished":
                job.fail(cause_of(mistake))
            elif not is_done(job):
                left.append(job)
        finished = sum(is_done(job) for job, _ in new.values())
        print_note(f"{len(left)} of {len(batch)} jobs to run, {finished} already finished, in {self.folder}")
        if left:
            self._launch(left)
        return [objective(job) for job, _ in planned]

    def _launch(self, jobs: list[JobSpec]) -> None:
        again = f"To go on, run the same command with {shell_argument('out', self.folder)}"
        try:
            errors = launch(self.config, jobs)
        except Interrupted as stop:
            raise Interrupted(f"{stop} {again}", stop.signal_number) from stop
        except KeyboardInterrupt as stop:
            raise Interrupted(f"Stopped waiting. Jobs on a cluster keep running. {again}", signal.SIGINT) from stop
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"The launcher failed: {cause_of(error)}.\n{again}") from error
        for job, cause in zip(jobs, errors, strict=True):
            if cause and RunFolder(job.folder).status() not in ("finished", "failed"):
                job.fail(cause)

    def conclude(self) -> None:
        print(terminal_table(group_runs([read_run(Path(folder), self.folder) for folder in self.jobs])))
        scores = {folder: score for folder, job in self.jobs.items() if (score := objective(job)) is not None}
        if self.planner.searched and scores:
            print(f"best  {max(scores, key=scores.__getitem__)}")
        print(f"next  rrl report {shell_argument('runs', self.folder)}")
        if unfinished := sum(not is_done(job) for job in self.jobs.values()):
            again = f"The same command with {shell_argument('out', self.folder)} tries those again."
            raise JobsFailed(f"{unfinished} of {len(self.jobs)} jobs did not finish. {again}")
