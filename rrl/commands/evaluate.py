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
from rrl.core import aligned_rows, print_note, require, warn
from rrl.deploy.policy import Policy
from rrl.envs import make_env
from rrl.envs.make import simulator_kwargs
from rrl.evaluation import METHODS
from rrl.runtime import compute_context, pick_device
from rrl.training import Method, Task
from rrl.training.play import episode_seeds, video

KEYS = ("run", "json", "plugins", "eval.method", "seed", "device", "env.id", "env.kwargs")
EPISODES_IF_OFF = 20  # for a run that was trained with eval.episodes=0


def evaluate(run: str | os.PathLike[str], overrides: Overrides = ()) -> dict[str, Any]:
    """Evaluate a run folder's policy, or a policy file in one, and return what `rrl eval json=true` prints."""
    return _evaluate(parse(to_arguments(overrides)) | {"run": os.fspath(run)})[0]


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    as_json = pop_json(values)
    report, method = _evaluate(values)
    print(json.dumps(report) if as_json else aligned_rows(method.describe(report)))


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
            task = simulator_task(config, policy.spec, folder)
        if video_path:
            _record(policy, config, task, video_path)
        evaluator = method(config.with_values({"out": str(folder.path)}), task, stack)
        report = evaluator.report(policy)
    is_own_task = not any(key.startswith("env") and key != "env.dataset" for key in values)
    if task.dataset and is_own_task and Path(values["run"]).expanduser().absolute() in (folder.path, folder.policy):
        try:
            folder.add_to_result(evaluator.key, report, task.dataset.sha256)  # so that `rrl report` shows it
        except OSError as error:
            warn(f"The estimate was not saved in {folder.result}: {error.strerror}.")
    return report, method


def _record(policy: Policy, config: Config, task: Task, path: Path) -> None:
    """Records the evaluation's first episode, in a simulator of its own."""
    modes = task.env.metadata.get("render_modes", ()) if task.env else ()
    require("rgb_array" in modes, f"{config.env.id} renders no images, so no video can be recorded.")
    kwargs = simulator_kwargs(config.env) | {"render_mode": "rgb_array"}
    with compute_context(task.device, 1, config.seed), make_env(str(config.env.id), kwargs) as env:
        video.record_video(policy, env, episode_seeds(config.seed, 1)[0], path)
    print_note(f"The first episode is in {path}")
