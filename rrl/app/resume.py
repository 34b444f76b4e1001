"""`rrl resume`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from rrl import ranks
from rrl.app import fqe, online, settings
from rrl.app.job import Job, run_job
from rrl.app.opening import open_task
from rrl.app.schema import Config, check
from rrl.data.spec import require_fit
from rrl.errors import require
from rrl.runtime.device import pick_device
from rrl.runtime.run_folder import RunFolder
from rrl.runtime.updater import require_gpu_for
from rrl.types import Scales, Spec

# None of these changes what is learned, beyond its rounding. env.dataset is for a file that has moved.
KEYS = (
    "run",
    "train.steps",
    "train.env_steps",
    "train.threads",
    "train.precision",
    "train.cuda_graph",
    "train.stream",
    "train.log_every",
    "train.checkpoint_every",
    "eval.method",
    "eval.updates",
    "eval.every",
    "eval.episodes",
    "eval.num_envs",
    "device",
    "env.dataset",
    "env.vectorization",
)


def main(arguments: Sequence[str]) -> None:
    values = settings.parse(arguments)
    settings.require_only(values, KEYS, "resume")
    with ranks.joined():
        resume(RunFolder.existing(values.pop("run", None)), values)


def resume(folder: RunFolder, values: dict[str, Any]) -> None:
    with folder.locked() if ranks.leads() else nullcontext():  # before the checkpoint is read, so that it is the last
        config = check(settings.load(folder.config, values))
        online.require_a_source(config, values)
        fqe.require_logs(config)
        require_gpu_for(pick_device(config.device), [key for key, value in values.items() if value])
        online.set_budget(config, None if "train.steps" in values else config.train.env_steps)
        _resume(folder, config)


def _resume(folder: RunFolder, config: Config) -> None:
    device = pick_device(config.device)
    checkpoint = folder.load_checkpoint()
    done = checkpoint["progress"]["step"]
    key, least = ("env_steps", config.online.env_steps_for(done)) if config.train.env_steps else ("steps", done)
    require(config.train.steps >= done, f"The run has made {done:,} updates, so train.{key} must be {least} or more.")

    dataset, env = open_task(config)
    require(
        (dataset and dataset.sha256) == checkpoint["dataset_sha256"],
        f"{config.env.dataset} is not the data that this run learned from: its sha256 differs. "
        "Point env.dataset at the original, or start a new run.",
    )
    # The stored spec and scales stand, whatever this release would derive from the data.
    spec, scales = Spec.from_dict(checkpoint["spec"]), Scales(**checkpoint["scales"])
    if env:
        require_fit(spec, env, "The run")
    run_job(Job(config, folder, device, dataset, env, spec, scales), checkpoint)
