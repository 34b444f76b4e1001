"""Double DQN with memory, for discrete actions. docs/dqn.md gives the loss as a formula."""

import torch
from torch import Tensor, nn

from rrl.algos.config import CriticConfig
from rrl.algos.optim import adam, average_in, descend, follow, target_of
from rrl.losses.masked import masked_mean
from rrl.losses.td import double_q_value, td_loss
from rrl.nn.encoder import ModelConfig
from rrl.nn.networks import Actor
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec, Terms


class DQN(nn.Module):
    updates: Tensor

    def __init__(
        self, spec: Spec, scales: Scales, model: ModelConfig, config: CriticConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.config, self.scales, self.choices = config, scales, spec.choices
        self.critic = Actor(spec, model, scales)
        self.target = target_of(self.critic)
        # Where actions are nearly as good, the argmax flips with each update's noise. Its average acts.
        self.average = target_of(self.critic)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.to(device)
        self.optimizer = adam(self.critic.rates(config.critic_lr, config.memory_lr_scale))

    def policy(self) -> Policy:
        return Policy.of(self.average)

    def explorer(self) -> Actor:
        return self.critic

    def update(self, batch: Batch) -> Terms:
        losses, metrics = self.losses(batch)
        descend(self.optimizer, losses)
        follow(self.target, self.critic, self.config.tau)
        average_in(self.average, self.critic, self.updates)
        return {name: value.detach() for name, value in (losses | metrics).items()}

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        """The terms to minimise, and further figures to log."""
        return self.td_terms(batch, self.critic(batch))

    def td_terms(self, batch: Batch, all_q: Tensor) -> tuple[Terms, Terms]:
        """From the critic's `all_q` `[B, T+1, size]`. An action's Q is the sum over its branches."""
        q = torch.stack(self.choices.scores_at(all_q[:, :-1], batch.actions)).sum(0)  # [B, T]
        with torch.no_grad():
            branches = map(self.choices.split, (all_q[:, 1:], self.target(batch)[:, 1:]))
            next_value = torch.stack(list(map(double_q_value, *branches))).sum(0)
            target = self.config.target(batch, self.config.rewards(batch, self.scales), next_value)
        return {"td_loss": td_loss(q, target, batch.mask)}, {"q": masked_mean(q, batch.mask)}
