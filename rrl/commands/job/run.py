"""What starting and resuming share: building the learner, its batch source and its evaluators, and running the loop."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from rrl.algos.common import make_learner
from rrl.commands.job.init_from import inherited_weights
from rrl.commands.job.summary import print_result, print_start
from rrl.config import Config
from rrl.config.compose import to_yaml
from rrl.core import cause_of, require, write_text
from rrl.data import Scales
from rrl.data.sources import absolute_name
from rrl.deploy.policy import Policy
from rrl.envs import simulators
from rrl.evaluation import METHODS
from rrl.evaluation.heldout import HeldOutEvaluator
from rrl.runs import RunFolder, Tracker
from rrl.runtime import compute_context, default_threads, ranks
from rrl.runtime.trace import tracing
from rrl.training import Evaluator, Loop, Task, make_source
from rrl.training.memory import require_memory_for


def with_absolute_paths(config: Config, folder: RunFolder) -> Config:
    dataset = config.env.dataset and absolute_name(config.env.dataset)
    world = config.world.path and str(Path(config.world.path).expanduser().absolute())
    return config.with_values({"out": str(folder.path), "env.dataset": dataset, "world.path": world})


def run_job(
    config: Config,
    task: Task,
    scales: Scales,
    folder: RunFolder,
    typed: Collection[str],
    checkpoint: Any = None,
    weights: Any = None,
) -> None:
    """Train a new run, which may start from another run's `weights`, or continue one from its `checkpoint`."""
    require_memory_for(config, task)
    threads = config.train.threads or default_threads(task.spec.size)
    with compute_context(task.device, threads, config.seed), tracing(config.train.trace), ExitStack() as stack:
        _require_same_run_on_all_ranks(config, task, checkpoint)
        # Every periodic method runs where it can. Another runs only if eval.method names it, once, at the end.
        methods = [it(config, task, stack) for name, it in METHODS.items() if it.periodic or name == config.eval.method]
        envs = stack.enter_context(simulators(config.env, config.env.num_envs if config.is_online else 0, task.reward))
        torch.default_generator.manual_seed(config.seed)  # making a simulator may have drawn from it
        learner = make_learner(task.spec, scales, config.model, config.algo, task.device)
        if weights:
            learner.load_state_dict(inherited_weights(learner.state_dict(), weights, task.spec))
        source, heldout = make_source(config, task, learner, envs)
        evaluators: list[Evaluator] = [method for method in methods if method.periodic]
        if heldout:
            evaluators.insert(0, HeldOutEvaluator(learner, heldout, config.train.batch_size, task.device))
        loop = Loop(config, task, learner, source, evaluators)
        if checkpoint:
            try:
                loop.restore(checkpoint)
            except RuntimeError as error:
                require(
                    "loading state_dict" not in str(error),
                    f"{folder.config} does not fit the run's checkpoint. Restore it.",
                )
                raise
        loop.progress.changed_keys = sorted({*loop.progress.changed_keys, *typed} - {"out"})
        if not ranks.is_leader():
            loop.run()
            return
        stack.enter_context(folder.locked())
        if not checkpoint:
            folder.require_unused()  # again, now that no other process can start here
            write_text(folder.starting, "")
        write_text(folder.config, to_yaml(config.to_settings()))
        print_start(config, task, holds_out=bool(heldout))
        tracker = Tracker(folder.path, config.to_settings(), loop.progress.step)
        stack.callback(lambda: tracker.close(folder.read_result() if folder.status() else {"status": "failed"}))
        result = loop.run(tracker.log)
        for method in (method for method in methods if not method.periodic):
            _evaluate_at_the_end(method, learner.policy(), result, folder)
    print_result(config, task, result)


def _require_same_run_on_all_ranks(config: Config, task: Task, checkpoint: dict[str, Any] | None) -> None:
    """Ranks that differ in these would still train, and silently learn something else."""
    require(ranks.count() <= config.train.batch_size, f"train.batch_size is shared by {ranks.count()} ranks. Raise it.")
    ours = {
        "data": task.dataset and task.dataset.sha256,
        "settings": (config.algo, config.model, config.online, config.seed, config.eval.holdout, task.spec),
        "batches": (config.train.steps, config.train.batch_size, config.train.seq_len, config.train.burn_in),
        "checkpoints": checkpoint and checkpoint["progress"]["step"],
    }
    for theirs in ranks.gather(ours):
        for name in ours:
            require(theirs[name] == ours[name], f"torchrun's ranks share one run, but have different {name}.")


def _evaluate_at_the_end(evaluator: Evaluator, policy: Policy, result: dict[str, Any], folder: RunFolder) -> None:
    try:
        result |= evaluator.result(evaluator.evaluate(policy))
    except Exception as error:
        result |= {"status": "failed", "error": cause_of(error)}
        raise
    finally:
        folder.write_result(result)
