"""One step of a policy, from a raw observation to an action. `Policy.act` and the ONNX graph both run this."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rrl.core.observations import map_parts
from rrl.data import Carry, Frames, Spec
from rrl.nn.heads import deterministic_action
from rrl.nn.networks import Actor, PureNetwork


def acting_carry(actor: Actor | PureNetwork, *batch_shape: int) -> Carry:
    """The encoder's carry (its recurrent hidden state), the last action, and any readings that are held."""
    spec, carry = actor.encoder.spec, actor.encoder.initial_carry(*batch_shape)
    action = carry["frame"].new_zeros((*batch_shape, spec.actions.size))
    carry["action"] = deterministic_action(spec, action) if spec.discrete else action
    if spec.table.hold is not None:
        carry |= {name: action.new_zeros((*batch_shape, len(spec.needed_entries))) for name in ("held", "age")}
    return carry


def act(
    actor: Actor | PureNetwork, observation: Frames, carry: Carry, first: Tensor, choose: Callable[[Tensor], Tensor]
) -> Carry:
    """The next carry, whose `action` is the one to apply, within ±1 or as a position among the choices.

    `observation` is raw, `[*batch, *observation_shape]`, and `first` is `[*batch]`. `choose` maps the head's output to
    an encoded action.
    """
    spec, previous, readings, restart = actor.encoder.spec, carry["action"], dict[str, Tensor](), first
    if spec.table.hold is not None:
        observation, readings, resumed = _hold_readings(spec, observation, carry, first)
        restart = first | resumed  # as in training, where a long gap cuts the episode

    time = first.ndim
    frames = map_parts(lambda part: part.unsqueeze(time), spec.prepare(observation, carry["frame"].dtype))
    features, encoded = actor.encoder(frames, previous.unsqueeze(time), carry, restart.unsqueeze(time))
    action = choose(actor.head(features.squeeze(time)))
    if spec.limits_rate:
        position = spec.actuator_position(observation, previous, carry["started"] & ~restart)
        action = spec.amounts.from_move(action, *position)
        if not spec.actuator:  # the limit also holds across a gap
            action = action.clamp(*spec.amounts.reach(previous, carry["started"] & ~first))
    return encoded | {"action": action} | readings


def lost_readings(spec: Spec, age: Tensor) -> Tensor:
    """Which entries of `age` `[*batch, N]` have had no reading for longer than `env.missing.hold`, or ever."""
    return (age == 0) | (age > (spec.table.hold or 0) + 1)


def _hold_readings(spec: Spec, observation: Any, carry: Carry, first: Tensor) -> tuple[Tensor, Carry, Tensor]:
    """The observation with no NaN, the carry's new parts, and the `[*batch]` rows in which a long gap has just ended.

    An `age` is 1 for a fresh reading, 2 if it was held once, and 0 if the episode has had none.
    """
    needed = spec.needed_entries
    reading, before = observation[..., needed], torch.where(first[..., None], 0.0, carry["age"])
    missing, seen = reading.isnan(), before > 0
    stand_in = torch.where(seen, carry["held"], reading.new_tensor([spec.table.typical[entry] for entry in needed]))
    held = torch.where(missing, stand_in, reading)
    age = torch.where(missing, torch.where(seen, before + 1, 0.0), 1.0)
    resumed = lost_readings(spec, before).any(-1) & ~lost_readings(spec, age).any(-1)
    # The other entries are never read, so each may repeat the first.
    places = [needed.index(entry) if entry in needed else 0 for entry in range(len(spec.table.observation))]
    return held[..., places], {"held": held, "age": age}, resumed
