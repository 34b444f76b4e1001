"""Hydra's sweepers and launchers, set up so that they pick and place jobs, and leave the rest to rrl."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from rrl.app import settings
from rrl.app.sweep.supervisor import Supervisor, Ticket
from rrl.errors import cause_of, require
from rrl.runtime.device import usable_cores

# A job's folder and output are rrl's own business, and so is the logging of a program that calls rrl.train.
UNSEEN = ["hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null", "hydra.job.chdir=false"]

Batch = Sequence[Sequence[str]]


class Engine:
    def __init__(self, values: dict[str, Any], overrides: list[str], config_dir: str | None) -> None:
        """`values` may pick config files that set `hydra.*` keys, and `overrides` are Hydra's own."""
        self.config = settings.compose_hydra(values, [*UNSEEN, "hydra.job.name=rrl", *overrides], config_dir)
        self.hydra = self.config.hydra
        self.searches = "BasicSweeper" not in self.hydra.sweeper._target_
        self.placer = self.hydra.launcher._target_.split(".")[-1]
        self.supervisor, self.loader = Supervisor(), _TicketLoader(config_dir)

    def take_params(self) -> list[str]:
        """The arguments that a config file has under `hydra.sweeper.params`."""
        with settings.explained():
            params = cast(dict, OmegaConf.to_container(OmegaConf.create(self.hydra.sweeper.get("params") or {})))
        if params:
            self.hydra.sweeper.params = None
        return [f"{key}={it if isinstance(it, str) else settings.to_override(it)}" for key, it in params.items()]

    def named_folder(self) -> str | None:
        if cast(dict, OmegaConf.to_container(self.hydra.sweep))["dir"].startswith("multirun/${now"):
            return None
        with settings.explained():
            return str(self.hydra.sweep.dir)

    def local_workers(self) -> int | None:
        """How many jobs run at once on this machine; None if they run elsewhere."""
        launcher = self.hydra.launcher
        if self.placer == "JoblibLauncher":
            require(launcher.n_jobs, "hydra.launcher.n_jobs must not be 0.")
            return int(launcher.n_jobs if launcher.n_jobs > 0 else max(1, usable_cores() + 1 + launcher.n_jobs))
        if self.placer == "LocalLauncher":  # which starts them all
            return max(1, usable_cores() // (launcher.cpus_per_task or 1))
        return 1 if self.placer == "BasicLauncher" else None

    def sweep(self, swept: list[str], folder: Path, run: Callable[[Batch], list[float | None]]) -> None:
        """`run` takes each batch of picked values, and gives each job's score, or None if it has none."""
        self.hydra.sweep.dir, self.hydra.sweep.subdir = str(folder).replace("${", r"\${"), "."
        context = HydraContext(config_loader=cast(Any, self.loader), callbacks=Callbacks(self.config))
        with ExitStack() as stack:
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)  # the plugins would remark on each job that has no score
            with settings.explained():
                self._continue_stored_study(again=folder.exists())
                sweeper: Any = Plugins.instance().instantiate_sweeper(
                    hydra_context=context, task_function=self.supervisor, config=self.config
                )
            inner = getattr(sweeper, "sweeper", sweeper)  # the plugins are shells around their implementation
            self.launcher, inner.launcher = inner.launcher, _Relay(run)
            sweeper.sweep(swept)

    def launch(self, tickets: list[Ticket]) -> list[str | None]:
        """Run them, and return for each what went wrong in the launcher itself, if anything."""
        with ExitStack() as stack:
            if self.placer == "JoblibLauncher" and self.supervisor.tether:
                # Left to itself, joblib hands several jobs to one worker while another idles.
                self.launcher.joblib |= {"n_jobs": self.supervisor.tether.slots, "batch_size": 1}
                stack.callback(_end_joblib_workers)
            if "submitit" in self.hydra.launcher._target_:
                stack.enter_context(_outlasting_lost_jobs())
            returns = self.launcher.launch([[ticket.encoded()] for ticket in tickets], initial_job_idx=0)
        return [cause_of(it._return_value) if it.status == JobStatus.FAILED else None for it in returns]

    def _continue_stored_study(self, again: bool) -> None:
        """Without a storage there is nothing to do: the seeded sampler picks the same trials again."""
        options = self.hydra.sweeper
        if "optuna" not in options._target_ or not isinstance(options.storage, str):
            return
        import optuna

        if options.study_name not in [it.study_name for it in optuna.get_all_study_summaries(options.storage)]:
            return
        study = optuna.load_study(study_name=options.study_name, storage=options.storage)
        for trial in study.get_trials(states=(optuna.trial.TrialState.RUNNING,)) if again else []:
            study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
            with warnings.catch_warnings(action="ignore"):  # that this is experimental
                study.enqueue_trial(trial.params)
        if options.sampler.get("seed") is not None:  # or it would draw the stored trials once more
            options.sampler.seed += len(study.trials)


class _TicketLoader:
    """Stands in for Hydra's config loader, so that a launcher hands a job's ticket to the supervisor."""

    def __init__(self, config_dir: str | None) -> None:
        self.get_group_options = settings.config_loader(config_dir).get_group_options  # for glob()

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        with open_dict(config):
            config.ticket = next((it for it in sweep_overrides if "=" not in it), None)
        return config


class _Relay:
    """Stands in for a sweeper's launcher. No job ever raises, so none ends the sweep."""

    def __init__(self, run: Callable[[Batch], list[float | None]]) -> None:
        self.run = run

    def launch(self, batch: Batch, initial_job_idx: int) -> list[JobReturn]:
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=score) for score in self.run(batch)]


def _end_joblib_workers() -> None:
    """Idle ones would keep this sweep's environment for the next."""
    from joblib.externals.loky import reusable_executor

    if reusable_executor._executor:
        reusable_executor._executor.shutdown()


@contextmanager
def _outlasting_lost_jobs() -> Iterator[None]:
    """submitit's launcher raises at the first job that is cancelled or loses its node, and forgets the others."""
    from submitit import Job

    original = Job.results

    def results(job: Any) -> Any:
        try:
            return original(job)
        except Exception as error:
            return [JobReturn(status=JobStatus.FAILED, _return_value=error)]

    cast(Any, Job).results = results
    try:
        yield
    finally:
        cast(Any, Job).results = original
