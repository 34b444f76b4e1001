"""Implicit Q-learning with memory, for continuous actions. docs/iql.md gives the losses as formulas."""

import math

import torch
from torch import Tensor, nn

from rrl.algos.config import IQLConfig
from rrl.algos.optim import adam, average_in, descend, follow, target_of
from rrl.losses.imitation import ERROR_SMOOTHING, cloning_losses
from rrl.losses.masked import masked_mean, masked_mse, masked_std
from rrl.losses.td import expectile_loss, td_loss
from rrl.nn.encoder import ModelConfig
from rrl.nn.heads import mlp
from rrl.nn.networks import Actor, Critic
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec, Terms

LARGEST_WEIGHT = 100.0
FIT_ERROR = 0.05  # of the actions' variance goes unexplained even for a deterministic policy
MOST_DEVIATIONS = 3.0  # or a few of the critic's errors would take all the weight


class IQL(nn.Module):
    behavior_error: Tensor
    updates: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: IQLConfig, device: torch.device) -> None:
        super().__init__()
        self.config, self.scales = config, scales
        self.actor, self.critic = Actor(spec, model, scales), Critic(spec, model, scales)
        self.target, self.average = target_of(self.critic), target_of(self.actor)
        self.value = mlp(self.critic.encoder.output_size, model.head_sizes, 1, model.layer_norm)
        # Predicts the logged action. How well it can says how far advantages are to be trusted.
        self.behavior = mlp(self.actor.encoder.output_size, model.head_sizes[:1], spec.actions.size)
        self.register_buffer("behavior_error", torch.zeros(()))  # so it only clones while the critic knows nothing
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.to(device)
        self.optimizer = adam(
            [
                *self.actor.rates(config.actor_lr, config.memory_lr_scale),
                *self.critic.rates(config.critic_lr, config.memory_lr_scale),
                (self.value, config.critic_lr),
                (self.behavior, config.critic_lr),
            ]
        )

    def policy(self) -> Policy:
        return Policy.of(self.average)

    def explorer(self) -> Actor:
        return self.actor

    def update(self, batch: Batch) -> Terms:
        losses, metrics = self.losses(batch)
        descend(self.optimizer, losses)
        follow(self.target, self.critic, self.config.tau)
        average_in(self.average, self.actor, self.updates)
        self.behavior_error.lerp_(losses["behavior_loss"].detach(), ERROR_SMOOTHING)
        return {name: value.detach() for name, value in (losses | metrics).items()}

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        """The terms to minimise, and further figures to log. Q is only ever asked about logged actions."""
        config, logged, mask = self.config, batch.actions[:, :, None], batch.mask
        q = self.critic.head(self.critic.encoder.encode(batch)[:, :-1], logged).squeeze(-1)  # [2, B, T]
        with torch.no_grad():
            features = self.target.encoder.encode(batch)  # [B, T+1, F]
            target_q = self.target.head(features[:, :-1], logged).amin(0).squeeze(-1)  # [B, T]
        value = self.value(features).squeeze(-1)  # [B, T+1]
        target = config.target(batch, config.rewards(batch, self.scales), value[:, 1:].detach())

        seen, advantage = self.actor.encoder.encode(batch)[:, :-1], target_q - value[:, :-1].detach()
        if config.standardize_advantages:
            # Where the history fixes the action, an advantage is only the critic's noise.
            free = (self.behavior_error / max(self.scales.action_variance, 1e-6) - FIT_ERROR).clamp(0, 1).sqrt()
            scores = (advantage - masked_mean(advantage, mask)) / masked_std(advantage, mask).clamp(min=1e-6)
            advantage = free * scores.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        weights = (config.beta * advantage).clamp(max=math.log(LARGEST_WEIGHT)).exp()
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q)),
            "value_loss": expectile_loss(value[:, :-1], target_q, mask, config.expectile),
            **cloning_losses(self.actor.head(seen), batch.actions, mask, weights),
            "behavior_loss": masked_mse(self.behavior(seen.detach()).tanh(), batch.actions, mask),
        }
        return losses, {"q": masked_mean(q.mean(0), mask), "mean_weight": masked_mean(weights, mask)}
