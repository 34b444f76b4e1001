"""The algorithms: for each name, its config's schema and its learners."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rrl.algos.cql import CQL
from rrl.algos.cql_config import CQLConfig
from rrl.algos.discrete_cql import DiscreteCQL
from rrl.nn.encoder import ModelConfig
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec


class Learner(Protocol):
    """All that the loop knows of an algorithm."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One gradient step, returning scalars to log. It never reads a tensor's value, so a GPU never waits."""

    def policy(self) -> Policy: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


MakeLearner = Callable[[Spec, Scales, ModelConfig, Any, torch.device], Learner]


class Algorithm(NamedTuple):
    schema: type
    continuous: MakeLearner
    discrete: MakeLearner
    # Keys that mean nothing for discrete actions, each with the value, if any, that describes that learner.
    continuous_only: Mapping[str, object]


ALGORITHMS = {
    "cql": Algorithm(
        CQLConfig,
        CQL,
        DiscreteCQL,
        {"actor_lr": None, "num_repeat_actions": None, "imitation": 0, "penalty": "exact"},
    ),
}


def make_learner(spec: Spec, scales: Scales, model: ModelConfig, config: Any, device: torch.device) -> Learner:
    algorithm = ALGORITHMS[config.name]
    return (algorithm.discrete if spec.discrete else algorithm.continuous)(spec, scales, model, config, device)
