"""Implicit Q-learning with memory, for either kind of action. docs/iql.md gives the losses as formulas."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from rrl.algos.common import BehaviorModel, EnsembleConfig, Learner, OfflineConfig, register_algorithm
from rrl.algos.common.behavior import unexplained_share
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.config import Config, ModelConfig, TaskInfo, TrainConfig, setting
from rrl.core import UserError, require
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import cross_entropy, expectile_loss, masked_mean, td_loss, td_target
from rrl.nn import Actor, Critic, QNetwork, action_std, encode, greedy_action, mlp

MAX_WEIGHT = 100.0
FIT_ERROR = 0.05  # the share of the actions' variance that stays unexplained even for a deterministic policy
MAX_ADVANTAGE = 3.0  # in standard deviations; without it, a few of the critic's errors would take all the weight


@dataclass(frozen=True, kw_only=True)
class IQLConfig(OfflineConfig, EnsembleConfig):
    any_actor = True
    expectile: float = setting(0.8, above=0, below=1)  # 0.5 values the behaviour, and nearer 1 its best actions
    beta: float = setting(3.0, at_least=0)  # how much more a better action is copied; 0 is plain cloning
    standardize_advantages: bool = True
    average_policy: bool = setting(True, added=True)  # save a running average of the actor's weights
    # The rest give the published algorithm.
    likelihood: bool = setting(False, added=True)  # fit a Gaussian of constant width, in place of least squares
    decay_steps: int | None = setting(None, at_least=1, added=True)  # the actor's rate falls to 0 over these updates

    @property
    def has_schedule(self) -> bool:
        return self.decay_steps is not None

    def check(self, train: TrainConfig) -> None:
        super().check(train)
        if self.decay_steps and (train.steps or 0) > self.decay_steps:
            problem = f"The actor stops learning after algo.decay_steps={self.decay_steps} updates"
            raise UserError(
                f"{problem}, so train.steps cannot be higher. Start a longer run, with train.init_from if you like."
            )

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        require(not self.likelihood or config.model.actor == "gaussian", "algo.likelihood needs model.actor=gaussian.")
        if task.discrete:  # the cross-entropy is a likelihood either way
            self.require_continuous_for((), {}, {})
        return super().auto(task, config)

    def advice(self, task: TaskInfo) -> str:
        return f"staying closer to the data: algo.beta={self.beta / 3:g}"


class _SharedIQL(Learner[IQLConfig]):
    """The networks and the advantage weights, which are the same for both kinds of action."""

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: IQLConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor = Actor(spec, model, scales)
        self.critic: Any = (
            QNetwork(spec.for_critics, model, scales)
            if spec.discrete
            else Critic(spec, model, scales, config.num_critics)
        )
        self.target = frozen_copy(self.critic)
        if config.likelihood and not spec.discrete:  # the standard deviation then follows the last layer's bias alone
            nn.init.zeros_(self.actor.last_layer.weight[spec.actions.size :])
        if config.average_policy:
            self.average_weights()
        self.value = mlp(self.critic.encoder.output_size, model.head_sizes, 1, model.layer_norm)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        actor_lr, critic_lr, scale = self.config.actor_lr, self.config.critic_lr, self.config.memory_lr_scale
        actor, critic = self.actor.learning_rates(actor_lr, scale), self.critic.learning_rates(critic_lr, scale)
        return [*actor, *critic, (self.value, critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        polyak_update(self.target, self.critic, self.config.tau)
        if steps := self.config.decay_steps:
            share = (1 + math.cos(math.pi * min((self.updates_made + 1) / steps, 1))) / 2
            rates = self.actor.learning_rates(share * self.config.actor_lr, self.config.memory_lr_scale)
            for group, (_, rate) in zip(self.optimizer.param_groups, rates, strict=False):  # the actor's come first
                group["lr"] = rate

    def weights(self, advantage: Tensor, mask: Tensor, trust: Tensor | float = 1.0) -> Tensor:
        """`[B, T]`: how much each logged action is copied. `trust` scales a standardised advantage."""
        if self.config.standardize_advantages:
            spread = self.batch_std(advantage, mask, at_least=1e-6)
            advantage = (advantage - self.batch_mean(advantage, mask)) / spread
            advantage = trust * advantage.clamp(-MAX_ADVANTAGE, MAX_ADVANTAGE)
        return (self.config.beta * advantage).clamp(max=math.log(MAX_WEIGHT)).exp()


class IQL(_SharedIQL):
    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: IQLConfig) -> None:
        super().__init__(spec, scales, model, config)
        # Its error sets how far advantages are trusted. It starts at zero, to only clone while the critic is untrained.
        self.behavior = BehaviorModel(self.actor.encoder.output_size, spec, model, initial_error=0)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return [*super().learning_rates(), (self.behavior, self.config.critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        super().after_step(metrics)
        if self.config.standardize_advantages:
            self.behavior.record(metrics["behavior_loss"])

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        """Q is evaluated only at logged actions."""
        config, logged, mask = self.config, batch.actions[:, :, None], batch.mask
        features, critic_features, target_features = encode(batch, self.actor, self.critic, self.target)  # [B, T+1, F]
        q = self.critic.head(critic_features[:, :-1], logged).squeeze(-1)  # [critics, B, T]
        with torch.no_grad():
            target_q = self.target.head(target_features[:, :-1], logged).amin(0).squeeze(-1)  # [B, T]
        value = self.value(target_features).squeeze(-1)  # [B, T+1]
        target = td_target(self.scaled_rewards(batch), batch.terminated, value[:, 1:].detach(), config.gamma)

        # Where the history determines the action, an advantage is only the critic's noise.
        unexplained = (unexplained_share(self.behavior.error, self.scales.action_variance) - FIT_ERROR).clamp(min=0)
        features, weights = features[:, :-1], self.weights(target_q - value[:, :-1].detach(), mask, unexplained.sqrt())
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q)),
            "value_loss": expectile_loss(value[:, :-1], target_q, mask, config.expectile),
            **self._cloning_losses(self.actor.head(features), batch, weights),
        }
        if config.standardize_advantages:
            losses["behavior_loss"] = self.behavior.loss(self.behavior(features), batch)
        return losses, {"q": masked_mean(q.mean(0), mask), "mean_weight": masked_mean(weights, mask)}

    def _cloning_losses(self, pi: Tensor, batch: Batch, weights: Tensor) -> Scalars:
        """For the actor's output `pi` `[B, T, 2A]` and `weights` `[B, T]`."""
        if not self.config.likelihood:
            return self.actor.head.losses(pi, batch, weights)
        std = action_std(self.actor.last_layer.bias)
        log_density = Normal(greedy_action(pi), std, validate_args=False).log_prob(batch.actions).sum(-1)
        return {"imitation_loss": -masked_mean(weights * log_density, batch.mask)}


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
