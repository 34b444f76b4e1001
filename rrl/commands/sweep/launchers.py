"""Places a batch of jobs as `hydra/launcher` says: on this machine, on Slurm, or through another Hydra launcher."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

from filelock import FileLock
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from rrl.commands.sweep.supervisor import JobSpec, Supervisor
from rrl.commands.sweep.sweepers import hydra_context
from rrl.core import Interrupted, cause_of, print_note, require
from rrl.data.sources import stored_bytes
from rrl.runtime import Signals, gpu_slots, usable_cores

SERIAL = "BasicLauncher"
SUBMITIT_SHARED = "timeout_min cpus_per_task gpus_per_node tasks_per_node mem_gb nodes name stderr_to_stdout"


def launch(config: DictConfig, jobs: list[JobSpec]) -> list[str | None]:
    """Runs the jobs. For each, returns what went wrong in the launcher itself, if anything."""
    options = cast(dict, OmegaConf.to_container(config.hydra.launcher, resolve=True))
    kind = options.pop("_target_").split(".")[-1]
    variables = {name: str(value) for name, value in config.hydra.job.env_set.items()}
    jobs = [replace(job, variables=variables) for job in jobs]
    if kind == SERIAL:
        return _run_locally(jobs, 1, Supervisor())
    if kind == "JoblibLauncher":
        count = options["n_jobs"]
        require(count, "hydra.launcher.n_jobs must not be 0.")
        return _run_locally(jobs, count if count > 0 else _that_fit(jobs, usable_cores() + 1 + count), Supervisor())
    if kind == "LocalLauncher":
        workers = _that_fit(jobs, usable_cores() // (options["cpus_per_task"] or 1))
        return _run_locally(jobs, workers, lambda job: _wait_for(_executor("local", options).submit(Supervisor(), job)))
    if kind == "SlurmLauncher":
        return [_wait_for(submitted) for submitted in _executor("slurm", options).map_array(Supervisor(), jobs)]
    launcher = Plugins.instance().instantiate_launcher(hydra_context(), Supervisor().run_from_config, config)
    launcher.launch([[job.encode()] for job in jobs], initial_job_idx=0)
    return [None] * len(jobs)


def _that_fit(jobs: list[JobSpec], workers: int) -> int:
    """At most `workers`, and no more than the GPUs' memory holds, if the jobs use GPUs."""
    if not jobs:
        return workers
    names = {job.settings["env"]["dataset"] for job in jobs if not job.settings["train"]["stream"]} - {None}
    slots = gpu_slots(jobs[0].settings["device"], max(map(stored_bytes, names), default=0))
    if slots and slots < min(workers, len(jobs)):
        print_note(f"The GPUs' free memory holds {slots} jobs at a time. hydra.launcher.n_jobs sets another number.")
    return min(workers, slots or workers)


def _run_locally(jobs: list[JobSpec], workers: int, run: Callable[[JobSpec], str | None]) -> list[str | None]:
    """A job has its own process, so a worker is only a thread that waits for it."""
    workers, slots = max(1, min(workers, len(jobs))), SimpleQueue[int]()
    threads = max(1, min(usable_cores() // workers, int(os.environ.get("OMP_NUM_THREADS") or usable_cores())))
    for slot in range(workers):
        slots.put(slot)

    def run_in_slot(job: JobSpec) -> str | None:
        variables = {"OMP_NUM_THREADS": str(threads)} | job.variables
        job = replace(job, slot=slots.get(), variables=variables, log_to_file=workers > 1, sweep_lock=lock.lock_file)
        try:
            return None if signals.received else run(job)
        finally:
            slots.put(job.slot)

    scratch = tempfile.TemporaryDirectory(prefix="rrl-sweep-")
    with scratch, FileLock(Path(scratch.name, "sweep.lock")) as lock, Signals(on_first=lock.release) as signals:
        if workers == 1:
            errors = list(map(run_in_slot, jobs))
        else:
            from joblib import Parallel, delayed

            errors = Parallel(workers, backend="threading", batch_size=1)(map(delayed(run_in_slot), jobs))
    if signals.received:
        raise Interrupted("Stopped and saved.", signals.received)
    return errors


def _executor(cluster: str, options: dict[str, Any]) -> Any:
    """`options` are the keys of Hydra's submitit launcher. Those that only one cluster has take its name in front."""
    import submitit

    named = {key if key in SUBMITIT_SHARED.split() else f"{cluster}_{key}": value for key, value in options.items()}
    folder, requeues = named.pop(f"{cluster}_submitit_folder"), named.pop("slurm_max_num_timeout", 0)
    executor = submitit.AutoExecutor(folder, cluster, slurm_max_num_timeout=requeues)
    executor.update_parameters(**named)
    return executor


def _wait_for(submitted: Any) -> str | None:
    """A job that is cancelled or loses its node fails alone."""
    try:
        submitted.results()
    except Exception as error:
        return cause_of(error)
    return None
