"""Clones the controller, then improves the clone by gradients through a world. docs/model_based.md gives the method."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from rrl.algos.common import ActorConfig, adam, frozen_copy, polyak_update, register_algorithm
from rrl.algos.common.learner import AVERAGING
from rrl.algos.common.world_learner import WorldLearner
from rrl.config import Config, ModelConfig, TaskInfo, TrainConfig, setting
from rrl.core import require
from rrl.core.observations import map_parts
from rrl.data import Batch, Carry, Scalars, Scales, Spec
from rrl.deploy.policy import Policy
from rrl.losses import ERROR_SMOOTHING, cloning_losses, imitation_weight, lambda_returns, masked_mean
from rrl.nn import Actor, greedy_action, mlp, no_autocast
from rrl.runtime.adam import Adam
from rrl.runtime.seeding import reseed
from rrl.runtime.trace import Traced
from rrl.world import paired
from rrl.world.diagnostics import rollout_steps
from rrl.world.imagine import Imagination, Imagined, Rollout, select
from rrl.world.log import draw

CLONE_SHARE, CRITIC_WARM_UP = 0.75, 50  # the most of a run that clones; updates in which only the critic learns
ROWS, POLICY_WARM_UP = 64, 16
RESTART_SHARE, COLD_SHARE = 0.1, 0.25  # of the episodes at each update; and of the new ones, with an empty memory
DISTRUSTED_LR_SCALE, CRITIC_LR, TAU = 0.3, 1e-3, 0.1
STABLE_HORIZON = 32  # the least for a network of a stable plant, whose delay a linear model may have missed
DISAGREEMENT_PRICE, RANGE_PRICE, DISTANCE_PRICE = 0.35, 1.0, 0.4  # in standard deviations of the reward
TRIP_PRICE, HELD_PRICE = 2.0, 10.0  # likewise
MAX_ACTION_NOISE, MAX_DISTANCE = 0.15, 1.3  # the latter in units of the logged actions' own squared distance
FAR, ENOUGH_FAR = 0.5, 0.05  # a distance from the clone, within ±1; and the share of the logged actions beyond it
CONSTRAINT_MARGIN, MULTIPLIER_RATE = 0.05, 0.03
ALLOWED_SHARE = 0.15  # of the baseline's broken steps, many of which follow manual spells and are not its own doing
MAX_CLOSENESS = 200.0  # beyond this, the policy could differ from the clone by no more than the clone's own error
MIN_GAIN = 0.01  # in standard deviations of the reward


@dataclass(frozen=True, kw_only=True)
class ModelBasedConfig(ActorConfig):
    needs_world = True
    gamma: float = setting(0.99, at_least=0, below=1)
    caution: float = setting(1.0, at_least=0, at_most=1e6)  # how closely the policy keeps to what the log supports
    clone_steps: int = setting(auto=True, at_least=1)  # the first updates, which only clone the controller
    horizon: int | None = setting(None, at_least=1, at_most=1000)  # of an imagined rollout; null follows the delay

    def check(self, train: TrainConfig) -> None:
        require(
            not train.cuda_graph, "algo=model_based changes its update as it goes, so it takes no train.cuda_graph."
        )

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        cloning, steps = task.count_by_size(3_000, 16_000, 16_000, step=1_000), config.train.steps
        own: dict[str, Any] = {"model.head_sizes": [task.count_by_size(64, 256, 256, step=32)] * 2}
        own |= {"algo.clone_steps": max(1, min(cloning, int(CLONE_SHARE * steps))) if steps else cloning}
        own["train.steps"] = (self.clone_steps or cloning) + task.count_by_size(900, 1_200, 1_200, step=100)
        return (
            super().auto(task, config)
            | own
            | {"eval.every": 1_000, "eval.holdout": 0.0, "model.hidden_size": 64, "train.batch_size": 32}
        )

    def advice(self, task: TaskInfo) -> str:
        return f"staying closer to the data: algo.caution={5 * self.caution or 1:g}"


class ModelBased(WorldLearner[ModelBasedConfig]):
    traceable = True
    behavior_error: Tensor
    far_share: Tensor
    improves: Tensor
    only_clones: Tensor

    def __init__(self, spec: Spec, scales: Scales, model: ModelConfig, config: ModelBasedConfig) -> None:
        super().__init__(spec, scales, config)
        self.actor = Actor(spec, model, scales)
        self.average_weights()
        self.clone = frozen_copy(self.actor)
        self.register_buffer("behavior_error", torch.tensor(scales.action_variance))
        self.register_buffer("far_share", torch.zeros(()))
        self.register_buffer("improves", torch.tensor(True))  # false if the last review found no gain
        self.register_buffer("only_clones", torch.tensor(False))  # true if the log supports no other action
        self.step = 0
        self.improving: bool | None = None

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        return self.actor.learning_rates(self.config.actor_lr, self.config.memory_lr_scale)

    def policy(self) -> Policy:
        return super().policy() if self.improves else Policy.of(self.clone)

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        output = self.actor(batch)[:, :-1]
        is_far = (greedy_action(output) - batch.actions).abs() > FAR
        return cloning_losses(output, batch.actions, batch.mask), {
            "far_share": masked_mean(is_far.float().mean(-1), batch.mask)
        }

    def after_step(self, metrics: Scalars) -> None:
        self.behavior_error.lerp_(metrics["imitation_loss"], ERROR_SMOOTHING)
        self.far_share.lerp_(metrics["far_share"], ERROR_SMOOTHING)

    def distrust(self) -> Tensor:
        """From 0 to 1. Outside the log all networks are wrong together, so their agreement is not enough.

        It is zero for a linear plant, and for a stable one whose log has many far-off actions.
        """
        explored = (self.far_share / ENOUGH_FAR).clamp(max=1) * (not self.report["unstable"])
        return self.report["distrust"] * (1 - explored)

    def closeness(self) -> Tensor:
        return self.distrust() * imitation_weight(self.behavior_error, self.scales.action_variance)

    def use_world(self, imagination: Imagination, report: dict[str, Any], traces: bool) -> None:
        self.report, self.cloning_update = report, Traced(super().update, traces)
        self.improver = Improver(self, imagination, report["delay"], traces)

    def begin_update(self, step: int) -> None:
        self.step = step
        if step == self.config.clone_steps + 1:
            assert self.average
            for network in (self.clone, self.actor):
                network.load_state_dict(self.average.state_dict())
            self.only_clones.copy_(self.config.caution * self.closeness() > MAX_CLOSENESS)
            self.updates.mul_(self.only_clones)
            for group in self.improver.optimizers[0].param_groups:  # small steps, where the policy must stay close
                group["lr"] *= DISTRUSTED_LR_SCALE ** float(self.distrust())
        if step > self.config.clone_steps and self.improving is None:
            self.improving = not self.only_clones  # read once, since a GPU would have to wait

    def update(self, batch: Batch) -> Scalars:
        if not self.improving:
            return self.cloning_update(batch)
        with no_autocast(batch.mask.device):  # rounding errors would add up along a rollout
            metrics = self.improver.update(moves_actor=self.step - self.config.clone_steps > CRITIC_WARM_UP)
        assert self.average
        polyak_update(self.average, self.actor, AVERAGING / (AVERAGING + self.updates))
        self.updates.add_(1)
        return metrics

    def review(self) -> dict[str, Any]:
        """The policy is the clone, unless the world shows a gain over it that is larger than the world's own errors."""
        if self.only_clones:
            why = "The plant is far from linear, and the log never shows other actions than the usual ones."
            return {"kept_clone": True, "reason": why}
        if self.step <= self.config.clone_steps + CRITIC_WARM_UP:
            return {"kept_clone": True, "reason": "The run ended before the clone was improved. Raise train.steps."}
        imagination, caution = self.improver.imagination, self.config.caution
        frames, steps = paired.comparison_starts(imagination)
        outcomes = []
        for actor in (self.average, self.clone):
            assert actor
            reseed(frames.device, 0)
            outcomes.append(paired.play(imagination, actor, frames, steps))
        gain, error = paired.gain_and_error(*outcomes)
        bias = abs(float(outcomes[1].reward.mean()) - paired.logged_reward(imagination, frames, steps))
        ours, theirs = (outcome.broken.mean((0, 1)) for outcome in outcomes)
        reason = None
        if len(self.report["unclear_actions"]) == self.spec.actions.size:
            reason = "The log varies the actions too little to show their effect."
        elif not gain > MIN_GAIN * float(imagination.model.reward_scale[1]):
            reason = "The world shows no gain over the clone."
        elif gain < 2 * min(caution, 1) * error:
            reason = f"The world's members disagree about the gain: it is {gain:.3g} ± {2 * error:.2g} a step."
        elif self.report["distrust"] and gain < min(caution, 1) * bias:
            reason = (
                f"The gain, {gain:.3g} a step, is less than the world's error on the controller itself, {bias:.3g}."
            )
        elif (ours > 1.2 * torch.maximum(theirs, self.improver.logged_broken) + 0.005).any():
            reason = "The improved policy breaks a constraint more often than the controller."
        self.improves.fill_(not (kept_clone := bool(reason and caution)))
        found = {"gain": gain, "gain_interval": [gain - 2 * error, gain + 2 * error], "horizon": self.improver.horizon}
        return found | {"kept_clone": kept_clone, "reason": reason}

    def world_state(self) -> dict[str, Any]:
        return self.improver.state_dict()

    def load_world_state(self, state: dict[str, Any]) -> None:
        self.improver.load_state_dict(state)


class Improver:
    """The part of the learner that depends on the world: a critic, the constraints' multipliers, and the episodes."""

    def __init__(self, learner: ModelBased, imagination: Imagination, delay: int, traces: bool) -> None:
        self.learner, self.imagination, config = learner, imagination, learner.config
        log, model = imagination.log, imagination.model
        least = STABLE_HORIZON if model.architecture.recurrent and not learner.report["unstable"] else 0
        self.horizon = config.horizon or min(max(rollout_steps(delay), least), max(log.typical_length, 1))
        self.critic = mlp(imagination.summary_size, [128, 128], 1, normalise=True).to(log.first.device)
        nn.init.zeros_(self.critic[-1].get_parameter("weight"))
        self.target = frozen_copy(self.critic)
        actor = learner.actor.learning_rates(config.actor_lr, config.memory_lr_scale)
        self.optimizers = adam(actor), adam([(self.critic, CRITIC_LR)])
        self.steps, self.firsts = log.steps(), log.first[log.steps()].unique()
        self.episodes: Imagined | None = None
        self.clone_carry: Carry = {}
        self.updates = [Traced(partial(self._update, moves), traces) for moves in (False, True)]

        sample = log.steps()[log.baseline[log.steps()]][:: 1 + len(self.steps) // 100_000]
        frames = log.around(sample, -imagination.objective.lookback, 2)
        actions = log.actions[frames]
        margins = imagination.objective.margins(
            log.observations[frames], learner.spec.amounts.to_user_units(actions).reshape(actions.shape)
        )[:, 0]
        self.logged_broken = (margins < 0).float().mean(0)
        self.margin_std = (margins - margins.mean(0)).square().mean(0).sqrt().clamp(min=1e-6)
        self.log_multipliers, self.log_closeness = torch.zeros_like(self.margin_std), margins.new_zeros(())
        # Where one wrong action can end the episode, the policy keeps closer.
        self.reach = MAX_DISTANCE / (3 if model.layout.learns_ends else 1)
        # With true ends, an offset in the reward is a bonus for going on, so it must stay.
        self.reward_shift = 0 if model.layout.learns_ends else model.reward_scale[0]
        if imagination.after_end:  # each step after a trip is worse than ordinary operation
            self.reward_shift = model.reward_scale[0] - TRIP_PRICE * model.reward_scale[1]
        # An action whose effect the log does not show stays at the clone's, whatever the reward's formula offers.
        unclear = [name in learner.report["unclear_actions"] for name in model.layout.action_names]
        self.held = torch.tensor(unclear, device=log.first.device) if any(unclear) and config.caution else None

    def update(self, moves_actor: bool) -> Scalars:
        return self.updates[moves_actor]()

    def _update(self, moves_actor: bool) -> Scalars:
        """It changes all state in place, so that it can be traced."""
        learner, imagination, gamma = self.learner, self.imagination, self.learner.config.gamma
        episodes, clone_carry, goes_on = self._with_restarts()
        is_network = imagination.model.architecture.recurrent
        with torch.set_grad_enabled(moves_actor):
            noise = learner.behavior_error.sqrt().clamp(max=MAX_ACTION_NOISE) if is_network else 0.0
            rollout = imagination.roll(learner.actor, episodes, self.horizon, noise, self.held)
            rewards, metrics = self._cautious_rewards(rollout, self._cloned_moves(rollout, clone_carry), goes_on)
            summaries, unit = imagination.summaries(rollout), 0.2 / (1 - gamma)  # the critic's outputs stay near 1
            next_values = unit * self.target(summaries[:, 1:])[..., 0]
            returns = lambda_returns(rewards, gamma * (1 - rollout.ends), next_values, 1 - 0.5 / self.horizon)
        if moves_actor:
            self._descend(self.optimizers[0], -returns[:, 0].mean() / self.horizon)
        value_loss = smooth_l1_loss(self.critic(summaries[:, :-1].detach())[..., 0], returns.detach() / unit)
        self._descend(self.optimizers[1], value_loss)
        polyak_update(self.target, self.critic, TAU)

        after = rollout.after.combine(Tensor.detach)
        self.episodes = self.episodes.combine(Tensor.copy_, after) if self.episodes else after.combine(Tensor.clone)
        ended = torch.rand_like(rewards[:, 0]) > (1 - rollout.ends.detach()).prod(1)
        self.episodes.frame.copy_(torch.where(ended, imagination.log.last[self.episodes.frame], self.episodes.frame))
        metrics |= {"imagined_reward": rollout.rewards.mean(), "value_loss": value_loss}
        return {name: value.detach() for name, value in metrics.items()}

    @torch.no_grad()
    def _cloned_moves(self, rollout: Rollout, carry: Carry) -> Tensor:
        """`[B, H, A]`: what the clone would have done."""
        clone, frames = self.learner.clone, self.learner.spec.prepare(rollout.observations)
        features, carry = clone.encoder(frames, rollout.previous_actions, carry)
        self.clone_carry = map_parts(Tensor.copy_, self.clone_carry or map_parts(torch.empty_like, carry), carry)
        return greedy_action(clone.head(features))

    def _cautious_rewards(self, rollout: Rollout, cloned: Tensor, goes_on: Tensor) -> tuple[Tensor, Scalars]:
        """`[B, H]`: standardised rewards, less the prices of uncertainty, of leaving the data and of constraints."""
        learner, model = self.learner, self.imagination.model
        disagreement = rollout.disagreement.square().mean(-1).sqrt()
        price = DISAGREEMENT_PRICE * (1 + learner.distrust()) * disagreement.sqrt() + RANGE_PRICE * rollout.overshoot
        distance = (rollout.moves - cloned).square().mean(-1)
        price = price + DISTANCE_PRICE * learner.closeness() * self.log_closeness.exp() * distance
        if self.held is not None:
            price = price + HELD_PRICE * ((rollout.moves - cloned).abs() * self.held).sum(-1)
        # The price rises while the policy is further from the clone than the logged actions were.
        excess = (
            learner.config.caution
            * learner.distrust()
            * distance.detach().mean()
            / (self.reach * learner.behavior_error)
            - 1
        )
        self.log_closeness.add_(MULTIPLIER_RATE * excess.clamp(max=2)).clamp_(0, 5)
        rewards = (rollout.rewards - self.reward_shift) / model.reward_scale[1] - learner.config.caution * price
        metrics = {"disagreement": disagreement.mean(), "distance_from_clone": distance.mean()}
        if rollout.margins.shape[-1]:
            shortfall = (CONSTRAINT_MARGIN - rollout.margins / self.margin_std).relu()
            rewards = rewards - shortfall @ self.log_multipliers.exp()
            # A new episode may start in a logged state that breaks a constraint, whatever the policy does.
            counted = goes_on + 1e-3
            broken = counted @ (rollout.margins < 0).float().mean(1) / counted.sum()
            allowed = ALLOWED_SHARE * self.logged_broken + 0.001
            step = MULTIPLIER_RATE * (broken / allowed - 1).clamp(max=1)
            self.log_multipliers.add_(step).clamp_(-3, 4)
            metrics["constraints_broken"] = broken.mean()
        return rewards, metrics

    def _with_restarts(self) -> tuple[Imagined, Carry, Tensor]:
        """The episodes, the clone's carry in them, and `[B]`, which is 1 for those that go on from the last update.

        Most do, so that the policy meets the states that it drifts into.
        """
        imagination, log = self.imagination, self.imagination.log
        chance = torch.rand(3, ROWS, device=log.first.device)
        cold = chance[0] < COLD_SHARE
        # A plant's log has few episodes, and a policy may be switched on at any time.
        at_start = cold & (chance[1] < len(self.firsts) / paired.STARTS)
        frames = torch.where(at_start, draw(self.firsts, ROWS), draw(self.steps, ROWS))
        member = torch.randint(imagination.model.architecture.members, (ROWS,), device=frames.device)
        warm_up = frames, POLICY_WARM_UP * ~cold, POLICY_WARM_UP
        new = imagination.begin(self.learner.actor, frames, member, *warm_up[1:])
        clone_carry = imagination.warmed_up(self.learner.clone, *warm_up)
        if self.episodes:
            goes_on = (chance[2] > RESTART_SHARE) & (
                self.episodes.frame + self.horizon // 2 < log.last[self.episodes.frame]
            )
            new = self.episodes.combine(lambda old, fresh: select(goes_on, old, fresh), new)
            clone_carry = map_parts(lambda old, fresh: select(goes_on, old, fresh), self.clone_carry, clone_carry)
            return new, clone_carry, goes_on.float()
        return new, clone_carry, torch.ones_like(chance[2])

    @staticmethod
    def _descend(optimizer: Adam, loss: Tensor) -> None:
        """A gradient through many steps is sometimes huge, so it is clipped."""
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.parameters)
        nn.utils.clip_grad_norm_(optimizer.parameters, 1.0)
        optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        parts = self.critic, self.target, *self.optimizers
        episodes = self.episodes and tuple(self.episodes)
        return {
            "parts": [it.state_dict() for it in parts],
            "tensors": (self.log_multipliers, self.log_closeness, self.clone_carry),
            "episodes": episodes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def on_device(tensor: Tensor) -> Tensor:
            return tensor.to(self.steps.device)

        parts: tuple[Any, ...] = self.critic, self.target, *self.optimizers
        for part, stored in zip(parts, state["parts"], strict=True):
            part.load_state_dict(stored)
        tensors = (map_parts(on_device, it) for it in state["tensors"])
        self.log_multipliers, self.log_closeness, self.clone_carry = tensors
        self.episodes = state["episodes"] and Imagined(*state["episodes"]).combine(on_device)


register_algorithm("model_based", ModelBasedConfig, continuous=ModelBased)
