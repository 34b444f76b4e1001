"""The batch source of a learner that trains in a world. It fits that world, and keeps it in the run's folder."""

from pathlib import Path
from typing import Any

import torch

from rrl.algos.common.world_learner import WorldLearner
from rrl.config import Config
from rrl.core import format_names, print_note, warn
from rrl.data import Batch
from rrl.data.replay import ReplayBuffer
from rrl.runtime.seeding import seeded
from rrl.training.batch_source import BatchSource
from rrl.training.task import Task
from rrl.training.updater import can_trace
from rrl.training.world_fit import fit_in, has_world, logged, open_world
from rrl.world.imagine import Imagination
from rrl.world.objective import Objective
from rrl.world.stored import load_world

MANY_EPISODES, EARLY_SHARE, EARLY_PART = 30, 0.5, 0.05  # this share of the rows lies in this first part of an episode


class WorldSource(BatchSource):
    """Its batches are the baseline's steps, to clone. The learner imagines its own, as it needs their gradients."""

    def __init__(self, replay: ReplayBuffer, learner: WorldLearner, config: Config, task: Task) -> None:
        self.replay, self.learner, self.config, self.task = replay, learner, config, task
        self.folder, self.improvement = Path(str(config.out), "world"), dict[str, Any]()
        if task.dataset and task.dataset.baseline is not None:
            replay.supervised = torch.as_tensor(task.dataset.baseline, device=replay.device)

    def sample(self, rows: int) -> Batch:
        """The start of an episode is a small part of a log, but a policy that fails there never reaches the rest."""
        slices = self.replay.draw(rows)
        if self.replay.seq_len and self.replay.offsets is None and len(self.replay.episodes) >= MANY_EPISODES:
            length, chance = self.replay.episodes[slices.episode, 2:], torch.rand(2, rows, 1, device=self.replay.device)
            early = (length * chance[0] * EARLY_PART).long() - slices.seq_len + 1
            start = torch.where(chance[1] < EARLY_SHARE, early, slices.start)
            stop = torch.where(chance[1] < EARLY_SHARE, torch.minimum(early + slices.seq_len, length), slices.stop)
            slices = slices._replace(start=start.clamp(min=0), stop=stop)
        return self.replay.gather(slices)

    def start(self) -> None:
        if self.config.world.path and not has_world(self.folder):
            self.folder.mkdir(exist_ok=True)
            open_world(self.config, self.task.spec).save(self.folder)  # so that the run resumes if the original is gone
        elif not has_world(self.folder):
            fit_in(self.folder, self.config, self.task, logged(self.task))
        report = self._attach()
        print_note(
            f"The world is {report['kind']}, with a delay of {report['delay']} steps. Its fit is shown in {self.folder}"
        )

    def _attach(self) -> dict[str, Any]:
        world, task = load_world(self.folder), self.task
        objective = Objective(self.config.env, task.spec, world.model.layout.known)
        if objective.ignored:
            warn(f"The world cannot compute {format_names(objective.ignored)}, so training ignores it.")
        with seeded(task.device, self.config.seed):
            imagination = Imagination(world.model.to(task.device), logged(task), objective)
            self.learner.use_world(imagination, world.report, can_trace(self.learner, self.config, task.device))
        return world.report

    def before_update(self, step: int) -> None:
        self.learner.begin_update(step)

    def after_update(self, step: int) -> None:
        if step % self.config.eval.every == 0 or step == self.config.train.steps:
            with seeded(self.task.device, self.config.seed):
                self.improvement = self.learner.review()

    def result(self) -> dict[str, Any]:
        return {"improvement": self.improvement or None}

    def state_dict(self) -> dict[str, Any]:
        return {"learner": self.learner.world_state(), "improvement": self.improvement}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attach()
        self.learner.load_world_state(state["learner"])
        self.improvement = state["improvement"]
