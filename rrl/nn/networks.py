"""Whole networks: a history encoder with a head."""

from inspect import signature
from typing import Any

from torch import Tensor, nn

from rrl.config import ModelConfig
from rrl.core import UserError
from rrl.data import Batch, Carry, Frames, Scales, Spec
from rrl.nn.encoder import HistoryEncoder
from rrl.nn.heads import QHeads, mlp, only_allowed
from rrl.nn.incremental import IncrementalHead
from rrl.registry import ACTORS


class Recurrent(nn.Module):
    encoder: HistoryEncoder
    head: nn.Module

    def learning_rates(self, lr: float, memory_scale: float) -> list[tuple[nn.Module, float]]:
        """The encoder and the head, each with its learning rate."""
        return [(self.encoder, lr * memory_scale), (self.head, lr)]


def encode(batch: Batch, *networks: Recurrent) -> list[Tensor]:
    """The features `[B, T+1, F]` of each of a learner's `networks`. List target networks last."""
    encoders, found = [it.encoder for it in networks], {}
    for reads_hidden in (False, True):
        if alike := [it for it in encoders if it.spec.reads_hidden == reads_hidden]:
            found[reads_hidden] = iter(alike[0].encode_with(alike[1:], batch))
    return [next(found[it.spec.reads_hidden]) for it in encoders]


def best_action(network: "Actor | PureNetwork", output: Tensor) -> Tensor:
    """The encoded action `[..., *action]` that a policy takes for its head's `output`, for either kind of action."""
    if (spec := network.encoder.spec).discrete:
        return spec.choices.pick(output, lambda scores: scores.argmax(-1))
    return spec.amounts.snap(network.head.act(output))


class Actor(Recurrent):
    """The network that acts. Its head gives a score for each discrete action, or is `model.actor`'s `ActorHead`."""

    head: Any

    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales | None = None) -> None:
        super().__init__()
        self.encoder = HistoryEncoder(spec, model, scales)
        if spec.discrete:
            self.head = mlp(self.encoder.output_size, model.head_sizes, spec.actions.size, model.layer_norm)
            return
        head, arguments = ACTORS.get(model.actor), (self.encoder.output_size, spec, model)
        try:
            signature(head).bind(*arguments, **model.actor_args)
        except TypeError as error:
            raise UserError(f"model.actor_args do not fit model.actor={model.actor}: {error}.") from error
        self.head = head(*arguments, **model.actor_args)
        if model.incremental:
            self.head = IncrementalHead(self.head, spec.state_size, spec.amounts)

    @property
    def last_layer(self) -> nn.Linear:
        return [it for it in self.head.modules() if isinstance(it, nn.Linear)][-1]

    def forward(self, batch: Batch) -> Tensor:
        """`[B, T+1, outputs]`. Actions that the data's masks forbid get a very low score."""
        return self.outputs(self.encoder.encode(batch), batch)

    def outputs(self, features: Tensor, batch: Batch) -> Tensor:
        return only_allowed(self.head(features), batch.allowed)


class QNetwork(Actor):
    """A Q-value for each discrete action. It acts by their argmax, so a `Policy` stores it like an actor."""


class PureNetwork(nn.Module):
    """An actor as a pure function of its inputs and its carry, for `torch.func`."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.encoder, self.head = actor.encoder, actor.head

    def initial_carry(self, *batch_shape: int) -> Carry:
        return self.encoder.initial_carry(*batch_shape)

    def forward(
        self,
        frames: Frames,
        previous_actions: Tensor,
        carry: Carry,
        first: Tensor | None,
        rewards: Tensor | None = None,
    ) -> tuple[Tensor, Carry]:
        """The head's `[*batch, T, outputs]` and the new carry. Under `vmap`, `first` must be given."""
        features, carry = self.encoder(frames, previous_actions, carry, first, rewards)
        return self.head(features), carry


class Critic(Recurrent):
    """Several Q heads for continuous actions, on one memory that the actor does not share.

    Under `env.privileged` it also reads the hidden entries.
    """

    head: QHeads

    def __init__(self, spec: Spec, model: ModelConfig, scales: Scales, count: int = 2) -> None:
        super().__init__()
        self.encoder = HistoryEncoder(spec.for_critics, model, scales)
        self.head = QHeads(self.encoder.output_size, spec.amounts, model.head_sizes, model.layer_norm, count)
