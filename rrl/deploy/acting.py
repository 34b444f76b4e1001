"""One step of a policy, from a raw observation to an action. `Policy.act` and the ONNX graph both run this."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rrl.core.observations import map_parts, named_parts
from rrl.data import Carry, Frames, Spec
from rrl.data.table_columns import is_lost
from rrl.nn.networks import Actor, PureNetwork, best_action


class Choice(NamedTuple):
    """How a step's action is chosen, and the reward `[*batch]` of the step before, for a model that reads it."""

    pick: Callable[[Tensor], Tensor]  # to an encoded action, from the discrete actions' scores or the head's action
    sampled: bool = False
    reward: Tensor | None = None


def acting_carry(actor: Actor | PureNetwork, *batch_shape: int) -> Carry:
    """The encoder's carry (its recurrent hidden state), the last action, and any readings that are held."""
    spec, carry = actor.encoder.spec, actor.encoder.initial_carry(*batch_shape)
    action = carry["frame"].new_zeros((*batch_shape, spec.actions.size))
    carry["action"] = best_action(actor, action) if spec.discrete else action
    if not spec.discrete and actor.head.state_size:
        carry["actor"] = action.new_zeros((*batch_shape, actor.head.state_size))
    if spec.table.hold is not None:
        carry |= {name: action.new_zeros((*batch_shape, len(spec.needed_entries))) for name in ("held", "age")}
    if spec.stuck_after:
        carry["still"] = torch.zeros_like(carry["frame"])  # for how many steps each number has not changed
    return carry


def act(actor: Actor | PureNetwork, observation: Frames, carry: Carry, first: Tensor, how: Choice) -> Carry:
    """The next carry, whose `action` is the one to apply, within ±1 or as a position among the choices.

    `observation` `[*batch, *observation_shape]` is raw but `Spec.centered`, and `first` is `[*batch]`.
    """
    spec, previous, readings, restart = actor.encoder.spec.after_centering, carry["action"], dict[str, Tensor](), first
    if spec.table.hold is not None:
        observation, readings, resumed = _hold_readings(spec, observation, carry, first)
        restart = first | resumed  # as in training, where a long gap cuts the episode

    time = first.ndim
    frames = map_parts(lambda part: part.unsqueeze(time), spec.prepare(observation, carry["frame"].dtype))
    features, encoded = actor.encoder(frames, previous.unsqueeze(time), carry, restart.unsqueeze(time), how.reward)
    output = actor.head(features.squeeze(time))
    if "actor" in carry:
        state = torch.where((restart | ~carry["started"])[..., None], 0.0, carry["actor"])
        output, readings["actor"] = actor.head.step(output, state, how.sampled)
    elif not spec.discrete:
        output = actor.head.step(output, output[..., :0], how.sampled)[0]
    action = how.pick(output)
    if spec.limits_rate:
        position = spec.actuator_position(observation, previous, carry["started"] & ~restart)
        action = spec.amounts.from_move(action, *position)
        if not spec.actuator:  # the limit also holds across a gap
            action = action.clamp(*spec.amounts.reach(previous, carry["started"] & ~first))
    if spec.stuck_after:
        is_same = (encoded["frame"] == carry["frame"]) & (carry["started"] & ~restart)[..., None]
        readings["still"] = torch.where(is_same, carry["still"] + 1, 0.0)
    return encoded | {"action": action} | readings


def act_or_skip(
    actor: Actor | PureNetwork, observation: Frames, carry: Carry, first: Tensor, how: Choice
) -> tuple[Carry, Tensor]:
    """Like `act`, but nothing that is NaN or infinite reaches the carry.

    With no rule for holding a reading, such a step is skipped: the memory stays, and the last action repeats. It also
    returns the `[*batch]` rows that were.
    """
    spec = actor.encoder.spec
    stand_in = 0.0 if spec.table.hold is None else torch.nan  # `act` holds the last reading in place of a NaN
    how = how._replace(reward=None if how.reward is None else torch.where(how.reward.isfinite(), how.reward, 0.0))
    after = act(actor, map_parts(lambda it: torch.where(it.isfinite(), it, stand_in), observation), carry, first, how)
    if spec.table.hold is not None:
        return after, first & False
    parts = list(named_parts(spec.visible(observation)).values())
    if spec.limits_rate and spec.actuator:
        parts.append(cast(Tensor, observation)[..., list(spec.actuator)])
    broken = torch.stack([(~part.isfinite()).reshape((*first.shape, -1)).sum(-1) for part in parts]).sum(0) > 0
    skipped = carry | {"started": carry["started"] & ~first}
    return map_parts(lambda new, old: select_rows(broken, old, new), after, skipped), broken


def select_rows(chosen: Tensor, ours: Tensor, otherwise: Tensor) -> Tensor:
    chosen = chosen.reshape((*chosen.shape, *[1] * (ours.ndim - chosen.ndim)))
    return (chosen & ours) | (~chosen & otherwise) if ours.dtype == torch.bool else torch.where(chosen, ours, otherwise)


def _hold_readings(spec: Spec, observation: Any, carry: Carry, first: Tensor) -> tuple[Tensor, Carry, Tensor]:
    """The observation with no NaN, the carry's new parts, and the `[*batch]` rows in which a long gap just ended."""
    needed = spec.needed_entries
    reading, before = observation[..., needed], torch.where(first[..., None], 0.0, carry["age"])
    missing, seen = reading.isnan(), before > 0
    stand_in = torch.where(seen, carry["held"], reading.new_tensor([spec.table.typical[entry] for entry in needed]))
    held = torch.where(missing, stand_in, reading)
    age = torch.where(missing, torch.where(seen, before + 1, 0.0), 1.0)
    resumed = is_lost(before, spec.table.hold).any(-1) & ~is_lost(age, spec.table.hold).any(-1)
    # The other entries are never read, so each may repeat the first.
    places = [needed.index(entry) if entry in needed else 0 for entry in range(len(spec.table.observation))]
    return held[..., places], {"held": held, "age": age}, resumed
