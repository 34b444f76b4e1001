"""Conservative Q-learning with memory, for discrete actions: double DQN with the penalty."""

import torch

from rrl.algos.config import CQLConfig
from rrl.algos.dqn import DQN
from rrl.algos.multipliers import Multiplier
from rrl.losses.cql import cql_penalty
from rrl.losses.masked import masked_mean
from rrl.nn.encoder import ModelConfig
from rrl.types import Batch, Scales, Spec, Terms


class DiscreteCQL(DQN):
    config: CQLConfig

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: CQLConfig, device: torch.device) -> None:
        super().__init__(spec, scales, model, config, device)
        self.lagrange = Multiplier(1.0).to(device)
        self.optimizer.add_param_group({"params": list(self.lagrange.parameters()), "lr": config.critic_lr})

    def update(self, batch: Batch) -> Terms:
        metrics = super().update(batch)
        self.lagrange.keep_in_range()
        return metrics

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        all_q = self.critic(batch)  # [B, T+1, size]
        losses, metrics = self.td_terms(batch, all_q)
        # The soft maximum over all combinations of branches is the sum of the branches' own.
        branches = self.choices.split(all_q[:, :-1]), self.choices.scores_at(all_q[:, :-1], batch.actions)
        penalty = metrics["penalty"] = masked_mean(torch.stack(list(map(cql_penalty, *branches))).sum(0), batch.mask)
        losses["penalty_loss"] = self.config.penalty_weight * self.lagrange() * penalty
        if self.config.lagrange_threshold is not None:
            losses["lagrange_loss"] = self.lagrange.loss(penalty - self.config.lagrange_threshold)
            metrics["lagrange"] = self.lagrange()
        return losses, metrics
