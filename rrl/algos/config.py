"""The `algo.*` keys. The files in configs/algo/ explain each."""

import math
from dataclasses import dataclass

from torch import Tensor

from rrl.errors import require
from rrl.losses.td import multi_step_target, td_target
from rrl.types import Batch, Scales

LONGEST_HORIZON = 1e4  # steps; stands in for that of gamma=1


def _check_shared(config: "BCConfig | CriticConfig") -> None:
    require(0 <= config.gamma <= 1, "algo.gamma must lie between 0 and 1.")
    for key in ("actor_lr", "critic_lr", "memory_lr_scale", "reward_scale", "num_repeat_actions"):
        require(0 < getattr(config, key, 1) < math.inf, f"algo.{key} must be above 0.")
    for key in ("penalty_weight", "imitation", "beta", "target_penalty"):
        require(0 <= getattr(config, key, 0) < math.inf, f"algo.{key} must be 0 or more.")


@dataclass
class BCConfig:
    name: str
    actor_lr: float
    memory_lr_scale: float
    gamma: float

    def __post_init__(self) -> None:
        _check_shared(self)


@dataclass
class CriticConfig:
    """What every algorithm with a critic has."""

    name: str
    gamma: float
    tau: float
    critic_lr: float
    memory_lr_scale: float
    standardize_rewards: bool
    reward_scale: float

    def __post_init__(self) -> None:
        _check_shared(self)
        require(0 < self.tau <= 1, "algo.tau must be above 0 and at most 1.")

    def rewards(self, batch: Batch, scales: Scales) -> Tensor:
        """`[B, T]`, from the user's units to the critic's."""
        rewards = batch.rewards
        if self.standardize_rewards:
            # Online play may end where the data never did. Shifting all the later steps too keeps the best policy.
            later = self.gamma / max(1 - self.gamma, 1 / LONGEST_HORIZON) * batch.terminated
            rewards = (rewards - scales.reward_shift - scales.reward_shift * later) / scales.reward_std
        return self.reward_scale * rewards

    def target(self, batch: Batch, rewards: Tensor, next_value: Tensor) -> Tensor:
        """What Q should be; all `[B, T]`."""
        return td_target(rewards, batch.terminated, next_value, self.gamma)


@dataclass
class CQLConfig(CriticConfig):
    actor_lr: float
    penalty: str
    penalty_weight: float
    num_repeat_actions: int
    lagrange_threshold: float | None
    imitation: float
    average_policy: bool = False  # for runs stored without the key

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.penalty in ("exact", "sampled"), f"algo.penalty is exact or sampled, not {self.penalty!r}.")
        require(
            self.lagrange_threshold is None or self.penalty_weight > 0,
            "algo.lagrange_threshold tunes a factor on algo.penalty_weight, which must then be above 0.",
        )


@dataclass
class IQLConfig(CriticConfig):
    actor_lr: float
    expectile: float
    beta: float
    standardize_advantages: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.expectile < 1, "algo.expectile must be above 0 and below 1.")


@dataclass
class TD3BCConfig(CriticConfig):
    actor_lr: float
    imitation: float
    alpha: float | None
    target_penalty: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.alpha is None or self.alpha > 0, "algo.alpha must be above 0, or null.")


@dataclass
class MultiStepConfig(CriticConfig):
    """DQN's keys."""

    n_step: int
    td_lambda: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.n_step >= 1, "algo.n_step must be at least 1.")
        require(self.td_lambda is None or 0 <= self.td_lambda <= 1, "algo.td_lambda must lie between 0 and 1.")

    def target(self, batch: Batch, rewards: Tensor, next_value: Tensor) -> Tensor:
        lam = 1.0 if self.td_lambda is None else self.td_lambda
        return multi_step_target(rewards, batch.terminated, next_value, batch.mask, self.gamma, self.n_step, lam)


@dataclass
class SACConfig(MultiStepConfig):
    actor_lr: float
