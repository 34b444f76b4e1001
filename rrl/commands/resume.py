"""`rrl resume`."""

from collections.abc import Sequence

from rrl.commands.job import resume
from rrl.config.arguments import parse, require_only
from rrl.runs import RunFolder
from rrl.runtime import ranks

# None of these changes what is learned, beyond its rounding. env.dataset is for a file that has moved.
KEYS = (
    *("run", "plugins", "device", "env.dataset", "env.vectorization", "train.steps", "train.env_steps"),
    *("train.threads", "train.precision", "train.trace", "train.cuda_graph", "train.stream", "train.log_every"),
    *("train.checkpoint_every", "eval.method", "eval.updates", "eval.every", "eval.episodes", "eval.num_envs"),
)


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    require_only(values, KEYS, "resume")
    with ranks.process_group():
        resume(RunFolder.existing(values.pop("run", None)), values)
