"""What each of torchrun's ranks does for tests/runtime/test_ranks.py."""

import signal

import pytest
import torch
import torch.distributed as dist

from helpers import CONTINUOUS, DISCRETE, QUICK, build, each_tensor, everything, fix_noise, on_call, pendulum, sending
from rrl.algos.cql import CQL
from rrl.cli import main
from rrl.runs.folder import RunFolder
from rrl.runtime import ranks
from rrl.training.loop import Loop
from rrl.training.updater import update_on_ranks

CASES = [(CONTINUOUS, "algo.penalty=exact"), (CONTINUOUS, "algo=sac"), (DISCRETE, "algo.lagrange_threshold=1")]
CASES += [(CONTINUOUS, f"algo={name}") for name in ("bc", "iql", "td3_bc")]


def gradient_after_update(spec, option):
    """The first rank gets the three fullest of five rows, and the second the two with the most padding."""
    learner, replay = build(spec, option)
    if hasattr(learner, "behavior"):
        learner.behavior.error.fill_(0.05)
    batch = everything(replay)
    order = batch.mask.sum(1).argsort(stable=True)[[-1, 0, -2, 1, -3]]
    assert batch.mask[order].sum(1).tolist() == [4, 1, 4, 1, 4]
    metrics = update_on_ranks(learner, learner.update, each_tensor(batch, lambda tensor: tensor[order]))
    return metrics | {name: weight.grad for name, weight in learner.named_parameters() if weight.grad is not None}


def run(patch):
    rank, seen = dist.get_rank(), {"weights": [], "written": []}
    with patch.context() as inner, ranks.process_group():
        fix_noise(inner)
        seen["gradients"] = [gradient_after_update(*case) for case in CASES]

    def watched(loop, *given, original=Loop.run):
        result = original(loop, *given)
        seen["weights"].append(loop.learner.state_dict())
        return result

    def noted(folder, content, original=RunFolder.save_checkpoint):
        seen["written"].append(folder.path.name)
        original(folder, content)

    patch.setattr(Loop, "run", watched)
    patch.setattr(RunFolder, "save_checkpoint", noted)
    patch.setattr("rrl.training.loop.draw_curves", lambda *given: None)
    if rank == 0:
        pendulum()
    dist.barrier()
    offline = ["train", *pendulum("train.steps=6", "train.log_every=2")]
    online = ["train", *QUICK, "algo=sac", "env=pendulum", "online.warmup=20"]

    def command(*arguments):
        status = main(arguments)
        dist.barrier()
        return status

    seen["statuses"] = [command(*offline, "out=whole")]
    if rank == 1:  # only this one is told to stop
        on_call(patch, CQL, "update", 3, sending(signal.SIGTERM))
    seen["statuses"] += [
        command(*offline, "out=stopped"),
        command("resume", "run=stopped"),
        command(*online, "train.steps=6", "out=online-whole"),
        command(*online, "train.steps=3", "out=online-longer"),
        command("resume", "run=online-longer", "train.steps=6"),
        command(*offline, f"seed={rank}", "out=unlike"),
    ]
    torch.save(seen, f"rank{rank}.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run(pytest.MonkeyPatch())
    dist.destroy_process_group()
