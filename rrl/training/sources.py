"""The batch sources for logs and for online play, and the choice of a run's source."""

import math
from typing import Any

import torch

from rrl.algos.common import Learner
from rrl.algos.common.world_learner import WorldLearner
from rrl.config import Config
from rrl.data import Batch, Spec, measure_scales
from rrl.data.replay import ReplayBuffer, RingBuffer
from rrl.data.replay.augment import shift_images
from rrl.nn import encoders_in
from rrl.runtime import check_stop, ranks
from rrl.training.batch_source import BatchSource
from rrl.training.cloning import CloneSource
from rrl.training.play import Collector
from rrl.training.task import Task, example_observation
from rrl.training.updater import to_device
from rrl.training.world_source import WorldSource

WIDEN_EVERY = 100  # updates


class LoggedSource(BatchSource):
    def __init__(self, replay: ReplayBuffer, augmented: Spec | None = None) -> None:
        self.replay, self.augmented = replay, augmented

    def sample(self, rows: int) -> Batch:
        batch = self.replay.sample(rows)
        return shift_images(batch, self.augmented) if self.augmented else batch


class OnlineSource(BatchSource):
    """The learner's own play, mixed with `logged` data if there is any."""

    def __init__(self, collector: Collector, logged: ReplayBuffer | None, learner: Learner, config: Config) -> None:
        self.collector, self.logged, self.learner, self.config = collector, logged, learner, config
        self.measures_scales = not (logged or config.train.init_from)  # only play can then give the task's units
        collector.attach(learner.explorer())

    @property
    def env_steps(self) -> int:  # type: ignore[override]
        return self.collector.steps

    def start(self) -> None:
        # A random warm-up has its own random stream, so it is the same if it is played again after an interruption.
        with torch.random.fork_rng(devices=[], enabled=self.measures_scales):
            torch.default_generator.manual_seed(self.config.seed)
            played = self.collector.warm_up(lambda: check_stop(all_ranks=True))
        if self.measures_scales:
            self.learner.set_scales(ranks.gather(measure_scales(played, self.learner.spec, may_terminate=True))[0])
            self.collector.attach(self.learner.explorer())

    def before_update(self, step: int) -> None:
        self.collector.play_until(self.config.online.env_steps_for(step), self.learner.explorer())
        if self.measures_scales and step % WIDEN_EVERY == 0:
            batch = self.sample(self.config.train.batch_size)
            for encoder in encoders_in(self.learner):
                encoder.widen_scales(to_device(batch, encoder.frame_mean.device))
            ranks.broadcast(self.learner.state_dict().values())  # a simulator need not be deterministic

    def sample(self, rows: int) -> Batch:
        ring, share = self.collector.ring, self.config.online.data_share or 0
        if not self.logged:
            return ring.sample(rows)
        if not ring.seq_len:  # in one batch, the source with the longer episodes would have nearly all the steps
            return (self.logged if torch.rand(()) < share else ring).sample(rows)
        fresh = math.ceil(rows * (1 - share))
        parts = [source.sample(count) for source, count in ((ring, fresh), (self.logged, rows - fresh)) if count]
        return Batch.combine(lambda *tensors: torch.cat(tensors), *parts)

    def metrics(self) -> dict[str, float]:
        return self.collector.report()

    def state_dict(self) -> dict[str, Any]:
        return self.collector.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state)


def make_source(config: Config, task: Task, learner: Learner, envs: list) -> tuple[BatchSource, ReplayBuffer | None]:
    """`envs` are the simulators of an online run. Also returns the held-out part of the data, if there is one."""
    train, spec, logged, heldout = config.train, task.spec, None, None
    layout = train.slice_steps, train.burn_in, torch.device("cpu") if train.stream else task.device
    if task.dataset:
        logged = ReplayBuffer(task.dataset.shaped_as(spec.observation_shape).episodes, spec, *layout)
        logged, heldout = logged.split(config.eval.holdout) if config.eval.holdout else (logged, None)
    if logged and isinstance(learner, WorldLearner):
        return WorldSource(logged, learner, config, task), heldout
    if logged and config.algo.clones and config.model.incremental:
        return CloneSource(logged, learner, task, range(0, train.steps, config.eval.every), train.steps), heldout
    if logged and not envs:
        return LoggedSource(logged, spec if spec.images and train.augment is not False else None), heldout
    ring = RingBuffer(spec, example_observation(envs[0], spec), config.online.replay_size or 0, len(envs), *layout)
    collector = Collector(ring, envs, config.online, config.seed, bool(train.init_from), task.corruption)
    return OnlineSource(collector, logged, learner, config), heldout
