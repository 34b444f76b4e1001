"""Soft actor-critic with memory, for continuous actions. docs/sac.md gives the losses as formulas.

Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications".
"""

import torch
from torch import Tensor, nn

from rrl.algos.config import SACConfig
from rrl.algos.multipliers import Multiplier
from rrl.algos.optim import adam, descend, follow, target_of
from rrl.losses.masked import masked_mean
from rrl.losses.td import td_loss, td_target
from rrl.nn.encoder import ModelConfig
from rrl.nn.heads import sample_actions
from rrl.nn.networks import Actor, Critic
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec, Terms

FIRST_TEMPERATURE = 0.1


class SAC(nn.Module):
    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: SACConfig, device: torch.device) -> None:
        super().__init__()
        self.config, self.scales, self.target_entropy = config, scales, -spec.actions.size
        self.actor, self.critic = Actor(spec, model, scales), Critic(spec, model, scales)
        self.target = target_of(self.critic)
        self.temperature = Multiplier(FIRST_TEMPERATURE)
        self.to(device)
        self.optimizer = adam(
            [
                (self.temperature, config.actor_lr),
                *self.actor.rates(config.actor_lr, config.memory_lr_scale),
                *self.critic.rates(config.critic_lr, config.memory_lr_scale),
            ]
        )

    def policy(self) -> Policy:
        return Policy.of(self.actor)

    def explorer(self) -> Actor:
        return self.actor

    def update(self, batch: Batch) -> Terms:
        losses, metrics = self.losses(batch)
        descend(self.optimizer, losses)
        follow(self.target, self.critic, self.config.tau)
        self.temperature.keep_in_range()
        return {name: value.detach() for name, value in (losses | metrics).items()}

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        """The terms to minimise, and further figures to log. Each history is encoded once."""
        actions, log_prob = sample_actions(self.actor(batch), 1)  # [B, T+1, 1, A], [B, T+1, 1]
        history = self.critic.head.project(self.critic.encoder.encode(batch)[:, :-1])  # [2, B, T, W]
        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [2, B, T]
        target = self._target(batch, actions[:, 1:], log_prob[:, 1:, 0])

        # The actor climbs the critic without training it.
        value = self.critic.head.score(history, actions[:, :-1], frozen=True).amin(0).squeeze(-1)
        entropy = -masked_mean(log_prob[:, :-1, 0], batch.mask)
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), batch.mask.expand_as(q)),
            "actor_loss": -masked_mean(value, batch.mask) - self.temperature() * entropy,
            "temperature_loss": self.temperature.loss(self.target_entropy - entropy),
        }
        return losses, {"q": masked_mean(q.mean(0), batch.mask), "entropy": entropy, "temperature": self.temperature()}

    @torch.no_grad()
    def _target(self, batch: Batch, next_actions: Tensor, next_log_prob: Tensor) -> Tensor:
        """`[B, T]`, from the lower twin at `next_actions` `[B, T, 1, A]`."""
        next_value = self.target.head(self.target.encoder.encode(batch)[:, 1:], next_actions).amin(0).squeeze(-1)
        # The next step's entropy joins the reward, so that a longer return counts every step's.
        bonus = -self.temperature() * next_log_prob
        rewards = td_target(self.config.rewards(batch, self.scales), batch.terminated, bonus, self.config.gamma)
        return self.config.target(batch, rewards, next_value)
