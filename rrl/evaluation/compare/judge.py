"""Judges policies in a world that was fitted on other blocks of the log than any that trains them."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rrl.algos.bc import BCConfig
from rrl.algos.common import make_learner
from rrl.config import Config, ModelConfig
from rrl.data import measure_scales
from rrl.data.replay import ReplayBuffer
from rrl.deploy.policy import Policy, load_policy
from rrl.evaluation.compare.verdict import ENOUGH_STEPS, judge, too_short
from rrl.nn.fitting import fit
from rrl.runtime import seeded
from rrl.sim.arena import Arena
from rrl.sim.controller import StoredController
from rrl.sim.log import Log
from rrl.sim.plant import Plant
from rrl.task.objective import CONSTRAINT
from rrl.training import Task
from rrl.training.cloning import CloneSource, controller_integrates, set_linear_controller
from rrl.training.world_fit import fit_in, fit_key, has_world, logged, require_same_period
from rrl.world.assessment import Assessment, assess
from rrl.world.stored import load_world

CLONE_UPDATES, CLONE_EPOCHS = 2_000, 50


class Judged(NamedTuple):
    entry: dict[str, Any]
    assessment: Assessment | None = None


class WorldJudge:
    def __init__(self, folder: Path, config: Config, task: Task) -> None:
        """The world and the controller's clone are kept in `folder`, and used again for the same data and task."""
        self.task = task = replace(task, spec=replace(task.spec, observe=None))  # the judge may see all that was logged
        self.folder, log = folder / f"world-{fit_key(config, task, judged=True)}", logged(task)
        if not has_world(self.folder):
            fit_in(self.folder, config, task, log, judged=True)
        self.world = world = load_world(self.folder)
        plant = Plant(world.model.to(task.device), log, config.env, world.outcomes and world.outcomes.to(task.device))
        with seeded(task.device, config.seed):
            clone = self._controller(self._clone(log))
        self.arena = Arena(plant, log.part(judged=True), clone, config.env.min_gain)

    def _clone(self, log: Log) -> Policy:
        task, path = self.task, self.folder / "baseline.pt"
        assert task.dataset
        if not path.exists():
            episodes, is_linear = task.dataset.episodes, controller_integrates(task)
            keys: dict[str, Any] = {"previous_action": is_linear, "incremental": is_linear}
            model = ModelConfig(name="lstm", hidden_size=64, head_sizes=[128, 128], **keys)
            algo = BCConfig(name="bc", actor_lr=0.001, memory_lr_scale=1.0)
            learner = make_learner(task.spec, measure_scales(episodes, task.spec), model, algo, task.device)
            if is_linear:
                set_linear_controller(learner.actor, log)
            else:
                source = CloneSource(ReplayBuffer(episodes, task.spec, 8, 8, task.device), learner, task, range(0), 0)
                updates = min(CLONE_UPDATES, 1 + CLONE_EPOCHS * len(episodes.rewards) // 256)
                fit(
                    learner.actor,
                    lambda: learner.losses(source.sample(32))[0]["imitation_loss"],
                    updates,
                    "Cloning the controller",
                )
            Policy.of(learner.actor).save(path)
        return load_policy(path)

    def _controller(self, policy: Policy) -> StoredController:
        return StoredController(policy.network(), self.task.spec, self.task.device)

    def judge(self, policy: Policy) -> Judged:
        arena, dataset = self.arena, self.task.dataset
        assert dataset
        require_same_period("The policy", policy.spec.table.period, self.task.spec.table.period)
        found = assess(arena, self.world.effects, arena.play(self._controller(policy)), arena.baselines)
        constraints = found.figures["constraints"]
        for name in (key.removeprefix(CONSTRAINT) for key in arena.plant.objective.ignored):
            constraints[name] = {"broken": None, "broken_by_baseline": None}
        for name, shares in constraints.items():
            shares["logged"] = float(
                dataset.broken[name][slice(None) if dataset.baseline is None else dataset.baseline].mean()
            )
            shares["broken_by_baseline"] = (
                shares["logged"] if shares["broken"] is None else shares["broken_by_baseline"]
            )
        steps = len(dataset.episodes.rewards)
        unknown = (
            too_short(steps) if steps < ENOUGH_STEPS and any(self.world.effects.identified) else found.unidentified
        )
        if not (unknown or arena.self_check["passed"]):
            unknown = found.doubt
        verdict = judge(found.figures, arena.min_gain, arena.reward_std, unknown, found.doubt, found.broken)
        return Judged(found.figures | verdict | {"identified": not found.unidentified}, found)
