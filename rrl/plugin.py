"""Everything that a plug-in needs to add an algorithm, a memory, an actor or a reader. docs/extending.md shows how."""

from rrl.algos.common import ActorConfig, CriticConfig, Learner, register_algorithm
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.config import AlgoConfig, ModelConfig, setting
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.data.readers.in_memory import register_reader
from rrl.losses import masked_mean, masked_mse, td_loss, td_target
from rrl.nn import (
    Actor,
    ActorHead,
    Critic,
    HistoryEncoder,
    Memory,
    QNetwork,
    encode,
    greedy_action,
    mlp,
    register_actor,
    register_memory,
    sample_actions,
)
from rrl.nn.actors.gaussian import cloning_losses

__all__ = [
    "Actor",
    "ActorConfig",
    "ActorHead",
    "AlgoConfig",
    "Batch",
    "Critic",
    "CriticConfig",
    "HistoryEncoder",
    "Learner",
    "Memory",
    "ModelConfig",
    "QNetwork",
    "Scalars",
    "Scales",
    "Spec",
    "cloning_losses",
    "encode",
    "frozen_copy",
    "greedy_action",
    "masked_mean",
    "masked_mse",
    "mlp",
    "polyak_update",
    "register_actor",
    "register_algorithm",
    "register_memory",
    "register_reader",
    "sample_actions",
    "setting",
    "td_loss",
    "td_target",
]  # fmt: skip
