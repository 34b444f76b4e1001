"""Implicit Q-learning with memory, for either kind of action. docs/iql.md gives the losses as formulas."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rrl.algos.common import ActorConfig, CriticConfig, Learner, register_algorithm
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.config import ModelConfig, TaskInfo, setting
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import (
    ERROR_SMOOTHING,
    cloning_losses,
    cross_entropy,
    expectile_loss,
    masked_mean,
    masked_mse,
    td_loss,
    td_target,
)
from rrl.nn import Actor, Critic, QNetwork, encode, mlp

MAX_WEIGHT = 100.0
FIT_ERROR = 0.05  # the share of the actions' variance that stays unexplained even for a deterministic policy
MAX_ADVANTAGE = 3.0  # in standard deviations; without it, a few of the critic's errors would take all the weight


@dataclass(frozen=True, kw_only=True)
class IQLConfig(ActorConfig, CriticConfig):
    expectile: float = setting(0.8, above=0, below=1)  # 0.5 values the behaviour, and nearer 1 its best actions
    beta: float = setting(3.0, at_least=0)  # how much more a better action is copied; 0 is plain cloning
    standardize_advantages: bool = True

    def advice(self, task: TaskInfo) -> str:
        return f"staying closer to the data: algo.beta={self.beta / 3:g}"


class _SharedIQL(Learner[IQLConfig]):
    """The networks and the advantage weights, which are the same for both kinds of action."""

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: IQLConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor = Actor(spec, model, scales)
        self.critic: Any = (QNetwork if spec.discrete else Critic)(spec, model, scales)
        self.target = frozen_copy(self.critic)
        self.average_weights()
        self.value = mlp(self.critic.encoder.output_size, model.head_sizes, 1, model.layer_norm)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        actor_lr, critic_lr, scale = self.config.actor_lr, self.config.critic_lr, self.config.memory_lr_scale
        actor, critic = self.actor.learning_rates(actor_lr, scale), self.critic.learning_rates(critic_lr, scale)
        return [*actor, *critic, (self.value, critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        polyak_update(self.target, self.critic, self.config.tau)

    def weights(self, advantage: Tensor, mask: Tensor, trust: Tensor | float = 1.0) -> Tensor:
        """`[B, T]`: how much each logged action is copied. `trust` scales a standardised advantage."""
        if self.config.standardize_advantages:
            spread = self.batch_std(advantage, mask, at_least=1e-6)
            advantage = (advantage - self.batch_mean(advantage, mask)) / spread
            advantage = trust * advantage.clamp(-MAX_ADVANTAGE, MAX_ADVANTAGE)
        return (self.config.beta * advantage).clamp(max=math.log(MAX_WEIGHT)).exp()


class IQL(_SharedIQL):
    traceable = True
    behavior_error: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: IQLConfig) -> None:
        super().__init__(spec, scales, model, config)
        # Predicts the logged action. Its error sets how far advantages are trusted.
        self.behavior = mlp(self.actor.encoder.output_size, model.head_sizes[:1], spec.actions.size)
        self.register_buffer("behavior_error", torch.zeros(()))  # zero: only clone while the critic is untrained

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return [*super().learning_rates(), (self.behavior, self.config.critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        super().after_step(metrics)
        self.behavior_error.lerp_(metrics["behavior_loss"], ERROR_SMOOTHING)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        """Q is evaluated only at logged actions."""
        config, logged, mask = self.config, batch.actions[:, :, None], batch.mask
        features, critic_features, target_features = encode(batch, self.actor, self.critic, self.target)  # [B, T+1, F]
        q = self.critic.head(critic_features[:, :-1], logged).squeeze(-1)  # [2, B, T]
        with torch.no_grad():
            target_q = self.target.head(target_features[:, :-1], logged).amin(0).squeeze(-1)  # [B, T]
        value = self.value(target_features).squeeze(-1)  # [B, T+1]
        target = td_target(self.scaled_rewards(batch), batch.terminated, value[:, 1:].detach(), config.gamma)

        # Where the history determines the action, an advantage is only the critic's noise.
        unexplained = (self.behavior_error / max(self.scales.action_variance, 1e-6) - FIT_ERROR).clamp(0, 1)
        features, weights = features[:, :-1], self.weights(target_q - value[:, :-1].detach(), mask, unexplained.sqrt())
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q)),
            "value_loss": expectile_loss(value[:, :-1], target_q, mask, config.expectile),
            **cloning_losses(self.actor.head(features), batch.actions, mask, weights),
            "behavior_loss": masked_mse(self.behavior(features.detach()).tanh(), batch.actions, mask),
        }
        return losses, {"q": masked_mean(q.mean(0), mask), "mean_weight": masked_mean(weights, mask)}


class DiscreteIQL(_SharedIQL):
    """One Q-network is enough, since no maximum is taken over it. An action's Q is the sum over its branches."""

    traceable = True

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        config, choices, mask = self.config, self.spec.choices, batch.mask
        networks: list[Any] = [self.actor, self.critic, self.target]
        features = encode(batch, *networks)  # each [B, T+1, F]
        logits, *all_q = (it.outputs(own, batch)[:, :-1] for it, own in zip(networks, features, strict=True))
        q, target_q = (torch.stack(choices.scores_at(it, batch.actions)).sum(0) for it in all_q)  # [B, T]
        value = self.value(features[2]).squeeze(-1)  # [B, T+1]
        target = td_target(self.scaled_rewards(batch), batch.terminated, value[:, 1:].detach(), config.gamma)

        weights = self.weights(target_q - value[:, :-1].detach(), mask)
        errors = cross_entropy(choices.split(logits), choices.scores_at(logits, batch.actions))
        losses = {
            "td_loss": td_loss(q, target, mask),
            "value_loss": expectile_loss(value[:, :-1], target_q, mask, config.expectile),
            "imitation_loss": masked_mean(weights * errors, mask),
        }
        return losses, {"q": masked_mean(q, mask), "mean_weight": masked_mean(weights, mask)}


register_algorithm("iql", IQLConfig, continuous=IQL, discrete=DiscreteIQL)
