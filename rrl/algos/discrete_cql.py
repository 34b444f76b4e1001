"""Conservative Q-learning with memory, for discrete actions: double DQN with the penalty."""

import torch
from torch import Tensor, nn

from rrl.algos.cql_config import CQLConfig
from rrl.algos.multipliers import Multiplier
from rrl.algos.optim import adam, descend, follow, target_of
from rrl.losses.cql import cql_penalty
from rrl.losses.masked import masked_mean
from rrl.losses.td import double_q_value, td_loss, td_target
from rrl.nn.encoder import ModelConfig
from rrl.nn.networks import Actor
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec

Terms = dict[str, Tensor]

AVERAGING = 10  # the policy's weights are a mean over about the last tenth of the updates


class DiscreteCQL(nn.Module):
    updates: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: CQLConfig, device: torch.device) -> None:
        super().__init__()
        self.config, self.scales = config, scales
        self.critic = Actor(spec, model, scales)
        self.target = target_of(self.critic)
        # Where actions are nearly as good, the argmax flips with each update's noise. Its average acts.
        self.average = target_of(self.critic)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.lagrange = Multiplier(1.0)
        self.to(device)
        rate = config.critic_lr
        self.optimizer = adam(
            [
                (self.critic.encoder, rate * config.memory_lr_scale),
                (self.critic.head, rate),
                (self.lagrange, rate),
            ]
        )

    def policy(self) -> Policy:
        return Policy.of(self.average)

    def update(self, batch: Batch) -> Terms:
        losses, metrics = self.losses(batch)
        descend(self.optimizer, losses)
        follow(self.target, self.critic, self.config.tau)
        follow(self.average, self.critic, AVERAGING / (AVERAGING + self.updates))
        self.updates += 1
        self.lagrange.keep_in_range()
        return {name: value.detach() for name, value in (losses | metrics).items()}

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        """The terms to minimise, and further figures to log."""
        all_q = self.critic(batch)  # [B, T+1, n]
        q = all_q[:, :-1].gather(-1, batch.actions[..., None]).squeeze(-1)  # [B, T]
        with torch.no_grad():
            next_value = double_q_value(all_q[:, 1:], self.target(batch)[:, 1:])
            rewards = self.config.scale_rewards(batch.rewards, self.scales)
            target = td_target(rewards, batch.terminated, next_value, self.config.gamma)
        penalty = masked_mean(cql_penalty(all_q[:, :-1], q), batch.mask)
        losses = {
            "td_loss": td_loss(q, target, batch.mask),
            "penalty_loss": self.config.penalty_weight * self.lagrange() * penalty,
        }
        metrics = {"q": masked_mean(q, batch.mask), "penalty": penalty}
        if self.config.lagrange_threshold is not None:
            losses["lagrange_loss"] = self.lagrange.loss(penalty - self.config.lagrange_threshold)
            metrics["lagrange"] = self.lagrange()
        return losses, metrics
