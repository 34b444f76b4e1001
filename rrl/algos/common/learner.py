"""The base class of the learners, and how one is registered and built."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from rrl.algos.common.config import CriticConfig
from rrl.algos.common.optim import Reduction, adam, frozen_copy, gradient_step, polyak_update
from rrl.config import AlgoConfig, ModelConfig
from rrl.core import UserError, require
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.deploy.policy import Policy
from rrl.losses import masked_mean, standardize_rewards
from rrl.nn import Actor, QNetwork, encoders_in
from rrl.registry import ALGORITHMS, Algorithm
from rrl.runtime.adam import Adam

MIN_Q_STD = 0.01  # a flat critic must not blow up the actor's loss
AVERAGING = 10  # the averaged policy covers about the last 1 / AVERAGING of the updates

ConfigType = TypeVar("ConfigType", bound=AlgoConfig)


class Learner(nn.Module, Generic[ConfigType]):
    """An algorithm's networks and losses. A subclass is built from `(spec, scales, model, config)`.

    All state must be in parameters and buffers, which is what a checkpoint saves. No method may read a tensor's
    value, because a GPU would have to wait.
    """

    traceable = False  # each class that keeps strictly to those rules sets it for itself; see docs/extending.md
    actor: Actor
    updates: Tensor
    optimizer: Adam

    def __init__(self, spec: Spec, scales: Scales, config: ConfigType) -> None:
        super().__init__()
        self.spec, self.scales, self.config = spec, scales, config
        self.average: Actor | None = None
        self.mean_over_ranks: Reduction = None  # set during an update under torchrun
        self.updates_made = 0  # for a config that `has_schedule`; a traced update does not count

    def learning_rates(self) -> list[tuple[nn.Module, float]]:
        """Each module that is trained, with its learning rate."""
        raise NotImplementedError

    def losses(self, batch: Batch) -> tuple[Scalars, Scalars]:
        """The terms to minimise, and further metrics to log. Each term detaches what it must not train."""
        raise NotImplementedError

    def after_step(self, metrics: Scalars) -> None:
        """Called after each gradient step, with the detached terms and metrics. Target networks move here."""

    def explorer(self) -> Actor:
        """The network that acts, with its current weights."""
        return self.actor

    def policy(self) -> Policy:
        return Policy.of(self.average or self.explorer())

    def update(self, batch: Batch) -> Scalars:
        """One gradient step. Returns the scalars to log."""
        losses, metrics = self.losses(batch)
        gradient_step(self.optimizer, losses, self.mean_over_ranks)
        metrics = {name: value.detach() for name, value in (losses | metrics).items()}
        if self.mean_over_ranks:
            metrics = dict(zip(metrics, self.mean_over_ranks(torch.stack(list(metrics.values()))), strict=True))
        if self.average:
            polyak_update(self.average, self.explorer(), AVERAGING / (AVERAGING + self.updates))
            self.updates.add_(1)
        self.after_step(metrics)
        self.updates_made += 1
        return metrics

    def result(self, logged: Mapping[str, float]) -> dict[str, Any]:
        """What it adds to result.json, given the last row of metrics.jsonl."""
        return {}

    def average_weights(self) -> None:
        """Make the policy a running average of the acting weights. It replaces a decaying learning rate."""
        self.average = frozen_copy(self.explorer())
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def set_scales(self, scales: Scales) -> None:
        """For an online run, whose units are known only after its warm-up."""
        self.scales = scales
        for encoder in encoders_in(self):
            encoder.set_scales(scales)

    def scaled_rewards(self, batch: Batch) -> Tensor:
        """`[B, T]`, converted from the user's units to the critic's."""
        config, rewards = cast(CriticConfig, self.config), batch.rewards
        if config.standardize_rewards:
            shift, std = self.scales.reward_shift, self.scales.reward_std
            rewards = standardize_rewards(rewards, batch.terminated, shift, std, config.gamma)
        return self._reward_factor() * rewards

    def scaled_reward_std(self) -> float:
        """One standard deviation of the data's rewards, in the critic's units."""
        is_standardized = cast(CriticConfig, self.config).standardize_rewards
        return self._reward_factor() * (1 if is_standardized else self.scales.reward_std)

    def _reward_factor(self) -> float:
        config = cast(CriticConfig, self.config)
        return config.reward_scale * (config.return_range / self.scales.return_range if config.return_range else 1)

    def sample_with_density(self, output: Tensor, count: int) -> tuple[Tensor, Tensor]:
        actions, log_prob = self.actor.head.sample(output, count)
        require(log_prob is not None, f"algo={self.config.name} needs an actor with a density. Use td3_bc, iql or bc.")
        return actions, log_prob

    def batch_mean(self, values: Tensor, mask: Tensor) -> Tensor:
        """A detached mean over the whole batch, of which each of torchrun's ranks holds only some rows."""
        mean = masked_mean(values.detach(), mask)
        return self.mean_over_ranks(mean) if self.mean_over_ranks else mean

    def batch_std(self, values: Tensor, mask: Tensor, at_least: float = MIN_Q_STD) -> Tensor:
        variance = self.batch_mean((values.detach() - self.batch_mean(values, mask)).square(), mask)
        return variance.sqrt().clamp(min=at_least)


def register_algorithm(
    name: str, config: type[AlgoConfig], continuous: type[Learner] | None = None, discrete: type[Learner] | None = None
) -> None:
    """Make `algo=name` available, with a learner for each kind of action that it takes."""
    learner = continuous or discrete
    require(learner, f"register_algorithm needs a continuous or a discrete learner for {name}.")
    ALGORITHMS.add(name, Algorithm(config, continuous, discrete), learner.__module__)


def learner_class(config: AlgoConfig, spec: Spec) -> Any:
    kind = "discrete" if spec.discrete else "continuous"
    if learner := getattr(ALGORITHMS.get(config.name), kind):
        return learner
    others = {name: ALGORITHMS.get(name) for name in sorted(ALGORITHMS.built_in)}
    fitting = [name for name, it in others.items() if getattr(it, kind) and it.config.needs_data == config.needs_data]
    fitting.sort(key=lambda name: not others[name].config.needs_rewards)
    offers = " or ".join(f"algo={name}" for name in fitting)
    raise UserError(f"algo={config.name} cannot take {kind} actions, as these are. Use {offers}.")


def make_learner(spec: Spec, scales: Scales, model: ModelConfig, config: AlgoConfig, device: torch.device) -> Learner:
    learner = learner_class(config, spec)(spec, scales, model, config).to(device)
    problem = "must be an Actor or a QNetwork and not a subclass. Give it a head of your own with register_actor"
    require(type(learner.explorer()) in (Actor, QNetwork), f"The network that acts in algo={config.name} {problem}.")
    require(not learner.explorer().encoder.spec.reads_hidden, f"The policy of algo={config.name} reads hidden entries.")
    if config.name not in ALGORITHMS.built_in:
        Policy.of(learner.explorer())  # refuses now what it could not save later
    learner.optimizer = adam(learner.learning_rates())
    return learner
