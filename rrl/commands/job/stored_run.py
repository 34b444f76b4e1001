"""Opens a run that exists already: its config, its policy, and the task to evaluate it on."""

import re
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gymnasium import Env

from rrl.commands.job.inputs import fitted_to, open_data, optional_simulator
from rrl.config import Config, MissingConfig, dotted
from rrl.config.check import check_stored
from rrl.config.compose import load_settings
from rrl.config.task_file import with_task_file
from rrl.core import UserError, print_note
from rrl.data import Dataset, ScoreScale, Spec
from rrl.data.corrupt import Corruption, clean_units
from rrl.data.prepare import require_fit, simulator_reward
from rrl.data.readers.in_memory import SAVED_NAME
from rrl.data.sources import is_table
from rrl.deploy.policy import Policy, load_policy
from rrl.envs import make_env
from rrl.envs.make import EXTRAS
from rrl.evaluation import METHODS, require_method_usable
from rrl.runs import RunFolder
from rrl.runtime import pick_device
from rrl.training import Task
from rrl.training.memory import require_memory_for
from rrl.training.task import with_time_limits


def stored_config(folder: RunFolder, values: dict[str, Any], to_train: bool = False) -> Config:
    """The run's config with `values` set in it. Unless it is `to_train`, the algorithm's plug-in is not needed."""
    settings = load_settings(folder.config, with_task_file(values))
    dataset = Path(str(dotted(settings).get("env.dataset")))
    if "env.dataset" not in values and SAVED_NAME.fullmatch(dataset.name) and not dataset.exists():
        # `rrl.train(data=)` saves the data in the run's folder or in the sweep's, which may have moved since.
        places = [folder.path / dataset.name, folder.path.resolve().parent / dataset.name]
        settings["env"]["dataset"] = str(next(filter(Path.is_file, places), dataset))
    require_memory_for(config := check_stored(settings, to_train))
    for key in values.keys() & config.unresolved_keys():
        raise UserError(f"{key} cannot be null here, because only a new run chooses it from the data. Give it a value.")
    return config


def _foreign_module(config: Config, typed: Collection[str]) -> str | None:
    """The module that a stored `env.id` would import, if the user has neither named it nor imported it."""
    module = (config.env.id or "").rpartition(":")[0]
    is_known = module in sys.modules or module in EXTRAS or module.partition(".")[0] == "rrl"
    return module if module and not is_known and not {"env", "env.id"} & set(typed) else None


def announce_import(config: Config, typed: Collection[str]) -> None:
    if module := _foreign_module(config, typed):
        print_note(f"Importing the module {module!r}, which the run's env.id names.")


def logs_of_run(
    config: Config, typed: Collection[str], learner: str, run: RunFolder | None
) -> tuple[Dataset, Env | None]:
    """The logs to judge on, and the simulator that gives their time limit. No foreign module is imported for that."""
    module = run and _foreign_module(config, typed)
    dataset = open_data(config.env, env := None if module else optional_simulator(config.env), learner)
    trained = (run and run.read_result()["dataset"]) or {}
    if module and trained.get("sha256") == dataset.sha256 and trained["episodes"] != len(dataset.episodes.lengths):
        raise UserError(f"The log's episodes depend on the simulator. To import it, add env.id={config.env.id}.")
    for note in dataset.notes:
        print_note(note)
    return dataset, env


def open_run(values: dict[str, Any], command: str, needs_simulator: bool = True) -> tuple[RunFolder, Config, Policy]:
    """`run` names a run folder, or a policy file such as RUN/best.pt. The other `values` are set in its config."""
    run = values.get("run")
    file = Path(run).expanduser() if run and Path(run).expanduser().is_file() else None
    if file and not RunFolder(file.parent).config.exists():
        raise UserError(f"rrl {command} needs the run folder of {file}. On its own, use it with rrl.load_policy.")
    folder = RunFolder.existing(str(file.parent) if file else run)
    config = stored_config(folder, {key: value for key, value in values.items() if key != "run"})
    if needs_simulator and not config.env.id:
        can_estimate = command == "eval" and (folder.read_result()["dataset"] or {}).get("return_mean") is not None
        offline = ", or eval.method=fqe to evaluate it on its logs" if can_estimate else ""
        raise UserError(f"This run has no simulator for rrl {command} to play in. Add env.id=ID{offline}.")
    if needs_simulator:
        announce_import(config, values)
    policy = load_policy(file or folder.policy)
    return folder, config, policy.aiming_at(it) if (it := values.get("model.target_return")) is not None else policy


def corruption_for(config: Config, policy: Policy) -> Corruption | None:
    """A policy that learned from clean data has that data's units in its encoder."""
    spec = policy.spec
    if config.env.corrupt.given and config.env.dataset and not spec.clean:
        spec = replace(spec, clean=clean_units(spec, policy.network().encoder.frame_scales(), has_data=True))
    return Task(spec, torch.device("cpu")).corrupted(config).corruption


def simulator_task(config: Config, policy: Policy, folder: RunFolder) -> Task:
    """The simulator to play a stored policy in. The run's score scale applies to any version of its own simulator."""
    spec, trained = policy.spec, folder.read_result()
    with make_env(str(config.env.id), config.env.kwargs) as env:
        require_fit(spec, env, "The policy")
    same_task = len({re.sub(r"^.*:|-v\d+$", "", name) for name in (trained["env_id"], config.env.id) if name}) == 1
    scale = ScoreScale(**trained["score_scale"]) if same_task and trained["score_scale"] else None
    data = trained["dataset"] and with_time_limits(trained["dataset"], env)
    return Task(
        spec,
        torch.device("cpu"),
        None,
        env,
        scale,
        data,
        simulator_reward(config.env, spec, False),
        corruption_for(config, policy),
    )


def logged_task(config: Config, spec: Spec, folder: RunFolder, typed: Collection[str]) -> Task:
    """The logs to evaluate a stored policy on."""
    require_method_usable(config)
    if "env.dataset" in typed and not is_table(str(config.env.dataset)) and not set(config.env.table_keys) & set(typed):
        unset = dict.fromkeys(("env.columns", "env.ends", "env.period", "env.time_format", "env.action_shift"))
        config = config.with_values(unset | {"env.missing": MissingConfig()})  # they described the run's own table
    device = pick_device(config.device)
    dataset, env = logs_of_run(config, typed, METHODS[config.eval.method].title, folder)
    return Task(spec, device, fitted_to(dataset, spec, folder), env).corrupted(config)
