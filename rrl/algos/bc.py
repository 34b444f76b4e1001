"""Behaviour cloning with memory, for either kind of action. docs/bc.md gives the losses as formulas."""

from dataclasses import dataclass

from torch import nn

from rrl.algos.common import Learner, OfflineConfig, register_algorithm
from rrl.config import ModelConfig, TaskInfo
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import cross_entropy, masked_mean
from rrl.nn import Actor


@dataclass(frozen=True, kw_only=True)
class BCConfig(OfflineConfig):
    needs_rewards, clones, any_actor = False, True, True

    def advice(self, task: TaskInfo) -> str:
        return "learning from the rewards too: algo=cql"


class BC(Learner[BCConfig]):
    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: BCConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor = Actor(spec, model, scales)
        self.average_weights()

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return self.actor.learning_rates(self.config.actor_lr, self.config.memory_lr_scale)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        output = self.actor(batch)[:, :-1]  # [B, T, 2A], or the logits [B, T, size]
        if not self.spec.discrete:
            return self.actor.head.losses(output, batch), {}
        errors = cross_entropy(self.spec.choices.split(output), self.spec.choices.scores_at(output, batch.actions))
        return {"imitation_loss": masked_mean(errors, batch.mask)}, {}


register_algorithm("bc", BCConfig, continuous=BC, discrete=BC)
