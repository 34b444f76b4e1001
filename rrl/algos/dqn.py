"""Double DQN with memory, for discrete actions. docs/dqn.md gives the loss as a formula."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rrl.algos.common import CriticConfig, Learner, MultiStepConfig, register_algorithm
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.config import Config, ModelConfig, TaskInfo, setting
from rrl.core import require
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import double_q_value, masked_mean, multi_step_target, td_loss
from rrl.nn import Actor, QNetwork, encode


@dataclass(frozen=True, kw_only=True)
class DQNConfig(MultiStepConfig):
    gamma: float = setting(0.98, at_least=0, at_most=1)  # nearer 1, the noise in Q exceeds the gaps between actions

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        # After a short burn-in the carry differs from that of a long episode, and an argmax is sensitive to that.
        return super().auto(task, config) | {
            "train.burn_in": 32,
            "train.steps": task.count_by_size(20_000, 50_000, 100_000, step=1_000),
        }


class DQN(Learner[Any]):
    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: CriticConfig) -> None:
        super().__init__(spec, scales, config)
        require(
            not spec.privileged, "This algorithm's critic is its policy, so it takes no env.privileged. Use algo=iql."
        )
        self.critic = QNetwork(spec, model, scales)
        self.target = frozen_copy(self.critic)
        self.average_weights()  # between nearly equal actions, the argmax flips with each update's noise

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return self.critic.learning_rates(self.config.critic_lr, self.config.memory_lr_scale)

    def explorer(self) -> Actor:
        return self.critic

    def after_step(self, metrics: Scalars) -> None:
        polyak_update(self.target, self.critic, self.config.tau)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        return self.td_terms(batch, *self.q_values(batch), self.config.n_step, self.config.td_lambda)

    def q_values(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The critic's and the target network's, both `[B, T+1, size]`."""
        features, target_features = encode(batch, self.critic, self.target)
        return self.critic.outputs(features, batch), self.target.outputs(target_features, batch)

    def td_terms(
        self, batch: Batch, all_q: Tensor, target_q: Tensor, steps: int = 1, lam: float | None = None
    ) -> tuple[Scalars, Scalars]:
        """An action's Q is the sum over its branches."""
        choices, mask = self.spec.choices, batch.mask
        q = torch.stack(choices.scores_at(all_q[:, :-1], batch.actions)).sum(0)  # [B, T]
        with torch.no_grad():
            branches = map(choices.split, (all_q[:, 1:], target_q[:, 1:]))
            next_value = torch.stack(list(map(double_q_value, *branches))).sum(0)
            rewards = self.scaled_rewards(batch)
            target = multi_step_target(rewards, batch.terminated, next_value, mask, self.config.gamma, steps, lam)
        return {"td_loss": td_loss(q, target, mask)}, {"q": masked_mean(q, mask)}


register_algorithm("dqn", DQNConfig, discrete=DQN)
