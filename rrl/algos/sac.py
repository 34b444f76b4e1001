"""Soft actor-critic with memory, for continuous actions. docs/sac.md gives the losses as formulas.

Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications".
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rrl.algos.common import ActorConfig, EnsembleConfig, Learner, MultiStepConfig, register_algorithm
from rrl.algos.common.optim import Multiplier, frozen_copy, polyak_update
from rrl.config import ModelConfig, setting
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import masked_mean, multi_step_target, td_loss, td_target
from rrl.nn import Actor, Critic, encode


@dataclass(frozen=True, kw_only=True)
class SACConfig(ActorConfig, MultiStepConfig, EnsembleConfig):
    needs_data, any_actor = False, True
    initial_temperature: float = setting(0.1, at_least=1e-6, at_most=1e6, added=True)  # of the entropy bonus


class SAC(Learner[SACConfig]):
    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: SACConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor, self.critic = Actor(spec, model, scales), Critic(spec, model, scales, config.num_critics)
        self.target = frozen_copy(self.critic)
        self.temperature = Multiplier(config.initial_temperature)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        actor_lr, critic_lr, scale = self.config.actor_lr, self.config.critic_lr, self.config.memory_lr_scale
        actor, critic = self.actor.learning_rates(actor_lr, scale), self.critic.learning_rates(critic_lr, scale)
        return [(self.temperature, actor_lr), *actor, *critic]

    def after_step(self, metrics: Scalars) -> None:
        polyak_update(self.target, self.critic, self.config.tau)
        self.temperature.keep_in_range()

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        features, critic_features, target_features = encode(batch, self.actor, self.critic, self.target)  # [B, T+1, F]
        actions, log_prob = self.sample_with_density(self.actor.head(features), 1)  # [B, T+1, 1, A], [B, T+1, 1]
        history = self.critic.head.project(critic_features[:, :-1])  # [critics, B, T, W]
        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [critics, B, T]
        target = self._target(batch, target_features, actions[:, 1:], log_prob[:, 1:, 0])

        # The critic is frozen here, so that the actor's loss trains only the actor.
        value = self.critic.head.score(history, actions[:, :-1], frozen=True).amin(0).squeeze(-1)
        entropy = -masked_mean(log_prob[:, :-1, 0], batch.mask)
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), batch.mask.expand_as(q)),
            "actor_loss": -masked_mean(value, batch.mask) - self.temperature() * entropy,
            "temperature_loss": self.temperature.loss(-self.spec.actions.size - entropy),
        }
        return losses, {"q": masked_mean(q.mean(0), batch.mask), "entropy": entropy, "temperature": self.temperature()}

    @torch.no_grad()
    def _target(self, batch: Batch, features: Tensor, next_actions: Tensor, next_log_prob: Tensor) -> Tensor:
        """`[B, T]`, from the lowest critic at `next_actions` `[B, T, 1, A]`."""
        config, ended = self.config, batch.terminated
        next_value = self.target.head(features[:, 1:], next_actions).amin(0).squeeze(-1)
        # The next step's entropy bonus is added to the reward, so that an n-step return counts every step's bonus.
        rewards = td_target(self.scaled_rewards(batch), ended, -self.temperature() * next_log_prob, config.gamma)
        return multi_step_target(rewards, ended, next_value, batch.mask, config.gamma, config.n_step, config.td_lambda)


register_algorithm("sac", SACConfig, continuous=SAC)
