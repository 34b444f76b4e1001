"""The batch source of a learner that trains in a world. It fits that world, and keeps it in the run's folder."""

from pathlib import Path
from typing import Any

import torch

from rrl.algos.common.world_learner import WorldLearner
from rrl.config import Config
from rrl.core import format_names, print_note, warn
from rrl.data import Batch
from rrl.data.replay import ReplayBuffer
from rrl.runtime import seeded
from rrl.sim.gain import is_episodic
from rrl.sim.plant import Plant
from rrl.training.cloning import CloneSource, free_run_error
from rrl.training.task import Task
from rrl.training.updater import can_trace
from rrl.training.world_fit import fit_in, has_world, open_world
from rrl.world.stored import load_world
from rrl.world.version_1 import UNCHECKED

EARLY_SHARE, EARLY_PART = 0.5, 0.05  # in a log of episodes, this share of the rows lies in this first part of one
MAX_CLONE_ERROR = 0.15  # of the controller's movement in a free run


class WorldSource(CloneSource):
    """Its batches are the baseline's steps, to clone. The learner simulates its own, as it needs their gradients."""

    learner: WorldLearner

    def __init__(self, replay: ReplayBuffer, learner: WorldLearner, config: Config, task: Task) -> None:
        last = min(learner.clone_steps, config.train.steps)
        super().__init__(replay, learner, task, range(0, last, config.eval.every), last)
        self.config, self.task, self.is_episodic = config, task, is_episodic(self.log)
        self.folder, self.improvement = Path(str(config.out), "world"), dict[str, Any]()

    def sample(self, rows: int) -> Batch:
        """The start of an episode is a small part of a log, but a policy that fails there never reaches the rest."""
        slices = self.replay.draw(rows)
        if self.replay.seq_len and self.replay.offsets is None and self.is_episodic:
            length, chance = self.replay.episodes[slices.episode, 2:], torch.rand(2, rows, 1, device=self.replay.device)
            early = (length * chance[0] * EARLY_PART).long() - slices.seq_len + 1
            start = torch.where(chance[1] < EARLY_SHARE, early, slices.start)
            stop = torch.where(chance[1] < EARLY_SHARE, torch.minimum(early + slices.seq_len, length), slices.stop)
            slices = slices._replace(start=start.clamp(min=0), stop=stop)
        return self.replay.gather(slices)

    def start(self) -> None:
        super().start()
        if self.config.world.path and not has_world(self.folder):
            if world := open_world(self.config, self.task):
                self.folder.mkdir(exist_ok=True)
                world.save(self.folder)  # so that the run resumes if the original is gone
            else:
                warn(f"world.path is not used. {UNCHECKED.partition('. ')[0]}, so this run fits its own.")
        self._attach()

    def _attach(self) -> None:
        config, task = self.config, self.task
        if has_world(self.folder) and load_world(self.folder).log:
            earlier = self.folder.rename(self.folder.with_name("world-version-1"))
            print_note(f"{UNCHECKED.partition('. ')[0]}, so a new one is fitted. The old one is kept in {earlier}")
        if not has_world(self.folder):
            fit_in(self.folder, config, task, self.log)
        world = load_world(self.folder)
        plant = Plant(
            world.model.to(task.device), self.log, config.env, world.outcomes and world.outcomes.to(task.device)
        )
        if plant.objective.ignored:
            warn(f"The world cannot compute {format_names(plant.objective.ignored)}, so the policy stays the clone.")
        with seeded(task.device, config.seed):
            self.learner.use_world(plant, world.effects, config.env, can_trace(self.learner, config, task.device))
        about = f"The world is {world.report['kind']}, with a delay of {world.effects.delay} steps"
        print_note(f"{about}. Its fit is shown in {self.folder}")

    def before_update(self, step: int) -> None:
        self.learner.begin_update(step)

    def after_update(self, step: int) -> None:
        super().after_update(step)
        if step % self.config.eval.every == 0 or step == self.config.train.steps:
            self.improvement = self.learner.review(step, is_last=step == self.config.train.steps)
        elif not self.improvement.get("kept_clone", True):
            self.improvement = self.learner.withdraw() or self.improvement
        if step == self.config.train.steps and "clone_gain" not in self.improvement and len(self.test_starts):
            # No world can tell what the clone earns, but it can be set against the logged actions.
            error = free_run_error(self.learner.policy().network().to(self.task.device), self.log, self.test_starts)
            self.improvement |= {"clone_error": error, "clone_is_worse": error > MAX_CLONE_ERROR}

    def result(self) -> dict[str, Any]:
        return {"improvement": self.improvement or None}

    def state_dict(self) -> dict[str, Any]:
        return {"improver": self.learner.world_state(), "improvement": self.improvement}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._attach()
        if "improver" in state:
            self.learner.load_world_state(state["improver"])
            self.improvement = state["improvement"]
        else:  # before checkpoint version 5. The weights go on, and must pass the new world's check
            self.improvement = self.learner.review(self.learner.updates_made, is_last=True)
