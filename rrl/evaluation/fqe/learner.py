"""Fitted Q evaluation with a memory of its own. docs/offline_evaluation.md gives the method.

Le et al. 2019, "Batch Policy Learning under Constraints".
"""

import torch
from torch import Tensor, nn

from rrl.algos.common import BehaviorModel, adam, frozen_copy, gradient_step, polyak_update
from rrl.config import ModelConfig
from rrl.data import Batch, Episodes, Scales, Spec, measure_scales
from rrl.losses import masked_mean, multi_step_target, td_loss
from rrl.nn import HistoryEncoder, mlp
from rrl.registry import MEMORIES
from rrl.runtime.trace import Traced

RESAMPLES = 8  # extra outputs of Q for the bootstrap, each trained with its own random weights on the episodes
LEARNING_RATE, TAU, N_STEP, REWARD_SCALE = 1e-3, 0.1, 8, 0.1
# An action is out of distribution below this fraction of the likeliest one's probability, or this far from the mean.
RARE_RATIO, RARE_STDS = 0.02, 3.0
MIN_NOISE = 0.05  # of actions within ±1: the critic generalises this far, even from a deterministic behaviour


class Values(nn.Module):
    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales) -> None:
        super().__init__()
        self.encoder, self.spec = HistoryEncoder(spec, model, scales), spec
        self.q_head = mlp(self.encoder.output_size + spec.actions.size, model.head_sizes, 1 + RESAMPLES, normalise=True)
        self.behavior_head = mlp(self.encoder.output_size, model.head_sizes[:1], 1, normalise=True)
        # Random initial outputs would stay in the estimates as noise, most of all where those are extrapolated.
        for head in (self.q_head, self.behavior_head):
            nn.init.zeros_(head[-1].get_parameter("weight")[0])

    def q(self, features: Tensor, actions: Tensor) -> Tensor:
        """The policy's Q `[1 + RESAMPLES, *steps]` of `actions` `[*steps, *action]`."""
        actions = self.spec.choices.one_hot(actions).to(features.dtype) if self.spec.discrete else actions
        return self.q_head(torch.cat([features, actions], -1)).movedim(-1, 0)

    def behavior(self, features: Tensor) -> Tensor:
        """The behaviour policy's state value `[*steps]`."""
        return self.behavior_head(features).squeeze(-1)


def _value_bounds(episodes: Episodes, gamma: float) -> tuple[float, float]:
    """The lowest and highest possible values, in the user's units."""
    steps = 1 / (1 - gamma) if gamma < 1 else len(episodes.rewards)
    low, high = steps * float(episodes.rewards.min()), steps * float(episodes.rewards.max())
    return (min(low, 0), max(high, 0)) if episodes.terminated.any() else (low, high)


class FQE(nn.Module):
    def __init__(self, spec: Spec, episodes: Episodes, model: ModelConfig, gamma: float, device: torch.device) -> None:
        super().__init__()
        self.spec, self.gamma, scales = spec, gamma, measure_scales(episodes, spec)
        self.shift, self.unit = scales.reward_shift, scales.reward_std / REWARD_SCALE
        self.offset = self.shift and self.shift / (1 - gamma)
        self.low, self.high = ((bound - self.offset) / self.unit for bound in _value_bounds(episodes, gamma))
        self.values = Values(spec, model, scales)
        self.target = frozen_copy(self.values)
        self.behavior_policy = BehaviorModel(self.values.encoder.output_size, spec, model, scales.action_variance)
        self.to(device)
        self.optimizer = adam([(self.values, LEARNING_RATE), (self.behavior_policy, LEARNING_RATE)])
        self.update = Traced(self._update, device.type == "cpu" and not MEMORIES.plugin_of(model.name))

    def in_user_units(self, value: Tensor) -> Tensor:
        return value.clamp(self.low, self.high).double() * self.unit + self.offset

    def _update(self, batch: Batch, chosen: Tensor, weights: Tensor, baseline: Tensor) -> None:
        """`chosen` `[B, T+1, *action]`: the policy's actions. `weights` `[1 + RESAMPLES, B]`: bootstrap weights.

        `baseline` `[B, T]` marks the steps of the behaviour whose value is wanted.
        """
        baseline = baseline & batch.mask
        features, later = self.values.encoder.encode_with([self.target.encoder], batch)
        features = features[:, :-1]
        with torch.no_grad():
            later, rewards = later[:, 1:], (batch.rewards - self.shift) / self.unit
            # Multi-step targets are valid for as long as the logged actions are those that the policy would take.
            agrees = (chosen[:, :-1] == batch.actions).reshape(*rewards.shape, -1).all(-1) & batch.mask
            next_q = self.target.q(later, chosen[:, 1:]).clamp(self.low, self.high)
            reward, ended, agrees = (part.expand_as(next_q) for part in (rewards, batch.terminated, agrees))
            target = multi_step_target(reward, ended, next_q, agrees, self.gamma, N_STEP if self.spec.discrete else 1)
            next_value = self.target.behavior(later)
            behavior_target = multi_step_target(rewards, batch.terminated, next_value, baseline, self.gamma, N_STEP)
        errors = (self.values.q(features, batch.actions) - target).square() * weights[..., None]
        losses = {
            "policy": masked_mean(errors.mean(0), batch.mask),
            "behavior": 0.1 * td_loss(self.values.behavior(features), behavior_target, baseline),
            "cloning": self.behavior_policy.loss(self.behavior_policy(features), batch),
        }
        gradient_step(self.optimizer, losses)
        polyak_update(self.target, self.values, TAU)
        self.behavior_policy.record(losses["cloning"])

    def out_of_distribution_share(self, batch: Batch, chosen: Tensor) -> Tensor:
        """The fraction of the batch's steps where the behaviour policy would rarely take the policy's action."""
        predicted, chosen = self.behavior_policy(self.values.encoder.encode(batch)[:, :-1]), chosen[:, :-1]
        if self.spec.discrete:
            branches = zip(
                self.spec.choices.split(predicted), self.spec.choices.scores_at(predicted, chosen), strict=True
            )
            rare = torch.stack([(own - logits.amax(-1)).exp() < RARE_RATIO for logits, own in branches]).any(0)
        else:
            noise = self.behavior_policy.noise().clamp(min=MIN_NOISE)
            rare = ((chosen - predicted) / noise).square().mean(-1) > RARE_STDS**2
        return masked_mean(rare.float(), batch.mask)
