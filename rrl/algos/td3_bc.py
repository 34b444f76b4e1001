"""TD3+BC with memory and ReBRAC's changes, for continuous actions. docs/td3_bc.md gives the losses as formulas."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rrl.algos.common import ActorConfig, CriticConfig, Learner, default_imitation, register_algorithm
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.config import Config, ModelConfig, TaskInfo, setting
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import ERROR_SMOOTHING, imitation_weight, masked_mean, masked_mse, td_loss, td_target
from rrl.nn import Actor, Critic, action_std, encode, greedy_action, mlp

NOISE, NOISE_LIMIT = 0.2, 0.5  # target policy smoothing, on actions within ±1


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(ActorConfig, CriticConfig):
    imitation: float = setting(auto=True, at_least=0)  # the factor on the adaptive imitation weight
    alpha: float | None = setting(None, above=0)  # if set, the published fixed balance replaces that weight
    target_penalty: float = setting(0.05, at_least=0)  # on the next action's squared distance from the behaviour's

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        own = {"algo.imitation": default_imitation(task), "model.head_sizes": [task.by_size(64, 256)] * 3}  # ReBRAC's
        return super().auto(task, config) | own

    def advice(self, task: TaskInfo) -> str:
        stronger = f"algo.imitation={5 * self.imitation or default_imitation(task):g}"
        return f"staying closer to the data: {stronger}" + " algo.alpha=null" * bool(self.alpha)


class TD3BC(Learner[TD3BCConfig]):
    traceable = True
    behavior_error: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: TD3BCConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor, self.critic = Actor(spec, model, scales), Critic(spec, model, scales)
        self.target = frozen_copy(self.critic)
        self.average_weights()
        # Predicts the logged action. Its error sets the weight of imitation.
        self.behavior = mlp(self.actor.encoder.output_size, model.head_sizes[:1], spec.actions.size)
        self.register_buffer("behavior_error", torch.tensor(scales.action_variance))

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        actor_lr, critic_lr, scale = self.config.actor_lr, self.config.critic_lr, self.config.memory_lr_scale
        actor, critic = self.actor.learning_rates(actor_lr, scale), self.critic.learning_rates(critic_lr, scale)
        return [*actor, *critic, (self.behavior, critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        polyak_update(self.target, self.critic, self.config.tau)
        self.behavior_error.lerp_(metrics["behavior_loss"], ERROR_SMOOTHING)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        config, mask = self.config, batch.mask
        features, critic_features, target_features = encode(batch, self.actor, self.critic, self.target)  # [B, T+1, F]
        pi = self.actor.head(features)
        actions, predicted = greedy_action(pi), self.behavior(features.detach()).tanh()  # [B, T+1, A]
        history = self.critic.head.project(critic_features[:, :-1])  # [2, B, T, W]
        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [2, B, T]
        target = self._target(batch, target_features, actions[:, 1:], predicted[:, 1:])

        # The critic is frozen here, so that the actor's loss trains only the actor.
        value = self.critic.head.score(history, actions[:, :-1, None], frozen=True).amin(0).squeeze(-1)
        if config.alpha is None:
            q_scale = self.batch_std(value, mask)
            weight = config.imitation * imitation_weight(self.behavior_error, self.scales.action_variance)
        else:
            q_scale = self.batch_mean(value.abs(), mask).clamp(min=1e-6) / config.alpha
            weight = torch.ones_like(q_scale)
        std = action_std(pi[:, :-1])  # only sampled actions use it
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q)),
            "actor_loss": -masked_mean(value, mask) / q_scale,
            "imitation_loss": weight * masked_mse(actions[:, :-1], batch.actions, mask),
            "spread_loss": masked_mse(std, torch.full_like(std, NOISE), mask),
            "behavior_loss": masked_mse(predicted[:, :-1], batch.actions, mask),
        }
        return losses, {"q": masked_mean(q.mean(0), mask), "imitation_weight": weight}

    @torch.no_grad()
    def _target(self, batch: Batch, features: Tensor, next_actions: Tensor, next_predicted: Tensor) -> Tensor:
        """`[B, T]`, from the lower twin near `next_actions` `[B, T, A]`, less their distance from the behaviour's."""
        noise = (NOISE * torch.randn_like(next_actions[:, :, None])).clamp(-NOISE_LIMIT, NOISE_LIMIT)
        noisy = (next_actions[:, :, None] + noise).clamp(-1, 1)  # [B, T, 1, A]
        next_value = self.target.head(features[:, 1:], noisy).amin(0).squeeze(-1)
        next_value = next_value - self.config.target_penalty * (next_actions - next_predicted).square().mean(-1)
        return td_target(self.scaled_rewards(batch), batch.terminated, next_value, self.config.gamma)


register_algorithm("td3_bc", TD3BCConfig, continuous=TD3BC)
