"""Everything that a plug-in needs to add an algorithm, a memory or a reader. docs/extending.md shows how."""

from rrl.algos.common import ActorConfig, CriticConfig, Learner, register_algorithm
from rrl.algos.common.optim import frozen_copy, polyak_update
from rrl.config import AlgoConfig, ModelConfig, setting
from rrl.data import Batch, Scalars, Scales, Spec
from rrl.data.readers.in_memory import register_reader
from rrl.losses import cloning_losses, masked_mean, masked_mse, td_loss, td_target
from rrl.nn import (
    Actor,
    Critic,
    HistoryEncoder,
    Memory,
    QNetwork,
    encode,
    greedy_action,
    mlp,
    register_memory,
    sample_actions,
)

__all__ = [
    "Actor", "ActorConfig", "AlgoConfig", "Batch", "Critic", "CriticConfig", "HistoryEncoder", "Learner", "Memory",
    "ModelConfig", "QNetwork", "Scalars", "Scales", "Spec", "cloning_losses", "encode", "frozen_copy",
    "greedy_action", "masked_mean", "masked_mse", "mlp", "polyak_update", "register_algorithm",
    "register_memory", "register_reader", "sample_actions", "setting", "td_loss", "td_target",
]  # fmt: skip
