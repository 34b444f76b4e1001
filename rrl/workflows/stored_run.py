"""Opens a run that exists already: its config, its policy, and the task to evaluate it on."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from rrl.config import Config, MissingConfig, dotted
from rrl.config.check import check_stored
from rrl.config.compose import load_settings
from rrl.config.task_file import with_task_file
from rrl.core import UserError, print_note
from rrl.data import ScoreScale, Spec
from rrl.data.prepare import require_fit, simulator_reward
from rrl.data.readers.in_memory import SAVED_NAME
from rrl.data.sources import is_table
from rrl.envs import make_env
from rrl.evaluation import METHODS, require_method_usable
from rrl.policy import Policy, load_policy
from rrl.runs import RunFolder
from rrl.training import Task, pick_device
from rrl.training.task import with_time_limits
from rrl.workflows.inputs import fitted_to, open_data, optional_simulator


def stored_config(folder: RunFolder, values: dict[str, Any], to_train: bool = False) -> Config:
    """The run's config with `values` set in it. Unless it is `to_train`, the algorithm's plug-in is not needed."""
    settings = load_settings(folder.config, with_task_file(values))
    dataset = Path(str(dotted(settings).get("env.dataset")))
    if "env.dataset" not in values and SAVED_NAME.fullmatch(dataset.name) and not dataset.exists():
        # `rrl.train(data=)` saves the data in the run's folder or in the sweep's, which may have moved since.
        places = [folder.path / dataset.name, folder.path.resolve().parent / dataset.name]
        settings["env"]["dataset"] = str(next(filter(Path.is_file, places), dataset))
    config = check_stored(settings, to_train)
    for key in values.keys() & config.unresolved_keys():
        raise UserError(f"{key} cannot be null here, because only a new run chooses it from the data. Give it a value.")
    return config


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
    return folder, config, load_policy(file or folder.policy)


def simulator_task(config: Config, spec: Spec, folder: RunFolder) -> Task:
    """The simulator to play a stored policy in. The run's score scale applies to any version of its own simulator."""
    trained = folder.read_result()
    with make_env(str(config.env.id), config.env.kwargs) as env:
        require_fit(spec, env, "The policy")
    same_task = len({re.sub(r"^.*:|-v\d+$", "", name) for name in (trained["env_id"], config.env.id) if name}) == 1
    scale = ScoreScale(**trained["score_scale"]) if same_task and trained["score_scale"] else None
    data = trained["dataset"] and with_time_limits(trained["dataset"], env)
    return Task(spec, torch.device("cpu"), None, env, scale, data, simulator_reward(config.env, spec, False))


def logged_task(config: Config, spec: Spec, folder: RunFolder, typed: Collection[str]) -> Task:
    """The logs to evaluate a stored policy on."""
    require_method_usable(config)
    if "env.dataset" in typed and not is_table(str(config.env.dataset)) and not set(config.env.table_keys) & set(typed):
        unset = dict.fromkeys(("env.columns", "env.ends", "env.period", "env.time_format"))
        config = config.with_values(unset | {"env.missing": MissingConfig()})  # they described the run's own table
    device, env = pick_device(config.device), optional_simulator(config.env)
    dataset = open_data(config.env, env, METHODS[config.eval.method].title)
    for note in dataset.notes:
        print_note(note)
    return Task(spec, device, fitted_to(dataset, spec, folder), env)
