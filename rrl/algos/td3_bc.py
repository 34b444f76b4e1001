"""TD3+BC with memory and ReBRAC's changes, for continuous actions. docs/td3_bc.md gives the losses as formulas."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rrl.algos.common import register_algorithm
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.algos.common.trust_region import TrustRegionConfig, TrustRegionLearner
from rrl.config import Config, ModelConfig, TaskInfo, TrainConfig, setting
from rrl.config.resolve import head_width
from rrl.core import require
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import masked_mean, masked_mse, td_loss, td_target
from rrl.nn import action_std
from rrl.nn.actors.gaussian import Gaussian

NOISE, NOISE_LIMIT = 0.2, 0.5  # target policy smoothing, on actions within ±1
SATURATION, SATURATION_WEIGHT = 2.5, 0.01  # before the tanh, whose value there is 0.987


@dataclass(frozen=True, kw_only=True)
class TD3BCConfig(TrustRegionConfig):
    target_penalty: float = setting(0.05, at_least=0)  # on the next action's squared distance from the behaviour's
    average_policy: bool = setting(True, added=True)  # save a running average of the actor's weights
    # The rest give the published algorithms.
    alpha: float | None = setting(None, above=0)  # if set, TD3+BC's fixed balance replaces the trust region
    actor_penalty: float | None = setting(None, at_least=0, added=True)  # if set, ReBRAC's does, with this β₁
    critic_penalty: float = setting(0.0, at_least=0, added=True)  # ReBRAC's β₂, for the next logged action
    actor_every: int = setting(1, at_least=1, added=True)  # updates between steps of the actor and of the targets
    target_actor: bool = setting(False, added=True)  # take the next action from a target network

    @property
    def has_schedule(self) -> bool:
        return self.actor_every > 1

    @property
    def has_fixed_balance(self) -> bool:
        return self.alpha is not None or self.actor_penalty is not None

    def check(self, train: TrainConfig) -> None:
        super().check(train)
        both = self.alpha is not None and self.actor_penalty is not None
        require(not both, "algo.alpha and algo.actor_penalty both weigh imitation. Set one of them to null.")

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        return super().auto(task, config) | {"model.head_sizes": [head_width(task)] * 3}  # ReBRAC's depth

    def advice(self, task: TaskInfo) -> str:
        fixed = " algo.alpha=null" * bool(self.alpha) + " algo.actor_penalty=null" * (self.actor_penalty is not None)
        return f"staying closer to the data: {self.stronger_imitation(task)}{fixed}"


class TD3BC(TrustRegionLearner[TD3BCConfig]):
    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: TD3BCConfig) -> None:
        super().__init__(spec, scales, model, config)
        self.target_actor = frozen_copy(self.actor) if config.target_actor else None
        if config.average_policy:
            self.average_weights()
        self.uses_behavior = bool(config.target_penalty or (config.imitation and not config.has_fixed_balance))

    @property
    def moves_actor(self) -> bool:
        return (self.updates_made + 1) % self.config.actor_every == 0

    def after_step(self, metrics: Scalars) -> None:
        super().after_step(metrics)
        if self.moves_actor:
            polyak_update(self.target, self.critic, self.config.tau)
            if self.target_actor:
                polyak_update(self.target_actor, self.actor, self.config.tau)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        mask, others = batch.mask, [self.target_actor] if self.target_actor else []
        features, critic_features, target_features, *slow_features = self.features(batch, *others)  # each [B, T+1, F]
        history = self.critic.head.project(critic_features[:, :-1])  # [critics, B, T, W]
        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [critics, B, T]
        if self.target_actor:
            next_pi = self.target_actor.head(slow_features[0][:, 1:])
            pi = self.actor.head(features[:, :-1]) if self.moves_actor else None
        else:
            output = self.actor.head(features)
            pi, next_pi = output[:, :-1], output[:, 1:]
        predicted = self.behavior(features) if self.uses_behavior else None  # [B, T+1, A]

        target = self._target(batch, target_features, self.actor.head.act(next_pi), predicted)
        losses = {"td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q))}
        metrics = {"q": masked_mean(q.mean(0), mask)}
        if predicted is not None:
            losses["behavior_loss"] = self.behavior.loss(predicted[:, :-1], batch)
        if pi is None or not self.moves_actor:
            return losses, metrics
        actor_losses, actor_metrics = self._actor_losses(batch, history, pi, predicted)
        return losses | actor_losses, metrics | actor_metrics

    def _actor_losses(
        self, batch: Batch, history: Tensor, pi: Tensor, predicted: Tensor | None
    ) -> tuple[Scalars, Scalars]:
        """For the actor's output `pi` `[B, T, 2A]`. The critic is frozen here, so that they train only the actor."""
        config, mask, actions = self.config, batch.mask, self.actor.head.act(pi)
        if config.has_fixed_balance:
            values = self.critic.head.score(history, actions[:, :, None], frozen=True).squeeze(-1)
            value = values.amin(0) if config.alpha is None else values[0]  # TD3 takes the first critic
            scale = (config.alpha or 1) / self.batch_mean(value.abs(), mask).clamp(min=1e-6)
            weight = 1 if config.actor_penalty is None else config.actor_penalty * self.spec.actions.size
            losses = {"actor_loss": -scale * masked_mean(value, mask)}
            if not isinstance(self.actor.head, Gaussian):
                return losses | self.actor.head.losses(pi, batch, weight), {}
            return losses | {"imitation_loss": weight * masked_mse(actions, batch.actions, mask)}, {}
        if config.imitation and predicted is not None:
            losses, metrics = self.constrained_losses(batch, history, pi, actions, actions, predicted[:, :-1])
        else:
            value = self.critic.head.score(history, actions[:, :, None], frozen=True).amin(0).squeeze(-1)
            losses, metrics = {"actor_loss": -masked_mean(value, mask) / self.batch_std(value, mask)}, {}
        if not isinstance(self.actor.head, Gaussian):
            return losses, metrics
        # Deep in tanh's flat part the gradient vanishes, and the actor could not follow a critic that changes its mind.
        excess = (pi.chunk(2, -1)[0].abs() - SATURATION).relu()
        losses["actor_loss"] = losses["actor_loss"] + SATURATION_WEIGHT * masked_mean(excess.square().sum(-1), mask)
        std = action_std(pi)  # only sampled actions use it
        return losses | {"spread_loss": masked_mse(std, torch.full_like(std, NOISE), mask)}, metrics

    @torch.no_grad()
    def _target(self, batch: Batch, features: Tensor, next_actions: Tensor, predicted: Tensor | None) -> Tensor:
        """`[B, T]`, from the lowest critic near `next_actions` `[B, T, A]`, less their distance from the log's."""
        config = self.config
        noise = (NOISE * torch.randn_like(next_actions[:, :, None])).clamp(-NOISE_LIMIT, NOISE_LIMIT)
        noisy = (next_actions[:, :, None] + noise).clamp(-1, 1)  # [B, T, 1, A]
        value = self.target.head(features[:, 1:], noisy).amin(0).squeeze(-1)
        if predicted is not None:
            value = value - config.target_penalty * (next_actions - predicted[:, 1:]).square().mean(-1)
        if config.critic_penalty:
            value = (
                value - config.critic_penalty * (noisy[:, :, 0] - batch.next_actions).square().sum(-1) * batch.has_next
            )
        return td_target(self.scaled_rewards(batch), batch.terminated, value, config.gamma)


register_algorithm("td3_bc", TD3BCConfig, continuous=TD3BC)
