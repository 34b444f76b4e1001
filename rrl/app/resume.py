"""`rrl resume`."""

from collections.abc import Sequence

from rrl.app import settings
from rrl.app.job import open_data, run_job
from rrl.app.schema import Config, check
from rrl.data.spec import require_actions_fit, require_observations_fit
from rrl.errors import require
from rrl.runtime.device import pick_device
from rrl.runtime.run_folder import RunFolder
from rrl.types import Scales, Spec

# None of these changes what is learned. env.dataset is for a file that has moved.
KEYS = (
    "run",
    "train.steps",
    "train.threads",
    "train.log_every",
    "train.checkpoint_every",
    "eval",
    "device",
    "env.dataset",
)


def main(arguments: Sequence[str]) -> None:
    values = settings.parse(arguments)
    settings.require_only(values, KEYS, "resume")
    folder = RunFolder.existing(values.pop("run", None))
    with folder.locked():  # before the checkpoint is read, so that it is the last one
        _resume(folder, check(settings.load(folder.config, values)))


def _resume(folder: RunFolder, config: Config) -> None:
    device = pick_device(config.device)
    checkpoint = folder.load_checkpoint()
    done = checkpoint["progress"]["step"]
    require(
        config.train.steps >= done,
        f"The run has made {done:,} updates, so train.steps must be {done} or more.",
    )

    dataset, env = open_data(config)
    require(
        dataset.sha256 == checkpoint["dataset_sha256"],
        f"{config.env.dataset} is not the data that this run learned from: its sha256 differs. "
        "Point env.dataset at the original, or start a new run.",
    )
    # The stored spec and scales stand, whatever this release would derive from the data.
    spec, scales = Spec.from_dict(checkpoint["spec"]), Scales(**checkpoint["scales"])
    if env:
        require_observations_fit(spec.observation_shape, env, "The run")
        require_actions_fit(spec.actions, env)
    run_job(config, folder, dataset, spec, scales, device, can_evaluate=env is not None, checkpoint=checkpoint)
