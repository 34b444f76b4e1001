"""`rrl eval` and `rrl.evaluate`."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from rrl.commands.job import logged_task, open_run, simulator_task
from rrl.config import Config
from rrl.config.arguments import Overrides, parse, pop_json, require_only, to_arguments
from rrl.core import aligned_rows, format_names, print_note, require, shell_argument, warn
from rrl.deploy.policy import Policy
from rrl.envs import make_env
from rrl.envs.make import simulator_kwargs
from rrl.evaluation import METHODS
from rrl.runs import RunFolder
from rrl.runtime import compute_context, pick_device
from rrl.training import Method, Task
from rrl.training.play import episode_seeds, video

KEYS = ("run", "json", "plugins", "eval.method", "seed", "device", "env.id", "env.kwargs")
SAME_RESULT = ("run", "plugins", "eval.method", "device", "eval.num_envs", "env.vectorization")  # whatever these are
EPISODES_IF_OFF = 20  # for a run that was trained with eval.episodes=0


def evaluate(run: str | os.PathLike[str], overrides: Overrides = ()) -> dict[str, Any]:
    """Evaluate a run folder's policy, or a policy file in one, and return what `rrl eval json=true` prints.

    For a sweep's folder, `runs` has that for each finished run, by its name.
    """
    values = parse(to_arguments(overrides)) | {"run": os.fspath(run)}
    if jobs := _jobs(values):
        return {"runs": {name: _evaluate(values | {"run": str(path)})[0] for name, path in jobs.items()}}
    return _evaluate(values)[0]


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    as_json, jobs, reports = pop_json(values), _jobs(values), {}
    for name, path in jobs.items() if jobs else [("", None)]:
        reports[name], method = _evaluate(values | ({"run": str(path)} if path else {}))
        if not as_json:
            print(
                aligned_rows(({"run": name} if jobs else {}) | method.describe(reports[name])),
                end="\n\n" if jobs else "\n",
                flush=True,
            )
    if as_json:
        print(json.dumps({"runs": reports} if jobs else reports[""]))
    elif jobs:
        print(aligned_rows({"next": f"rrl report {shell_argument('runs', values['run'])}"}))


def _jobs(values: dict[str, Any]) -> dict[str, Path]:
    """The finished runs below `run`, by name, if that is a folder and no run itself."""
    root = Path(str(values.get("run"))).expanduser().absolute()
    if not (values.get("run") and root.is_dir()) or RunFolder(root).config.exists():
        return {}
    folders = {it.parent.relative_to(root).as_posix(): RunFolder(it.parent) for it in sorted(root.rglob("result.json"))}
    folders = {name: folder for name, folder in folders.items() if folder.config.is_file()}
    jobs = {name: folder.path for name, folder in folders.items() if folder.status() == "finished"}
    require(jobs or not folders, f"No run in {root} has finished.")
    require(not (jobs and values.get("video")), "A video is of one run. Name that run's folder.")
    if unfinished := [name for name in folders if name not in jobs]:
        warn(f"These runs have not finished, and are left out: {format_names(unfinished)}.")
    return jobs


def _evaluate(values: dict[str, Any]) -> tuple[dict[str, Any], type[Method]]:
    name = str(values.setdefault("eval.method", "rollout"))
    require(name in METHODS, f"eval.method must be {' or '.join(METHODS)}, not {name!r}.")
    method = METHODS[name]
    require_only(values, KEYS + method.eval_keys, f"eval with the {name} method")
    require(values.get("eval.episodes") != 0, "eval.episodes must be at least 1 here.")
    pop_json(values)
    if video_path := (given := values.pop("video", None)) and Path(given).expanduser().absolute():
        video.prepare(video_path)
    with redirect_stdout(sys.stderr), ExitStack() as stack:  # simulators print banners
        folder, config, policy = open_run({"device": "auto"} | values, "eval", needs_simulator=not method.uses_data)
        config = config.with_values({"eval.episodes": config.eval.episodes or EPISODES_IF_OFF})
        if method.uses_data:
            task = logged_task(config, policy.spec, folder, values)
        else:
            pick_device(values.get("device", "cpu"))  # policies act on the CPU, but an absent device is still an error
            task = simulator_task(config, policy, folder)
        if video_path:
            _record(policy, config, task, video_path)
        evaluator = method(config.with_values({"out": str(folder.path)}), task, stack)
        report = evaluator.report(policy)
    if Path(values["run"]).expanduser().absolute() in (folder.path, folder.policy):
        try:
            _save(folder, values, evaluator, report)
        except OSError as error:
            warn(f"The estimate was not saved in {folder.result}: {error.strerror}.")
    return report, method


def _save(folder: RunFolder, values: dict[str, Any], evaluator: Method, report: dict[str, Any]) -> None:
    """So that `rrl report` shows it. A rollout with the same keys replaces the earlier one."""
    if dataset := evaluator.task.dataset:
        if not any(key.startswith("env") and key != "env.dataset" for key in values):
            folder.add_to_result(evaluator.key, report, dataset.sha256)
        return
    keys, result = {key: it for key, it in values.items() if key not in SAME_RESULT}, folder.read_result()
    if keys or result["return_mean"] is None:
        others = [it for it in result.get("evaluations", ()) if it["keys"] != keys]
        own = {key: it for key, it in report.items() if isinstance(it, int | float)}
        folder.add_to_result("evaluations", [*others, {"keys": keys, **own}])


def _record(policy: Policy, config: Config, task: Task, path: Path) -> None:
    """Records the evaluation's first episode, in a simulator of its own."""
    modes = task.env.metadata.get("render_modes", ()) if task.env else ()
    require("rgb_array" in modes, f"{config.env.id} renders no images, so no video can be recorded.")
    kwargs = simulator_kwargs(config.env) | {"render_mode": "rgb_array"}
    with compute_context(task.device, 1, config.seed), make_env(str(config.env.id), kwargs) as env:
        video.record_video(policy, env, episode_seeds(config.seed, 1)[0], path, task.corruption)
    print_note(f"The first episode is in {path}")
