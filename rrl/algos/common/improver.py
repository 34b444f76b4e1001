"""Improves an actor by the gradient of its λ-returns through a plant, with a critic for what follows a rollout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from rrl.algos.common.optim import adam, frozen_copy, polyak_update
from rrl.algos.common.state_value import Summary
from rrl.core.observations import map_parts
from rrl.data import Carry, Scalars
from rrl.losses import imitation_weight, lambda_returns
from rrl.nn import Actor
from rrl.nn.fitting import clipped_step
from rrl.runtime.trace import Traced
from rrl.sim.controller import NetworkController, select, warmed_up
from rrl.sim.gain import MANY_EPISODES
from rrl.sim.log import draw, spread
from rrl.sim.model import SAMPLE
from rrl.sim.plant import Plant
from rrl.sim.simulate import Scenarios, Trajectory, simulate

ROWS, POLICY_WARM_UP, CRITIC_WARM_UP = 64, 16, 50  # the last: updates in which only the critic learns
RESTART_SHARE, COLD_SHARE = 0.1, 0.25  # of the episodes at each update; and of the new ones, with an empty memory
CRITIC_LR, TAU, NEAR_LR_SCALE, MULTIPLIER_RATE, MAX_ACTION_NOISE = 1e-3, 0.1, 0.3, 0.03, 0.15
HORIZONS, DELAYS, MAX_HORIZON = {"linear": 32, "network": 48, "near the clone": 16}, 6, 128
DISAGREEMENT_WEIGHT, RANGE_WEIGHT, DISTANCE_WEIGHT, HELD_WEIGHT = 0.35, 1.0, 0.4, 10.0  # in reward standard deviations
TRUST_REGION = 1.1  # the most that the imitation weight times the squared distance from the clone may be
NEAR = 0.5  # for that weight times the clone's error: the clone then explains three quarters of the variance
ALLOWED_SHARE, CONSTRAINT_SLACK = 0.15, 0.05  # of the baseline's broken steps; in the slack's standard deviations


class Improver:
    """The action's entries that `plant.held` marks get no gradient from it, and a penalty keeps them at the clone's."""

    def __init__(self, actor: Actor, clone: Actor, plant: Plant, config: Any, delay: int, traces: bool) -> None:
        self.plant, self.config, self.delay, self.weight, log = plant, config, delay, 0.0, plant.log
        self.actor, self.clone, self.summary = NetworkController(actor), NetworkController(clone), Summary(plant)
        self.critic, self.rates = (
            self.summary.new_critic(),
            actor.learning_rates(config.actor_lr, config.memory_lr_scale),
        )
        self.target, self.optimizers = frozen_copy(self.critic), (adam(self.rates), adam([(self.critic, CRITIC_LR)]))
        self.steps, firsts = log.steps(), log.starts[log.starts == log.first[log.starts]]
        self.firsts = firsts if len(firsts) else log.starts
        self.scenarios: Scenarios | None = None
        self.clone_carry: Carry = {}
        self.count, self.updates = 0, [Traced(partial(self._update, moves), traces) for moves in (False, True)]

        frames = log.around(spread(self.steps[log.baseline[self.steps]], SAMPLE), -plant.objective.lookback, 2)
        slack = plant.objective.slack(log.observations[frames], plant.in_user_units(log.actions[frames]), 1)[:, 0]
        self.allowed = ALLOWED_SHARE * (slack < 0).float().mean(0).nan_to_num() + 0.001
        self.slack_std = (slack - slack.mean(0)).square().mean(0).sqrt().nan_to_num(1).clamp(min=1e-6)
        self.log_multipliers, self.log_distance = torch.zeros_like(self.slack_std), slack.new_zeros(())

    def set_trust_region(self, clone_error: Tensor, variance: float) -> None:
        """Outside the log all networks are wrong together, so in one the policy must stay near the clone.

        The weight is zero for a log whose actions are mostly random, since those cover every policy's.
        """
        is_network = not self.plant.model.is_linear
        self.weight = float(imitation_weight(clone_error, variance)) * is_network
        self.action_noise = min(float(clone_error) ** 0.5, MAX_ACTION_NOISE) * is_network
        self.is_near = is_near = self.weight * float(clone_error) > NEAR
        least = HORIZONS["near the clone" if is_near else "network" if is_network else "linear"]
        horizon = min(max(DELAYS * self.delay, least), MAX_HORIZON, self.plant.log.typical_length)
        self.horizon = self.config.horizon or horizon
        for group, (_, rate) in zip(self.optimizers[0].param_groups, self.rates, strict=True):
            group["lr"] = rate * NEAR_LR_SCALE**is_near

    def update(self) -> Scalars:
        self.count += 1
        return self.updates[self.count > CRITIC_WARM_UP]()

    def _update(self, moves_actor: bool) -> Scalars:
        """It changes all state in place, so that it can be traced."""
        plant, gamma, horizon = self.plant, self.config.gamma, self.horizon
        scenarios, clone_carry, goes_on = self._with_restarts()
        with torch.set_grad_enabled(moves_actor):
            noise = self.action_noise * plant.move_size
            offsets = noise * torch.randn(ROWS, horizon, len(noise), device=noise.device) if self.action_noise else None
            played = simulate(plant, self.actor, scenarios, horizon, offsets, with_memories=True)
            rewards, metrics = self._penalized_rewards(played, clone_carry, goes_on)
            summaries, unit = self.summary(played), 0.2 / (1 - gamma)  # the critic's outputs stay near 1
            next_values = unit * self.target(summaries[:, 1:])[..., 0]
            returns = lambda_returns(rewards, gamma * (1 - played.ends), next_values, 1 - 0.5 / horizon)
        if moves_actor:
            clipped_step(self.optimizers[0], -returns[:, 0].mean() / horizon)
        value_loss = smooth_l1_loss(self.critic(summaries[:, :-1].detach())[..., 0], returns.detach() / unit)
        clipped_step(self.optimizers[1], value_loss)
        polyak_update(self.target, self.critic, TAU)

        after = played.after.combine(Tensor.detach)
        self.scenarios = self.scenarios.combine(Tensor.copy_, after) if self.scenarios else after.combine(Tensor.clone)
        ended = torch.rand_like(rewards[:, 0]) > (1 - played.ends.detach()).prod(1)
        self.scenarios.frame.copy_(torch.where(ended, plant.log.last[scenarios.frame], after.frame))
        metrics |= {"imagined_reward": played.rewards.mean(), "value_loss": value_loss}
        return {name: value.detach() for name, value in metrics.items()}

    def _penalized_rewards(self, played: Trajectory, clone_carry: Carry, goes_on: Tensor) -> tuple[Tensor, Scalars]:
        """`[B, T]`: standardised rewards, less penalties for uncertainty, leaving the data and constraints."""
        plant, model, caution, metrics = self.plant, self.plant.model, self.config.caution, {}
        # A network's members part ways outside the data, which has its own penalty. Linear ones do not.
        free = 0.2 * model.margin * (not model.is_linear)
        outside = (played.expected - model.high - free[1]).relu() + (model.low - free[0] - played.expected).relu()
        penalty = RANGE_WEIGHT * outside.sum(-1)
        if played.disagreement is not None:
            penalty = penalty + DISAGREEMENT_WEIGHT * (1 + self.is_near) * played.disagreement.sqrt()
            metrics["disagreement"] = played.disagreement.mean()
        if self.weight or plant.held is not None:
            with torch.no_grad():
                cloned, carry = self.clone.act(*played.inputs, clone_carry)
                self.clone_carry = map_parts(Tensor.copy_, self.clone_carry or map_parts(Tensor.clone, carry), carry)
            offsets = (played.commands - cloned) / plant.move_size
            metrics["distance_from_clone"] = (distance := offsets.square().mean(-1)).mean()
            penalty = penalty + DISTANCE_WEIGHT * self.weight * self.log_distance.exp() * distance
            if plant.held is not None:
                penalty = penalty + HELD_WEIGHT * (offsets.abs() * plant.held).sum(-1)
            # Where one wrong action can end the episode, the policy keeps closer.
            excess = caution * self.weight * distance.detach().mean() / TRUST_REGION * 3**model.roles.learns_ends - 1
            self.log_distance.add_(MULTIPLIER_RATE * excess.clamp(max=2)).clamp_(0, 5)
        # With true ends, an offset in the reward is a bonus for going on, so zero must be what follows an end.
        shift = plant.after_end if model.roles.learns_ends else model.reward_scale[0]
        rewards = (played.rewards - shift) / model.reward_scale[1] - caution * penalty
        if played.slack.shape[-1]:
            rewards = rewards - (CONSTRAINT_SLACK - played.slack / self.slack_std).relu() @ self.log_multipliers.exp()
            # A new episode may start in a logged state that breaks a constraint, whatever the policy does.
            counted = goes_on * (played.after.member < model.drawn) + 1e-3
            broken = counted @ (played.slack < 0).float().mean(1) / counted.sum()
            self.log_multipliers.add_(MULTIPLIER_RATE * (broken / self.allowed - 1).clamp(max=1)).clamp_(-3, 4)
            metrics["constraints_broken"] = broken.mean()
        return rewards, metrics

    def _with_restarts(self) -> tuple[Scenarios, Carry, Tensor]:
        """The episodes, the clone's carry in them, and `[B]`, which is 1 for those that go on from the last update.

        Most do, so that the policy meets the states that it drifts into.
        """
        plant, log, needs_clone = self.plant, self.plant.log, self.weight or self.plant.held is not None
        chance = torch.rand(3, ROWS, device=log.first.device)
        cold = chance[0] < COLD_SHARE
        # A plant's log has few episodes, and a policy may be switched on at any time.
        at_start = cold & (chance[1] < len(self.firsts) / MANY_EPISODES)
        frames = torch.where(at_start, draw(self.firsts, ROWS), draw(self.steps, ROWS))
        member, warm_up = torch.randint(plant.model.members, (ROWS,), device=frames.device), POLICY_WARM_UP * ~cold
        new = Scenarios.at(plant, frames, member, warmed_up(self.actor, log, frames, warm_up, POLICY_WARM_UP))
        clone_carry = warmed_up(self.clone, log, frames, warm_up, POLICY_WARM_UP) if needs_clone else {}
        if not (old := self.scenarios):
            return new, clone_carry, torch.ones_like(chance[2])
        goes_on = (chance[2] > RESTART_SHARE) & (old.frame + self.horizon // 2 < log.last[old.frame])
        keep = partial(select, goes_on)
        return old.combine(keep, new), map_parts(keep, self.clone_carry, clone_carry), goes_on.float()

    def state_dict(self) -> dict[str, Any]:
        parts = [it.state_dict() for it in (self.critic, self.target, *self.optimizers)]
        tensors = self.log_multipliers, self.log_distance, self.clone_carry, *(self.scenarios or ())
        return {"parts": parts, "tensors": tensors, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts: tuple[Any, ...] = self.critic, self.target, *self.optimizers
        for part, stored in zip(parts, state["parts"], strict=True):
            part.load_state_dict(stored)
        tensors = (map_parts(lambda part: part.to(self.steps.device), it) for it in state["tensors"])
        self.log_multipliers, self.log_distance, self.clone_carry, *scenarios = tensors
        self.count, self.scenarios = state["count"], Scenarios(*scenarios) if scenarios else None
