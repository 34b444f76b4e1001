"""Runs one of Hydra's sweepers, which picks the values of each batch of jobs and is told their scores."""

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias, cast

from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from rrl.config.arguments import to_override
from rrl.config.compose import explain_config_errors

RunBatch: TypeAlias = Callable[[Sequence[Sequence[str]]], list[float | None]]
# rrl manages each job's folder and output itself, and leaves the logging of a program that calls rrl.train alone.
QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null", "hydra.job.chdir=false"]


class _JobLoader:
    """Stands in for Hydra's config loader, since rrl composes each job's config itself."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        return cast(DictConfig, OmegaConf.merge(master_config, {"job": sweep_overrides}))


def hydra_context() -> HydraContext:
    return HydraContext(cast(Any, _JobLoader()), cast(Any, Callback()))


def is_search(config: DictConfig) -> bool:
    return config.hydra.runtime.choices["hydra/sweeper"] != "basic"


def take_params(config: DictConfig) -> list[str]:
    """Removes what a config file has under `hydra.sweeper.params`, and returns it as arguments."""
    with explain_config_errors():
        params = cast(dict, OmegaConf.to_container(OmegaConf.create(config.hydra.sweeper.get("params") or {})))
    if params:
        config.hydra.sweeper.params = None
    return [f"{key}={value if isinstance(value, str) else to_override(value)}" for key, value in params.items()]


def configured_folder(config: DictConfig) -> str | None:
    """`hydra.sweep.dir`, if the user has set it."""
    with explain_config_errors():
        is_default = cast(dict, OmegaConf.to_container(config.hydra.sweep))["dir"].startswith("multirun/${now")
        return None if is_default else str(config.hydra.sweep.dir)


def run_sweeper(config: DictConfig, swept: list[str], folder: Path, run_batch: RunBatch) -> None:
    config, plugins = copy.deepcopy(config), Plugins.instance()
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)  # the sweepers would log each job that has no score
        with explain_config_errors():
            config.hydra.launcher = {"_target_": "hydra_plugins.rrl_launcher.BatchLauncher"}  # calls `run_batch`
            _continue_stored_study(config.hydra.sweeper, is_rerun=any(folder.glob("*/config.yaml")))
            sweeper = plugins.instantiate_sweeper(hydra_context=hydra_context(), task_function=run_batch, config=config)
        sweeper.sweep(swept)


def _continue_stored_study(options: DictConfig, is_rerun: bool) -> None:
    """For Optuna. Without a storage there is nothing to do: the seeded sampler picks the same trials again."""
    if not isinstance(options.get("storage"), str) or "study_name" not in options:
        return
    import optuna

    if options.study_name not in [study.study_name for study in optuna.get_all_study_summaries(options.storage)]:
        return
    study = optuna.load_study(study_name=options.study_name, storage=options.storage)
    for trial in study.get_trials(states=(optuna.trial.TrialState.RUNNING,)) if is_rerun else []:
        study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
        with warnings.catch_warnings(action="ignore"):  # that this call is experimental
            study.enqueue_trial(trial.params)
    if options.sampler.get("seed") is not None:  # with the same seed, it would draw the stored trials again
        options.sampler.seed += len(study.trials)
