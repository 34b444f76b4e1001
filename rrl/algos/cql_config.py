"""The `algo.*` keys of CQL, for both kinds of action. configs/algo/cql.yaml explains each."""

from dataclasses import dataclass

from torch import Tensor

from rrl.errors import require
from rrl.types import Scales


@dataclass
class CQLConfig:
    name: str
    gamma: float
    tau: float
    actor_lr: float
    critic_lr: float
    memory_lr_scale: float
    standardize_rewards: bool
    reward_scale: float
    penalty: str
    penalty_weight: float
    num_repeat_actions: int
    lagrange_threshold: float | None
    imitation: float

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1, "algo.gamma must lie between 0 and 1.")
        require(0 < self.tau <= 1, "algo.tau must be above 0 and at most 1.")
        require(self.penalty in ("exact", "sampled"), f"algo.penalty is exact or sampled, not {self.penalty!r}.")
        for key in ("actor_lr", "critic_lr", "memory_lr_scale", "reward_scale", "num_repeat_actions"):
            require(getattr(self, key) > 0, f"algo.{key} must be above 0.")
        for key in ("penalty_weight", "imitation"):
            require(getattr(self, key) >= 0, f"algo.{key} must be 0 or more.")
        require(
            self.lagrange_threshold is None or self.penalty_weight > 0,
            "algo.lagrange_threshold tunes a factor on algo.penalty_weight, which must then be above 0.",
        )

    def scale_rewards(self, rewards: Tensor, scales: Scales) -> Tensor:
        """From the user's units to the critic's."""
        if self.standardize_rewards:
            rewards = (rewards - scales.reward_shift) / scales.reward_std
        return self.reward_scale * rewards
