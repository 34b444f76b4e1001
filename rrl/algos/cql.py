"""Conservative Q-learning with memory, for either kind of action. docs/cql.md gives the losses as formulas."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rrl.algos.common import register_algorithm
from rrl.algos.common.optim import Multiplier, polyak_update
from rrl.algos.common.trust_region import TrustRegionConfig, TrustRegionLearner
from rrl.algos.dqn import DQN
from rrl.config import Config, ModelConfig, TaskInfo, TrainConfig, setting
from rrl.core import UserError
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.losses import masked_mean, td_loss, td_target
from rrl.losses.cql import cql_penalty, draw_from_softmax, draw_steps, uniform_near

SAMPLED_SHARE = 0.25  # of a batch's steps get the `sampled` penalty
CANDIDATES = {"exact": 10, "sampled": 4}  # from each proposal: the paper's number, and one that learns as well
CONTINUOUS_PENALTY, DISCRETE_PENALTY = 0.03, 1.0  # the default weights
DETERMINISTIC_ERROR = 0.01  # a behaviour that is predicted with a smaller mean squared error is nearly deterministic
MAX_RADIUS = 0.5  # of the box around a logged action that the penalty then counts as logged, in units of ±1


@dataclass(frozen=True, kw_only=True)
class CQLConfig(TrustRegionConfig):
    penalty_weight: float = setting(auto=True, at_least=0)
    lagrange_threshold: float | None = None  # if set, a learned factor on the weight steers the penalty to this value
    # The rest, and actor_lr, imitation, history_dropout and num_critics, apply to continuous actions only.
    penalty: str = setting("sampled", choices=("exact", "sampled"))  # the same gradient on average, for less work
    num_repeat_actions: int = setting(
        auto=True, above=0, head_rows_each=3
    )  # candidates from each of the three proposals
    initial_temperature: float = setting(0.1, at_least=1e-6, at_most=1e6, added=True)  # of the entropy bonus
    backup_entropy: bool = setting(False, added=True)  # add the next step's entropy bonus to the TD target, as SAC does
    average_policy: bool = setting(True, if_absent=False)  # save a running average of the actor's weights

    def check(self, train: TrainConfig) -> None:
        super().check(train)
        if self.lagrange_threshold is not None and self.penalty_weight == 0:
            raise UserError("algo.lagrange_threshold scales algo.penalty_weight, which must then be above 0.")

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        values = super().auto(task, config) | {"algo.num_repeat_actions": CANDIDATES[self.penalty]}
        if not task.discrete:
            return values | {"algo.penalty_weight": CONTINUOUS_PENALTY}
        keys = ["actor_lr", "imitation", "history_dropout", "penalty", "num_repeat_actions", "average_policy"]
        keys += ["initial_temperature", "backup_entropy"]
        self.require_continuous_for(keys, values, {"imitation": 0, "penalty": "exact", "num_repeat_actions": 10})
        # Batches of whole episodes are large enough for the usual learning rate.
        lower_rate = {"algo.critic_lr": 3e-4} if config.train.slice_steps else {}
        return values | {"algo.penalty_weight": DISCRETE_PENALTY} | lower_rate

    def advice(self, task: TaskInfo) -> str:
        imitation = "" if task.discrete else f" or {self.stronger_imitation(task)}"
        return f"staying closer to the data: algo.penalty_weight={5 * self.penalty_weight or 1:g}{imitation}"


def penalty_terms(penalty: Tensor, lagrange: Multiplier, config: CQLConfig) -> tuple[Scalars, Scalars]:
    losses, metrics = {"penalty_loss": config.penalty_weight * lagrange() * penalty}, {"penalty": penalty}
    if config.lagrange_threshold is not None:
        losses["lagrange_loss"], metrics["lagrange"] = lagrange.loss(penalty - config.lagrange_threshold), lagrange()
    return losses, metrics


class CQL(TrustRegionLearner[CQLConfig]):
    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: CQLConfig) -> None:
        super().__init__(spec, scales, model, config)
        if config.average_policy:
            self.average_weights()
        self.temperature, self.lagrange = Multiplier(config.initial_temperature), Multiplier(1.0)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        config, shared = self.config, super().learning_rates()
        actor, critic, behavior = shared[:2], shared[2:-1], shared[-1]  # checkpoints keep the groups in this order
        return [*actor, (self.temperature, config.actor_lr), *critic, (self.lagrange, config.critic_lr), behavior]

    def after_step(self, metrics: Scalars) -> None:
        super().after_step(metrics)
        polyak_update(self.target, self.critic, self.config.tau)
        self.temperature.keep_in_range()
        self.lagrange.keep_in_range()

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        config, mask = self.config, batch.mask
        features, critic_features, target_features = self.features(batch)  # [B, T+1, F]
        pi = self.actor.head(features)  # [B, T+1, 2A]
        history = self.critic.head.project(critic_features[:, :-1])  # [critics, B, T, W]
        actions, log_prob = self.sample_with_density(pi, 1)  # [B, T+1, 1, A], [B, T+1, 1]
        greedy = self.actor.head.act(pi)  # [B, T+1, A]

        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [critics, B, T]
        # Sampled actions stray to where the penalty has lowered Q, and would pull all of Q down with them.
        next_actions = greedy[:, 1:, None] if config.imitation else actions[:, 1:]
        target = self._target(batch, target_features, next_actions, log_prob[:, 1:, 0])
        radius = MAX_RADIUS * bool(config.imitation) * (1 - self.behavior.error / DETERMINISTIC_ERROR).clamp(min=0)
        penalize = self._exact_penalty if config.penalty == "exact" else self._sampled_penalty
        losses, metrics = penalty_terms(penalize(history, pi.detach(), q, batch, radius), self.lagrange, config)
        losses = {"td_loss": td_loss(q, target.expand_as(q), mask.expand_as(q))} | losses

        if config.imitation:
            predicted = self.behavior(features[:, :-1])
            actor_losses, actor_metrics = self.constrained_losses(
                batch, history, pi[:, :-1], actions[:, :-1, 0], greedy[:, :-1], predicted
            )
            losses |= actor_losses | {"behavior_loss": self.behavior.loss(predicted, batch)}
            metrics |= actor_metrics
        else:  # the critic is frozen here, so that the actor's loss trains only the actor
            value = self.critic.head.score(history, actions[:, :-1], frozen=True).amin(0).squeeze(-1)
            losses["actor_loss"] = -masked_mean(value, mask)
        entropy = -masked_mean(log_prob[:, :-1, 0], mask)
        losses["actor_loss"] = losses["actor_loss"] - self.temperature() * entropy
        losses["temperature_loss"] = self.temperature.loss(-self.spec.actions.size - entropy)
        metrics |= {"q": masked_mean(q.mean(0), mask), "entropy": entropy, "temperature": self.temperature()}
        return losses, metrics

    @torch.no_grad()
    def _target(self, batch: Batch, features: Tensor, next_actions: Tensor, next_log_prob: Tensor) -> Tensor:
        """`[B, T]`, from the lowest critic at `next_actions` `[B, T, 1, A]`."""
        next_value = self.target.head(features[:, 1:], next_actions).amin(0).squeeze(-1)
        if self.config.backup_entropy:
            next_value = next_value - self.temperature() * next_log_prob
        return td_target(self.scaled_rewards(batch), batch.terminated, next_value, self.config.gamma)

    def _candidates(self, pi: Tensor, next_pi: Tensor, logged: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Actions `[..., 3n, A]` and log-densities `[..., 3n]`: uniform, from π now, and from π a step later.

        If `radius` is above 0, the last n are drawn within it of the `logged` actions `[..., A]` instead.
        """
        count = self.config.num_repeat_actions
        (now, later), (now_density, later_density) = self.sample_with_density(torch.stack([pi, next_pi]), count)
        noise = torch.rand_like(now)
        near, near_density = uniform_near(logged, radius, noise)
        uniform_density = torch.full_like(now_density, -self.spec.actions.size * math.log(2))
        later, later_density = near.where(radius > 0, later), near_density.where(radius > 0, later_density)
        return torch.cat([2 * noise - 1, now, later], -2), torch.cat([uniform_density, now_density, later_density], -1)

    def _exact_penalty(self, history: Tensor, pi: Tensor, q: Tensor, batch: Batch, radius: Tensor) -> Tensor:
        """The published penalty, if `radius` is 0. All candidates are scored on the present history.

        On a deterministic behaviour the published penalty has no minimum: Q grows an ever sharper peak at the logged
        action. Raising Q at a random action near the logged one gives it a minimum, at which Q is flat there.
        """
        candidates, log_density = self._candidates(pi[:, :-1], pi[:, 1:], batch.actions, radius)
        values = self.critic.head.score(history, candidates)  # [critics, B, T, 3n]
        raised = torch.where(radius > 0, values[..., -1], q)
        return masked_mean(cql_penalty(values - log_density, raised).mean(0), batch.mask)

    def _sampled_penalty(self, history: Tensor, pi: Tensor, q: Tensor, batch: Batch, radius: Tensor) -> Tensor:
        """An unbiased estimate of that penalty and its gradient, from S of the steps and one draw for each critic."""
        mask = batch.mask.flatten()
        steps = draw_steps(mask, math.ceil(SAMPLED_SHARE * len(mask)))
        history, q = (
            part.flatten(1, 2).index_select(1, steps) for part in (history, q)
        )  # [critics, S, W], [critics, S]
        with torch.no_grad():
            now, later, logged = (part.flatten(0, 1)[steps] for part in (pi[:, :-1], pi[:, 1:], batch.actions))
            candidates, log_density = self._candidates(now, later, logged, radius)
            scores = self.critic.head.score(history, candidates) - log_density  # [critics, S, 3n]
            indices = pad(draw_from_softmax(scores)[..., None], (0, 1), value=scores.shape[-1] - 1)
        chosen = candidates[None].take_along_dim(indices[..., None], 2)  # [critics, S, 2, A]: the draw, and the last
        drawn_q, near_q = self.critic.head.score(history, chosen).unbind(-1)
        # The value comes from all the scores, and the gradient from the draw alone.
        penalty = cql_penalty(scores, torch.where(radius > 0, near_q, q)) + drawn_q - drawn_q.detach()
        return masked_mean(penalty.mean(0), mask[steps])


class DiscreteCQL(DQN):
    """Double DQN with the penalty, which needs no sampling here."""

    traceable = True

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: CQLConfig) -> None:
        super().__init__(spec, scales, model, config)
        self.lagrange = Multiplier(1.0)

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return [*super().learning_rates(), (self.lagrange, self.config.critic_lr)]

    def after_step(self, metrics: Scalars) -> None:
        super().after_step(metrics)
        self.lagrange.keep_in_range()

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        (all_q, target_q), choices = self.q_values(batch), self.spec.choices  # [B, T+1, size]
        td_losses, td_metrics = self.td_terms(batch, all_q, target_q)
        # The logsumexp over all combinations of branches is the sum of the branches' own.
        branches = choices.split(all_q[:, :-1]), choices.scores_at(all_q[:, :-1], batch.actions)
        penalty = masked_mean(torch.stack(list(map(cql_penalty, *branches))).sum(0), batch.mask)
        losses, metrics = penalty_terms(penalty, self.lagrange, self.config)
        return td_losses | losses, td_metrics | metrics


register_algorithm("cql", CQLConfig, continuous=CQL, discrete=DiscreteCQL)
