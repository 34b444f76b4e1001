"""Clones the controller, then improves the clone by gradients through a world. docs/model_based.md gives the method."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rrl.algos.common import ActorConfig, frozen_copy, polyak_update, register_algorithm
from rrl.algos.common.improver import CRITIC_WARM_UP, Improver
from rrl.algos.common.learner import AVERAGING
from rrl.algos.common.world_learner import WorldLearner
from rrl.config import Config, EnvConfig, ModelConfig, TaskInfo, TrainConfig, setting
from rrl.core import require
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.deploy.policy import Policy
from rrl.losses import ERROR_SMOOTHING
from rrl.nn import Actor, no_autocast
from rrl.nn.incremental import IncrementalHead
from rrl.runtime.trace import Traced
from rrl.sim.arena import Arena
from rrl.sim.controller import NetworkController
from rrl.sim.plant import Plant
from rrl.world.assessment import assess, why_not_identified
from rrl.world.identify import Effects

CLONE_SHARE = 0.75  # the most of a run that clones
MAX_WEIGHT = 200.0  # of the distance from the clone: beyond it, a policy could move by less than the clone's own error


@dataclass(frozen=True, kw_only=True)
class ModelBasedConfig(ActorConfig):
    needs_world, clones = True, True
    gamma: float = setting(0.99, at_least=0, below=1)
    caution: float = setting(1.0, at_least=0, at_most=1e6)  # how closely the policy keeps to what the log supports
    clone_steps: int = setting(auto=True, at_least=1)  # the first updates, which only clone the controller
    horizon: int | None = setting(None, at_least=1, at_most=1000)  # of a simulated rollout; null follows the delay

    def check(self, train: TrainConfig) -> None:
        problem = "algo=model_based changes its update as it goes"
        require(not train.cuda_graph, f"{problem}, so it takes no train.cuda_graph.")

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        cloning, steps = task.count_by_size(3_000, 16_000, 16_000, step=1_000), config.train.steps
        own: dict[str, Any] = {"model.head_sizes": [task.count_by_size(64, 256, 256, step=32)] * 2}
        own |= {"algo.clone_steps": max(1, min(cloning, int(CLONE_SHARE * steps))) if steps else cloning}
        own["train.steps"] = (self.clone_steps or cloning) + task.count_by_size(900, 1_200, 1_200, step=100)
        own |= {"eval.every": 1_000, "eval.holdout": 0.0, "model.hidden_size": 64, "train.batch_size": 32}
        return super().auto(task, config) | own

    def advice(self, task: TaskInfo) -> str:
        return f"staying closer to the data: algo.caution={5 * self.caution or 1:g}"


class ModelBased(WorldLearner[ModelBasedConfig]):
    traceable = True
    behavior_error: Tensor  # the clone's mean squared error
    improves: Tensor  # false until a review finds a gain
    only_clones: Tensor  # true if the log supports no other action than the clone's

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: ModelBasedConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor, self.clone_steps = Actor(spec, model, scales), config.clone_steps
        self.average_weights()
        self.clone = frozen_copy(self.actor)
        self.register_buffer("behavior_error", torch.tensor(scales.action_variance))
        self.register_buffer("improves", torch.tensor(True))
        self.register_buffer("only_clones", torch.tensor(False))
        self.improving: bool | None = None

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return self.actor.learning_rates(self.config.actor_lr, self.config.memory_lr_scale)

    def policy(self) -> Policy:
        return super().policy() if self.improves else Policy.of(self.clone)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        return self.actor.head.losses(self.actor(batch)[:, :-1], batch), {}

    def after_step(self, metrics: Scalars) -> None:
        self.behavior_error.lerp_(metrics["imitation_loss"], ERROR_SMOOTHING)

    def use_world(self, plant: Plant, effects: Effects, env: EnvConfig, traces: bool) -> None:
        self.plant, self.effects, self.env, self.cloning_update = plant, effects, env, Traced(super().update, traces)
        self.part, self.unidentified = plant.log.part(judged=False), why_not_identified(plant, effects)
        own = Plant(plant.model, self.part, env, plant.outcomes)
        if self.config.caution and not all(effects.identified):
            own.held = ~torch.tensor(effects.identified, device=self.improves.device)
        self.improver = Improver(self.actor, self.clone, own, self.config, effects.delay, traces)

    def begin_update(self, step: int) -> None:
        if step == self.clone_steps + 1:
            self._end_cloning()
        if step > self.clone_steps and self.improving is None:  # read once, since a GPU would have to wait
            self.improver.set_trust_region(self.behavior_error, self.scales.action_variance)
            self.improving = not self.only_clones and not (self.unidentified and self.config.caution)

    @torch.no_grad()
    def _end_cloning(self) -> None:
        assert self.average
        self.clone.load_state_dict(self.average.state_dict())
        self.improver.set_trust_region(self.behavior_error, self.scales.action_variance)
        self.only_clones.fill_(self.config.caution * self.improver.weight > MAX_WEIGHT)
        self.improves.fill_(not self.config.caution or bool(self.only_clones))
        if self.only_clones or (self.unidentified and self.config.caution):
            return
        if isinstance(head := self.average.head, IncrementalHead) and not head.scale.any():  # the clone is linear
            head.reset_network()
            held = self.improver.plant.held
            head.scale.copy_(self.actor.head.get_buffer("scale") * (1 if held is None else ~held))
        self.actor.load_state_dict(self.average.state_dict())
        self.updates.zero_()

    def update(self, batch: Batch) -> Scalars:
        if not self.improving:
            return self.cloning_update(batch)
        with no_autocast(batch.mask.device):  # rounding errors would add up along a rollout
            metrics = self.improver.update()
        assert self.average
        polyak_update(self.average, self.actor, AVERAGING / (AVERAGING + self.updates))
        self.updates.add_(1)
        return metrics

    def review(self, step: int, is_last: bool) -> dict[str, Any]:
        """The policy is the clone, unless it gains over that in all that the log leaves open."""
        assert self.average
        caution, is_cloning = self.config.caution, step <= self.clone_steps or bool(self.only_clones)
        self.improves.fill_(is_cloning or not caution)
        if self.unidentified and (caution or is_cloning):
            return {"kept_clone": True, "reason": self.unidentified}
        early = {"kept_clone": True, "reason": "The run ended before the clone was improved. Raise train.steps."}
        if step <= self.clone_steps + CRITIC_WARM_UP and not is_last:
            return early
        clone = NetworkController(self.average if is_cloning else self.clone)
        arena = Arena(self.plant, self.part, clone, self.env.min_gain)
        cloned = arena.play(clone)
        own = assess(arena, self.effects, cloned, arena.baselines).figures
        found = {"clone_gain": own["gain"], "clone_is_worse": own["gain"] + 2 * own["gain_error"] < -arena.min_gain}
        if self.only_clones:
            why = "The plant is far from linear, and the log never shows other actions than the usual ones."
            return found | {"kept_clone": True, "reason": why}
        if step <= self.clone_steps + CRITIC_WARM_UP:
            return found | early
        assessment = assess(arena, self.effects, arena.play(NetworkController(self.average)), cloned)
        gain, (low, high) = assessment.figures["gain"], assessment.figures["gain_interval"]
        reason = assessment.unidentified or assessment.broken or assessment.doubt
        if not gain > arena.min_gain:
            reason = "The world shows no gain over the clone."
        elif not reason and low <= 0:
            reason = f"The gain is too uncertain: it is {gain:.3g} a step, from {low:.3g} to {high:.3g}."
        self.improves.fill_(not (kept_clone := bool(reason and caution)))
        self.improver.set_trust_region(self.behavior_error, self.scales.action_variance)
        found |= {"gain": gain, "gain_interval": [low, high], "horizon": self.improver.horizon}
        return found | {"kept_clone": kept_clone, "reason": reason}

    def withdraw(self) -> dict[str, Any] | None:
        if not self.config.caution:
            return None
        self.improves.fill_(False)
        return {"kept_clone": True, "reason": "The run stopped between two checks of the policy. Resume it."}

    def world_state(self) -> dict[str, Any]:
        return self.improver.state_dict()

    def load_world_state(self, state: dict[str, Any]) -> None:
        self.improver.load_state_dict(state)


register_algorithm("model_based", ModelBasedConfig, continuous=ModelBased)
