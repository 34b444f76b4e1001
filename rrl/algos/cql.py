"""Conservative Q-learning with memory, for continuous actions. docs/cql.md gives the losses as formulas."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rrl.algos.config import CQLConfig
from rrl.algos.multipliers import Multiplier
from rrl.algos.optim import adam, average_in, descend, follow, target_of
from rrl.losses.cql import cql_penalty, draw_from_softmax, draw_steps, uniform_near
from rrl.losses.imitation import ERROR_SMOOTHING, imitation_weight, q_spread
from rrl.losses.masked import masked_mean, masked_mse
from rrl.losses.td import td_loss
from rrl.nn.encoder import ModelConfig
from rrl.nn.heads import greedy_action, mlp, sample_actions
from rrl.nn.networks import Actor, Critic
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec, Terms

SAMPLED_SHARE = 0.25  # of a batch's steps get the `sampled` penalty
FIRST_TEMPERATURE = 0.1
DETERMINISTIC_ERROR = 0.01  # a behaviour that is predicted with a smaller mean squared error is nearly deterministic
MAX_RADIUS = 0.5  # of the box around a logged action that the penalty then counts as logged, in units of ±1


class CQL(nn.Module):
    behavior_error: Tensor
    updates: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: CQLConfig, device: torch.device) -> None:
        super().__init__()
        self.config, self.scales, self.action_size = config, scales, spec.actions.size
        self.actor = Actor(spec, model, scales)
        self.critic = Critic(spec, model, scales)
        self.target = target_of(self.critic)
        self.average = target_of(self.actor) if config.average_policy else None
        if config.average_policy:
            self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.temperature = Multiplier(FIRST_TEMPERATURE)
        self.lagrange = Multiplier(1.0)
        # Predicts the logged action. How well it can sets the weight of imitation.
        self.behavior = mlp(self.actor.encoder.output_size, model.head_sizes[:1], self.action_size)
        self.register_buffer("behavior_error", torch.tensor(scales.action_variance))
        self.to(device)
        self.optimizer = adam(
            [
                *self.actor.rates(config.actor_lr, config.memory_lr_scale),
                (self.temperature, config.actor_lr),
                *self.critic.rates(config.critic_lr, config.memory_lr_scale),
                (self.lagrange, config.critic_lr),
                (self.behavior, config.critic_lr),
            ]
        )

    def policy(self) -> Policy:
        return Policy.of(self.average or self.actor)

    def explorer(self) -> Actor:
        return self.actor

    def update(self, batch: Batch) -> Terms:
        losses, metrics = self.losses(batch)
        descend(self.optimizer, losses)
        follow(self.target, self.critic, self.config.tau)
        if self.average:
            average_in(self.average, self.actor, self.updates)
        self.temperature.keep_in_range()
        self.lagrange.keep_in_range()
        if self.config.imitation:
            self.behavior_error.lerp_(losses["behavior_loss"].detach(), ERROR_SMOOTHING)
        return {name: value.detach() for name, value in (losses | metrics).items()}

    def losses(self, batch: Batch) -> tuple[Terms, Terms]:
        """The terms to minimise, and further figures to log. Each history is encoded once."""
        actor_features = self.actor.encoder.encode(batch)  # [B, T+1, F]
        pi = self.actor.head(actor_features)  # [B, T+1, 2A]
        history = self.critic.head.project(self.critic.encoder.encode(batch)[:, :-1])  # [2, B, T, W]
        actions, log_prob = sample_actions(pi, 1)  # [B, T+1, 1, A], [B, T+1, 1]

        q = self.critic.head.score(history, batch.actions[:, :, None]).squeeze(-1)  # [2, B, T]
        weight = self.config.imitation * imitation_weight(self.behavior_error, self.scales.action_variance)
        radius = MAX_RADIUS * (1 - self.behavior_error / DETERMINISTIC_ERROR).clamp(min=0) * (weight > 0)
        # Sampled actions stray to where the penalty has lowered Q, and would pull all of Q down with them.
        target = self._target(batch, torch.where(weight > 0, greedy_action(pi[:, :, None]), actions)[:, 1:])
        penalise = self._exact_penalty if self.config.penalty == "exact" else self._sampled_penalty
        penalty = penalise(history, pi.detach(), q, batch, radius)
        losses = {
            "td_loss": td_loss(q, target.expand_as(q), batch.mask.expand_as(q)),
            "penalty_loss": self.config.penalty_weight * self.lagrange() * penalty,
        }
        metrics = {"q": masked_mean(q.mean(0), batch.mask), "penalty": penalty}
        if self.config.lagrange_threshold is not None:
            losses["lagrange_loss"] = self.lagrange.loss(penalty - self.config.lagrange_threshold)
            metrics["lagrange"] = self.lagrange()

        # The actor climbs the critic without training it.
        value = self.critic.head.score(history, actions[:, :-1], frozen=True).amin(0).squeeze(-1)
        entropy = -masked_mean(log_prob[:, :-1, 0], batch.mask)
        losses["actor_loss"] = -masked_mean(value, batch.mask) - self.temperature() * entropy
        losses["temperature_loss"] = self.temperature.loss(-self.action_size - entropy)
        metrics |= {"entropy": entropy, "temperature": self.temperature()}

        if self.config.imitation:
            guess = self.behavior(actor_features[:, :-1].detach()).tanh()
            losses["actor_loss"] = losses["actor_loss"] / q_spread(value, batch.mask)
            losses["imitation_loss"] = weight * masked_mse(greedy_action(pi[:, :-1]), batch.actions, batch.mask)
            losses["behavior_loss"] = masked_mse(guess, batch.actions, batch.mask)
            metrics["imitation_weight"] = weight
        return losses, metrics

    @torch.no_grad()
    def _target(self, batch: Batch, next_actions: Tensor) -> Tensor:
        """`[B, T]`, from the lower twin at `next_actions` `[B, T, 1, A]`, with no entropy in the backup."""
        next_features = self.target.encoder.encode(batch)[:, 1:]
        next_value = self.target.head(next_features, next_actions).amin(0).squeeze(-1)
        return self.config.target(batch, self.config.rewards(batch, self.scales), next_value)

    def _candidates(self, pi: Tensor, next_pi: Tensor, logged: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Actions `[..., 3n, A]` and log-densities `[..., 3n]`: uniform, from π now, and from π a step later.

        If `radius` is above 0, the last n are drawn within it of the `logged` actions `[..., A]` instead.
        """
        now, now_density = sample_actions(pi, self.config.num_repeat_actions)
        later, later_density = sample_actions(next_pi, self.config.num_repeat_actions)
        noise = torch.rand_like(now)
        near, near_density = uniform_near(logged, radius, noise)
        densities = [torch.full_like(now_density, -self.action_size * math.log(2)), now_density]
        return (
            torch.cat([2 * noise - 1, now, torch.where(radius > 0, near, later)], -2),
            torch.cat([*densities, torch.where(radius > 0, near_density, later_density)], -1),
        )

    def _exact_penalty(self, history: Tensor, pi: Tensor, q: Tensor, batch: Batch, radius: Tensor) -> Tensor:
        """The published penalty, if `radius` is 0. All candidates are scored on the present history.

        On a deterministic behaviour the published penalty has no minimum: Q grows an ever sharper peak at the logged
        action. Raising Q at a random action near the logged one gives it a minimum, at which Q is flat there.
        """
        candidates, log_density = self._candidates(pi[:, :-1], pi[:, 1:], batch.actions, radius)
        values = self.critic.head.score(history, candidates)  # [2, B, T, 3n]
        raised = torch.where(radius > 0, values[..., -1], q)
        return masked_mean(cql_penalty(values - log_density, raised).mean(0), batch.mask)

    def _sampled_penalty(self, history: Tensor, pi: Tensor, q: Tensor, batch: Batch, radius: Tensor) -> Tensor:
        """An unbiased estimate of that penalty and its gradient, from S of the steps and one draw for each twin."""
        mask = batch.mask.flatten()
        steps = draw_steps(mask, math.ceil(SAMPLED_SHARE * len(mask)))
        history, q = (part.flatten(1, 2).index_select(1, steps) for part in (history, q))  # [2, S, W], [2, S]
        with torch.no_grad():
            now, later, logged = (part.flatten(0, 1)[steps] for part in (pi[:, :-1], pi[:, 1:], batch.actions))
            candidates, log_density = self._candidates(now, later, logged, radius)
            scores = self.critic.head.score(history, candidates) - log_density  # [2, S, 3n]
            indices = pad(draw_from_softmax(scores)[..., None], (0, 1), value=scores.shape[-1] - 1)
            chosen = candidates[None].take_along_dim(indices[..., None], 2)  # [2, S, 2, A]: the draw, and the last
        drawn_q, near_q = self.critic.head.score(history, chosen).unbind(-1)
        # The value comes from all the scores, and the gradient from the draw alone.
        penalty = cql_penalty(scores, torch.where(radius > 0, near_q, q)) + drawn_q - drawn_q.detach()
        return masked_mean(penalty.mean(0), mask[steps], drawn_from=batch.mask)
