"""Keeps an actor within a radius of the behaviour policy, which the data sets. docs/cql.md gives the method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rrl.algos.common.behavior import MIN_ERROR, BehaviorModel, unexplained_share
from rrl.algos.common.config import EnsembleConfig, OfflineConfig
from rrl.algos.common.learner import Learner
from rrl.algos.common.optim import frozen_copy
from rrl.config import Config, ModelConfig, TaskInfo, setting
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import ERROR_SMOOTHING, masked_mean, masked_mse
from rrl.losses.trust_region import bounded_gradient, trust_radius
from rrl.nn import Actor, Critic, encode
from rrl.nn.actors.gaussian import Gaussian

IMITATION_PER_ENTRY = 0.4  # the default `algo.imitation`, for each entry of the action
QUIET_ENTRY = 4.0  # an entry's noise is that of all entries together, but at most this many times its own variance
MAX_DROPOUT, SCARCE_STEPS = 0.3, 400  # for a log with at most this many steps for each number in a step


@dataclass(frozen=True, kw_only=True)
class TrustRegionConfig(OfflineConfig, EnsembleConfig):
    any_actor = True
    imitation: float = setting(auto=True, at_least=0)  # twice the default halves the radius; 0 removes the limit
    history_dropout: float = setting(auto=True, if_absent=0.0, added=True, at_least=0, below=1)

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        own = {"algo.imitation": default_imitation(task), "algo.history_dropout": 0.0}
        if not (task.discrete or config.is_online):
            scarcity = min(1, SCARCE_STEPS * task.size / task.logged_steps) if task.logged_steps else 0
            own["algo.history_dropout"] = round(MAX_DROPOUT * scarcity, 2)
            own |= {"algo.critic_lr": task.by_size(1e-3, 1e-3, 3e-4), "algo.tau": task.by_size(0.02, 0.02, 0.01)}
        return super().auto(task, config) | own

    def stronger_imitation(self, task: TaskInfo) -> str:
        return f"algo.imitation={5 * self.imitation or default_imitation(task):g}"


def default_imitation(task: TaskInfo) -> float:
    return round(IMITATION_PER_ENTRY * (1 if task.discrete else task.action_size), 6)


ConfigType = TypeVar("ConfigType", bound=TrustRegionConfig)


class TrustRegionLearner(Learner[ConfigType]):
    """An actor and a critic for continuous actions, with the model of the behaviour that the actor is kept near."""

    from_history: Tensor  # [F] bool
    critic_history: Tensor  # the same for the critic's features
    entry_errors: Tensor  # [A]: the behaviour model's running error on each entry of the action
    batch_errors: Tensor  # [A]: the same on the last batch

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: ConfigType) -> None:
        super().__init__(spec, scales, config)
        self.actor, self.critic = Actor(spec, model, scales), Critic(spec, model, scales, config.num_critics)
        self.target = frozen_copy(self.critic)
        self.behavior = BehaviorModel(self.actor.encoder.output_size, spec, model, scales.action_variance)
        self.register_buffer("from_history", self.actor.encoder.history_features(), persistent=False)
        self.register_buffer("critic_history", self.critic.encoder.history_features(), persistent=False)
        self.register_buffer("entry_errors", torch.full((spec.actions.size,), float(scales.action_variance)))
        self.register_buffer("batch_errors", self.entry_errors.clone(), persistent=False)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        actor_lr, critic_lr, scale = self.config.actor_lr, self.config.critic_lr, self.config.memory_lr_scale
        actor, critic = self.actor.learning_rates(actor_lr, scale), self.critic.learning_rates(critic_lr, scale)
        return [*actor, *critic, (self.behavior, critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        if "behavior_loss" in metrics:
            self.behavior.record(metrics["behavior_loss"])
        if "radius" in metrics:
            errors = self.mean_over_ranks(self.batch_errors) if self.mean_over_ranks else self.batch_errors
            self.entry_errors.lerp_(errors, ERROR_SMOOTHING)

    def features(self, batch: Batch, *others: Actor) -> list[Tensor]:
        """The features `[B, T+1, F]` of the actor, the critic, its target, and any `others`.

        In a small log the history identifies each step, so the heads would learn its noise by heart. Dropout on the
        features that come from earlier steps prevents that. Targets and held-out losses get none.
        """
        found, rate = encode(batch, self.actor, self.critic, self.target, *others), self.config.history_dropout
        if rate and torch.is_grad_enabled():
            found[:2] = [
                it * torch.where(marked, (torch.rand_like(it) >= rate) / (1 - rate), 1)
                for it, marked in zip(found, (self.from_history, self.critic_history), strict=False)
            ]
        return found

    def constrained_losses(
        self, batch: Batch, history: Tensor, pi: Tensor, actions: Tensor, greedy: Tensor, predicted: Tensor
    ) -> tuple[Scalars, Scalars]:
        """The actor's terms and their metrics. `history` `[critics, B, T, W]` is the critic's projection.

        Q is raised at `actions`, and the `greedy` ones are drawn to the log. `predicted` are the behaviour model's.
        All three are `[B, T, A]`, and `pi` is the actor's output. The two gradients cancel within the radius.
        """
        mask, size = batch.mask, self.spec.actions.size
        # An entry that the log hardly varies must not get the freedom of a noisy one.
        variance = torch.minimum(self.behavior.error, QUIET_ENTRY * self.entry_errors).clamp(min=MIN_ERROR)  # [A]
        noise, unexplained = variance.sqrt(), unexplained_share(variance, self.scales.action_variance)
        radius = (
            trust_radius(self.scales.reward_headroom, unexplained) * IMITATION_PER_ENTRY * size / self.config.imitation
        )
        with torch.enable_grad():  # held-out losses are computed with gradients off
            points = actions.detach()[:, :, None].requires_grad_()
            value = self.critic.head.score(history, points, frozen=True).amin(0)  # [B, T, 1]
            gradient = torch.autograd.grad(value.sum(), points)[0].squeeze(2)
        direction = bounded_gradient(gradient * (noise / self.scaled_reward_std()))
        weight = size**0.5 / (2 * radius * noise)
        losses = {"actor_loss": -masked_mean((direction * actions).sum(-1), mask)}
        if isinstance(self.actor.head, Gaussian):
            losses["imitation_loss"] = masked_mean((weight * (greedy - batch.actions).square()).mean(-1), mask)
        else:  # a squared error would draw it between the log's modes
            losses |= self.actor.head.losses(pi, batch, weight.mean().expand_as(mask))
        with torch.no_grad():
            errors = torch.where(mask[..., None], predicted - batch.actions, 0).square()
            self.batch_errors.copy_(errors.sum((0, 1)) / mask.sum().clamp(min=1))
            distance = masked_mse(greedy / noise, predicted / noise, mask)
        metrics = {"imitation_weight": weight.amin(), "radius": radius.amax(), "unexplained": unexplained.amax()}
        return losses, metrics | {"squared_distance": distance}

    def result(self, logged: Mapping[str, float]) -> dict[str, Any]:
        if "radius" not in logged:
            return {}
        found = {"distance": logged["squared_distance"] ** 0.5, "headroom": self.scales.reward_headroom}
        found["factor"] = round(IMITATION_PER_ENTRY * self.spec.actions.size / self.config.imitation, 6)
        return {"trust_region": found | {name: logged[name] for name in ("radius", "unexplained")}}
