"""The `algo.*` keys that algorithms with an actor or a critic share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rrl.config import AlgoConfig, Config, TaskInfo, TrainConfig, setting
from rrl.core import UserError, require

FINE_TUNING_LR_SCALE = 0.1  # at the full learning rate, a good policy gets worse now and then


@dataclass(frozen=True, kw_only=True)
class ActorConfig(AlgoConfig):
    actor_lr: float = setting(auto=True, above=0)

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        rate = task.by_size(1e-3, 3e-4, 3e-4)
        if config.train.init_from:
            rate *= FINE_TUNING_LR_SCALE
        elif self.needs_data and not task.discrete:
            rate = task.by_size(3e-3, 1e-3, 1e-3)  # an underfitted clone compounds its errors
        return super().auto(task, config) | {"algo.actor_lr": rate}


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(ActorConfig):
    """For the model-free offline algorithms. They share a discount, so that their values on a task compare."""

    gamma: float = setting(auto=True, at_least=0, at_most=1)

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        # An offline critic's errors add up over its horizon, and are larger in more dimensions.
        horizon = 100 if task.discrete or config.is_online else task.count_by_size(100, 50, 50)
        return super().auto(task, config) | {"algo.gamma": round(1 - 1 / horizon, 3)}


@dataclass(frozen=True, kw_only=True)
class CriticConfig(AlgoConfig):
    critic_lr: float = setting(auto=True, above=0)
    tau: float = setting(auto=True, above=0, at_most=1)  # the target network's Polyak averaging rate
    standardize_rewards: bool = True  # remove the data's units from the rewards
    reward_scale: float = setting(0.3, above=0)  # and then multiply them by this
    return_range: float | None = setting(None, above=0, added=True)  # or first scale them so that returns span this

    def check(self, train: TrainConfig) -> None:
        both = self.return_range and self.standardize_rewards
        require(not both, "algo.return_range sets the rewards' units, so it needs algo.standardize_rewards=false.")

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        own = {"algo.critic_lr": task.by_size(1e-3, 3e-4, 3e-4), "algo.tau": task.by_size(0.02, 0.01, 0.01)}
        return super().auto(task, config) | own


@dataclass(frozen=True, kw_only=True)
class EnsembleConfig(CriticConfig):
    """For the algorithms that take the minimum of several Q heads, which they do for continuous actions."""

    num_critics: int = setting(2, at_least=1, head_rows_each=0.5, added=True)

    def require_continuous_for(self, keys: Sequence[str], chosen: dict[str, Any], harmless: dict[str, Any]) -> None:
        """Call for discrete actions: a setting that would silently do nothing is a mistake.

        Besides its default, a key may have the value that `auto` has `chosen`, or a `harmless` one.
        """
        for key in ("num_critics", *keys):
            if getattr(self, key) not in (self.defaults()[key], chosen.get(f"algo.{key}"), harmless.get(key)):
                raise UserError(f"algo.{key} applies to continuous actions only. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class MultiStepConfig(CriticConfig):
    """For the online algorithms, whose targets may sum several rewards."""

    needs_data = False
    n_step: int = setting(auto=True, at_least=1)  # rewards that are summed before bootstrapping
    td_lambda: float | None = setting(None, at_least=0, at_most=1)  # if set, the λ-return over those steps

    def check(self, train: TrainConfig) -> None:
        super().check(train)
        if not (self.n_step or 1) <= (train.slice_steps or math.inf):
            raise UserError(f"algo.n_step must be at most train.seq_len, which is {train.seq_len}.")

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        longest = config.train.slice_steps or 16
        # Logged actions come from another policy, so a longer return would pull Q towards that policy's value.
        n_step = longest if self.td_lambda is not None else 1 if config.env.dataset else min(3, longest)
        return super().auto(task, config) | {"algo.n_step": n_step}
