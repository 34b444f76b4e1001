"""Behaviour cloning with memory, for either kind of action. docs/bc.md gives the losses as formulas."""

import torch
from torch import Tensor, nn

from rrl.algos.config import BCConfig
from rrl.algos.optim import adam, average_in, descend, target_of
from rrl.losses.imitation import cloning_losses
from rrl.losses.masked import masked_mean
from rrl.nn.encoder import ModelConfig
from rrl.nn.networks import Actor
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec, Terms


class BC(nn.Module):
    updates: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: BCConfig, device: torch.device) -> None:
        super().__init__()
        self.spec = spec
        self.actor = Actor(spec, model, scales)
        self.average = target_of(self.actor)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.to(device)
        self.optimizer = adam(self.actor.rates(config.actor_lr, config.memory_lr_scale))

    def policy(self) -> Policy:
        return Policy.of(self.average)

    def explorer(self) -> Actor:
        return self.actor

    def update(self, batch: Batch) -> Terms:
        losses, _ = self.losses(batch)
        descend(self.optimizer, losses)
        average_in(self.average, self.actor, self.updates)
        return {name: value.detach() for name, value in losses.items()}

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        output = self.actor(batch)[:, :-1]  # [B, T, 2A], or the logits [B, T, size]
        if not self.spec.discrete:
            return cloning_losses(output, batch.actions, batch.mask), {}
        branches = zip(self.spec.choices.split(output), self.spec.choices.scores_at(output, batch.actions), strict=True)
        surprise = torch.stack([logits.logsumexp(-1) - logged for logits, logged in branches]).sum(0)  # [B, T]
        return {"imitation_loss": masked_mean(surprise, batch.mask)}, {}
