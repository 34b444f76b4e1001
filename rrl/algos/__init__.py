"""The algorithms: for each name, its config's schema and its learners."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rrl.algos.bc import BC
from rrl.algos.config import BCConfig, CQLConfig, IQLConfig, MultiStepConfig, SACConfig, TD3BCConfig
from rrl.algos.cql import CQL
from rrl.algos.discrete_cql import DiscreteCQL
from rrl.algos.dqn import DQN
from rrl.algos.iql import IQL
from rrl.algos.sac import SAC
from rrl.algos.td3_bc import TD3BC
from rrl.errors import UserError
from rrl.nn.encoder import ModelConfig
from rrl.nn.networks import Actor
from rrl.policy import Policy
from rrl.types import Batch, Scales, Spec


class Learner(Protocol):
    """All that the loop knows of an algorithm."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One gradient step, returning scalars to log. It never reads a tensor's value, so a GPU never waits."""

    def losses(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The terms that `update` minimises, and further figures."""

    def policy(self) -> Policy: ...

    def explorer(self) -> Actor:
        """The network that gathers experience, with its live weights."""

    def modules(self) -> Iterator[nn.Module]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...


MakeLearner = Callable[[Spec, Scales, ModelConfig, Any, torch.device], Learner]


class Algorithm(NamedTuple):
    schema: type
    continuous: MakeLearner | None
    discrete: MakeLearner | None
    # Keys that mean nothing for discrete actions, each with the value, if any, that describes that learner.
    continuous_only: Mapping[str, object] = {}
    needs_data: bool = False
    needs_rewards: bool = True


ALGORITHMS = {
    "bc": Algorithm(BCConfig, BC, BC, needs_data=True, needs_rewards=False),
    "td3_bc": Algorithm(TD3BCConfig, TD3BC, None, needs_data=True),
    "iql": Algorithm(IQLConfig, IQL, None, needs_data=True),
    "cql": Algorithm(
        CQLConfig,
        CQL,
        DiscreteCQL,
        {"actor_lr": None, "num_repeat_actions": None, "imitation": 0, "penalty": "exact", "average_policy": True},
        needs_data=True,
    ),
    "sac": Algorithm(SACConfig, SAC, None),
    "dqn": Algorithm(MultiStepConfig, None, DQN),
}


def learner_for(name: str, spec: Spec) -> MakeLearner:
    kind = "discrete" if spec.discrete else "continuous"
    if make := getattr(ALGORITHMS[name], kind):
        return make
    fitting = (other for other, algorithm in ALGORITHMS.items() if getattr(algorithm, kind))
    alike = [other for other in fitting if ALGORITHMS[other].needs_data == ALGORITHMS[name].needs_data]
    offers = " or ".join(f"algo={other}" for other in reversed(alike))
    raise UserError(f"algo={name} cannot take {kind} actions, as these are. Use {offers}.")


def make_learner(spec: Spec, scales: Scales, model: ModelConfig, config: Any, device: torch.device) -> Learner:
    return learner_for(config.name, spec)(spec, scales, model, config, device)
