"""What `train` and `resume` share: running the loop on the data and the simulators."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import gymnasium as gym
import torch

from rrl import ranks
from rrl.algos import Learner, make_learner
from rrl.app import auto, fqe
from rrl.app.init_from import taken_over
from rrl.app.online import is_online
from rrl.app.opening import simulators
from rrl.app.schema import Config
from rrl.app.settings import to_yaml
from rrl.app.summary import announce, conclude
from rrl.data import d4rl
from rrl.data.episodes import Dataset
from rrl.data.replay import Replay
from rrl.data.ring import Ring
from rrl.data.sources import absolute
from rrl.envs.spaces import blank
from rrl.errors import cause_of, require
from rrl.policy import load_policy
from rrl.runtime.collector import Collector
from rrl.runtime.device import compute, default_threads
from rrl.runtime.loop import Loop
from rrl.runtime.record import Task
from rrl.runtime.run_folder import RunFolder
from rrl.runtime.trackers import Tracker
from rrl.runtime.updater import pick_precision
from rrl.storage import write_text
from rrl.types import Scales, Spec


@dataclass
class Job:
    config: Config
    folder: RunFolder
    device: torch.device
    dataset: Dataset | None
    env: gym.Env | None  # closed: it gives the spaces and the time limit
    spec: Spec
    scales: Scales


def run_job(job: Job, checkpoint: dict[str, Any] | None = None, weights: dict[str, Any] | None = None) -> None:
    """Train a new run, perhaps from another's `weights`, or continue one from `checkpoint`."""
    config, folder = job.config, job.folder
    config.env.dataset, config.out = config.env.dataset and absolute(config.env.dataset), str(folder.path)
    threads = config.train.threads or default_threads(auto.is_small(job.spec))

    def new_learner(scales: Scales) -> Learner:
        torch.default_generator.manual_seed(config.seed)  # making a simulator may have drawn from it
        learner = make_learner(job.spec, scales, config.model, config.algo, job.device)
        if weights:
            learner.load_state_dict(taken_over(learner.state_dict(), weights, job.spec))
        return learner

    with compute(job.device, threads, config.seed), ExitStack() as stack:
        task = _task(job, stack)
        _require_one_run(job, checkpoint)
        loop = Loop(new_learner, task, config.train, config.eval, config.seed, folder)
        if checkpoint:
            loop.restore(checkpoint)
        if not ranks.leads():
            loop.run()
            return
        stack.enter_context(folder.locked())
        if not checkpoint:
            folder.require_unused()  # again, now that no other process can start here
        write_text(folder.config, to_yaml(asdict(config)))
        announce(config, task, folder)
        tracker = Tracker(folder.path, asdict(config), loop.progress.step)
        stack.callback(lambda: tracker.close(folder.read_result() if folder.status() else {"status": "failed"}))
        result = loop.run(tracker.log)
        if config.eval.method == "fqe":
            _add_value(job, result)
    conclude(config, job.spec, result, folder)


def _require_one_run(job: Job, checkpoint: dict[str, Any] | None) -> None:
    """Ranks that differ in these would still train, and silently learn something else."""
    config = job.config
    require(ranks.count() <= config.train.batch_size, f"train.batch_size is shared by {ranks.count()} ranks. Raise it.")
    ours = {
        "data": job.dataset and job.dataset.sha256,
        "settings": (config.algo, config.model, config.online, config.seed, config.eval.holdout, job.spec),
        "batches": (config.train.steps, config.train.batch_size, config.train.seq_len, config.train.burn_in),
        "checkpoints": checkpoint and checkpoint["progress"]["step"],
    }
    for theirs in ranks.gathered(ours):
        for name in ours:
            require(theirs[name] == ours[name], f"torchrun's ranks share one run, but have different {name}.")


def _add_value(job: Job, result: dict[str, Any]) -> None:
    assert job.dataset
    try:
        policy = load_policy(job.folder.policy)
        result["fqe"] = fqe.estimate(job.config, policy, job.dataset, job.env, job.device)
    except Exception as error:
        result |= {"status": "failed", "error": cause_of(error)}
        raise
    finally:
        job.folder.write_result(result)


def _task(job: Job, stack: ExitStack) -> Task:
    config, dataset, train = job.config, job.dataset, job.config.train
    count = min(config.eval.num_envs, config.eval.episodes) if job.env and ranks.leads() else 0
    task = Task(job.spec, job.scales, job.device, stack.enter_context(simulators(config, count)), config.env.id)
    task.precision = pick_precision(train.precision, job.device, auto.low_precision_pays(config))
    rows = train.slice_steps, train.burn_in, torch.device("cpu") if train.stream else job.device
    if dataset:
        episodes = dataset.shaped_as(job.spec.observation_shape).episodes
        task.replay = Replay(episodes, job.spec, *rows)
        if config.eval.holdout:
            task.replay, task.heldout = task.replay.split(config.eval.holdout)
        task.score_scale = dataset.score_scale
        task.dataset = {
            "id": config.env.dataset,
            "sha256": dataset.sha256,
            "episodes": len(episodes.lengths),
            "steps": len(episodes.rewards),
            "return_mean": float(episodes.returns.mean()) if dataset.rewarded else None,
        } | ({"columns": dataset.columns} if dataset.features else {})
    if config.env.d4rl_scale:
        task.score_scale = d4rl.SCALES[config.env.d4rl_scale]
    if is_online(config):
        envs = stack.enter_context(simulators(config, config.env.num_envs))
        example, capacity = blank(envs[0].observation_space), int(config.online.replay_size or 0)
        ring = Ring(job.spec, example, capacity, len(envs), *rows)
        task.collector = Collector(ring, envs, config.online, config.seed, trained=bool(train.init_from))
    return task
