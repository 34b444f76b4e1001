"""TD3+BC with memory and ReBRAC's changes, for continuous actions. docs/td3_bc.md gives the losses as formulas."""

import torch
from torch import Tensor, nn

from rrl.algos.config import TD3BCConfig
from rrl.algos.optim import adam, average_in, descend, follow, target_of
from rrl.losses.imitation import ERROR_SMOOTHING, imitation_weight, q_spread
from rrl.losses.masked import masked_mean, masked_mse
from rrl.losses.td import td_loss
from rrl.nn.encoder import ModelConfig
from rrl.nn.heads import deviation, greedy_action, mlp
from rrl.nn.networks import Actor, Critic
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec, Terms

NOISE, NOISE_LIMIT = 0.2, 0.5  # on the target's action, within ±1


class TD3BC(nn.Module):
    behavior_error: Tensor
    updates: Tensor

    def __init__(
        self, spec: Spec, scales: Scales, model: ModelConfig, config: TD3BCConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.config, self.scales = config, scales
        self.actor, self.critic = Actor(spec, model, scales), Critic(spec, model, scales)
        self.target, self.average = target_of(self.critic), target_of(self.actor)
        # Predicts the logged action. How well it can sets the weight of imitation.
        self.behavior = mlp(self.actor.encoder.output_size, model.head_sizes[:1], spec.actions.size)
        self.register_buffer("behavior_error", torch.tensor(scales.action_variance))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.to(device)
        self.optimizer = adam(
            [
                *self.actor.rates(config.actor_lr, config.memory_lr_scale),
                *self.critic.rates(config.critic_lr, config.memory_lr_scale),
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
        """The terms to minimise, and further figures to log. Each history is encoded once."""
        config, mask = self.config, batch.mask
        features = self.actor.encoder.encode(batch)  # [B, T+1, F]
        pi = self.actor.head(features)
        actions, guess = greedy_action(pi), self.behavior(features.detach()).tanh()  # [B, T+1, A]
        history = self.critic.head.project(self.critic.encoder.encode(batch)[:, :-1])  # [2, B, T, W]
        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [2, B, T]
        target = self._target(batch, actions[:, 1:], guess[:, 1:])

        # The actor climbs the critic without training it.
        value = self.critic.head.score(history, actions[:, :-1, None], frozen=True).amin(0).squeeze(-1)
        if config.alpha is None:
            unit = q_spread(value, mask)
            weight = config.imitation * imitation_weight(self.behavior_error, self.scales.action_variance)
        else:
            unit = masked_mean(value.detach().abs(), mask).clamp(min=1e-6) / config.alpha
            weight = torch.ones_like(unit)
        spread = deviation(pi[:, :-1])  # only sampled actions use it
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q)),
            "actor_loss": -masked_mean(value, mask) / unit,
            "imitation_loss": weight * masked_mse(actions[:, :-1], batch.actions, mask),
            "spread_loss": masked_mse(spread, torch.full_like(spread, NOISE), mask),
            "behavior_loss": masked_mse(guess[:, :-1], batch.actions, mask),
        }
        return losses, {"q": masked_mean(q.mean(0), mask), "imitation_weight": weight}

    @torch.no_grad()
    def _target(self, batch: Batch, next_actions: Tensor, next_guess: Tensor) -> Tensor:
        """`[B, T]`, from the lower twin near `next_actions` `[B, T, A]`, less their distance from the behaviour's."""
        noise = (NOISE * torch.randn_like(next_actions[:, :, None])).clamp(-NOISE_LIMIT, NOISE_LIMIT)
        noisy = (next_actions[:, :, None] + noise).clamp(-1, 1)  # [B, T, 1, A]
        next_value = self.target.head(self.target.encoder.encode(batch)[:, 1:], noisy).amin(0).squeeze(-1)
        next_value = next_value - self.config.target_penalty * (next_actions - next_guess).square().mean(-1)
        return self.config.target(batch, self.config.rewards(batch, self.scales), next_value)
