"""Advantage-weighted regression (Peng et al. 2019): clone the data, with more weight on its better actions."""

import math
from dataclasses import dataclass

from torch import nn

from rrl import plugin
from rrl.plugin import ActorConfig, Batch, CriticConfig, Learner, ModelConfig, Scalars, Scales, Spec, setting


@dataclass(frozen=True, kw_only=True)
class AWRConfig(ActorConfig, CriticConfig):
    """The `algo.*` keys. The base classes bring the discount, the learning rates and the reward scale."""

    any_actor = True
    beta: float = setting(2.0, at_least=0)  # for each standard deviation of the advantage; 0 is plain cloning
    max_weight: float = setting(20.0, at_least=1)


class Value(nn.Module):
    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales) -> None:
        super().__init__()
        self.encoder = plugin.HistoryEncoder(spec, model, scales)
        self.head = plugin.mlp(self.encoder.output_size, model.head_sizes, 1)


class AWR(Learner[AWRConfig]):
    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: AWRConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor, self.critic = plugin.Actor(spec, model, scales), Value(spec, model, scales)
        self.target = plugin.frozen_copy(self.critic)
        self.average_weights()

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        actor = self.actor.learning_rates(self.config.actor_lr, self.config.memory_lr_scale)
        return [*actor, (self.critic, self.config.critic_lr)]

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        # An encoder returns [B, T+1, F]: each step's history in [:, :-1], and its successor's in [:, 1:].
        value = self.critic.head(self.critic.encoder.encode(batch)[:, :-1]).squeeze(-1)  # [B, T]
        next_value = self.target.head(self.target.encoder.encode(batch)[:, 1:]).squeeze(-1)
        target = plugin.td_target(self.scaled_rewards(batch), batch.terminated, next_value, self.config.gamma)

        advantage = (target - value).detach()
        advantage = (advantage - self.batch_mean(advantage, batch.mask)) / self.batch_std(advantage, batch.mask)
        weights = (self.config.beta * advantage).clamp(max=math.log(self.config.max_weight)).exp()
        losses = self.actor.head.losses(self.actor(batch)[:, :-1], batch, weights)
        losses["td_loss"] = plugin.td_loss(value, target, batch.mask)
        return losses, {"value": plugin.masked_mean(value, batch.mask)}

    def after_step(self, metrics: Scalars) -> None:
        plugin.polyak_update(self.target, self.critic, self.config.tau)


plugin.register_algorithm("awr", AWRConfig, continuous=AWR)
