"""Fitted Q evaluation with a memory of its own. docs/offline_evaluation.md gives the method.

Le et al. 2019, "Batch Policy Learning under Constraints".
"""

import torch
from torch import Tensor, nn

from rrl.algos.common import adam, frozen_copy, gradient_step, polyak_update
from rrl.config import ModelConfig
from rrl.data import Batch, Scales, Spec
from rrl.losses import masked_mean, multi_step_target, td_loss
from rrl.nn import HistoryEncoder, mlp

RESAMPLES = 8  # further outputs of Q, each of which weighs the episodes in its own way
RATE, TAU, LOOK_AHEAD = 1e-3, 0.1, 8
REWARD_SCALE = 0.1
RARE_LABEL, FAR_DEVIATIONS, LEAST_LOG_DEVIATION = 0.02, 3.0, -3.0


class Values(nn.Module):
    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales) -> None:
        super().__init__()
        self.encoder, self.spec = HistoryEncoder(spec, model, scales), spec
        self.q_head = mlp(self.encoder.output_size + spec.actions.size, model.head_sizes, 1 + RESAMPLES, normalise=True)
        self.behavior_head = mlp(self.encoder.output_size, model.head_sizes[:1], 1, normalise=True)

    def q(self, features: Tensor, actions: Tensor) -> Tensor:
        """The policy's Q `[1 + RESAMPLES, *steps]` of `actions` `[*steps, *action]`."""
        actions = self.spec.choices.one_hot(actions).to(features.dtype) if self.spec.discrete else actions
        return self.q_head(torch.cat([features, actions], -1)).movedim(-1, 0)

    def behavior(self, features: Tensor) -> Tensor:
        """The value `[*steps]` of going on as the logs did."""
        return self.behavior_head(features).squeeze(-1)


class FQE(nn.Module):
    def __init__(
        self,
        spec: Spec,
        scales: Scales,
        model: ModelConfig,
        gamma: float,
        bounds: tuple[float, float],
        device: torch.device,
    ) -> None:
        """No value can lie outside `bounds`, which are in the user's units."""
        super().__init__()
        self.spec, self.gamma = spec, gamma
        self.shift, self.unit = scales.reward_shift, scales.reward_std / REWARD_SCALE
        self.offset = self.shift and self.shift / (1 - gamma)
        self.low, self.high = ((bound - self.offset) / self.unit for bound in bounds)
        self.values = Values(spec, model, scales)
        self.target = frozen_copy(self.values)
        # The logged action's distribution: a softmax, or a Gaussian's means and log-deviations.
        self.behavior_policy = mlp(
            self.values.encoder.output_size, model.head_sizes[:1], spec.actions.size * (2 - spec.discrete)
        )
        self.to(device)
        self.optimizer = adam([(self.values, RATE), (self.behavior_policy, RATE)])

    def in_user_units(self, value: Tensor) -> Tensor:
        return value.clamp(self.low, self.high).double() * self.unit + self.offset

    def update(self, batch: Batch, chosen: Tensor, weights: Tensor) -> None:
        """`chosen` `[B, T+1, *action]` are the policy's actions; the rows weigh `weights` `[1 + RESAMPLES, B]`."""
        features = self.values.encoder.encode(batch)[:, :-1]
        with torch.no_grad():
            later, rewards = self.target.encoder.encode(batch)[:, 1:], (batch.rewards - self.shift) / self.unit
            # For as long as the log does what the policy would, its rewards are the policy's too.
            agrees = (chosen[:, :-1] == batch.actions).reshape(*rewards.shape, -1).all(-1) & batch.mask
            next_q = self.target.q(later, chosen[:, 1:]).clamp(self.low, self.high)
            reward, ended, agrees = (part.expand_as(next_q) for part in (rewards, batch.terminated, agrees))
            target = multi_step_target(
                reward, ended, next_q, agrees, self.gamma, LOOK_AHEAD if self.spec.discrete else 1
            )
            logged = multi_step_target(
                rewards, batch.terminated, self.target.behavior(later), batch.mask, self.gamma, LOOK_AHEAD
            )
        errors = (self.values.q(features, batch.actions) - target).square() * weights[..., None]
        losses = {
            "policy": masked_mean(errors.mean(0), batch.mask),
            "behavior": 0.1 * td_loss(self.values.behavior(features), logged, batch.mask),
            "behavior_policy": masked_mean(
                self._negative_log_likelihood(features.detach(), batch.actions)[0], batch.mask
            ),
        }
        gradient_step(self.optimizer, losses)
        polyak_update(self.target, self.values, TAU)

    def share_unlike_the_logs(self, batch: Batch, chosen: Tensor) -> Tensor:
        """Of the batch's steps, those where the logs would hardly ever have taken the policy's action."""
        rare = self._negative_log_likelihood(self.values.encoder.encode(batch)[:, :-1], chosen[:, :-1])[1]
        return masked_mean(rare.float(), batch.mask)

    def _negative_log_likelihood(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Both `[B, T]`: the negative log-likelihood of `actions` under the behaviour, and whether they are rare."""
        output = self.behavior_policy(features)
        if self.spec.discrete:
            choices = self.spec.choices
            scores = torch.cat([branch.log_softmax(-1) for branch in choices.split(output)], -1)
            likelihood = torch.stack(choices.scores_at(scores, actions))
            usual = torch.stack([branch.amax(-1) for branch in choices.split(scores)])
            return -likelihood.sum(0), ((likelihood - usual).exp() < RARE_LABEL).any(0)
        mean, spread = output.chunk(2, -1)
        log_deviation = LEAST_LOG_DEVIATION * spread.sigmoid()
        distance = ((actions - mean) / log_deviation.exp()).square().mean(-1)
        return distance / 2 + log_deviation.mean(-1), distance > FAR_DEVIATIONS**2
