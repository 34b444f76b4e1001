"""A policy's step with a status, so that a host can fall back to its own controller. docs/export.md specifies it."""

from typing import cast

import torch
from torch import Tensor

from rrl.data import Carry, DiscreteActions, Frames, MultiDiscreteActions, Spec
from rrl.data.scales import RANGE_MARGIN
from rrl.data.table_columns import is_lost
from rrl.deploy.acting import Choice, act_or_skip, select_rows
from rrl.nn.encoder import HistoryEncoder
from rrl.nn.networks import Actor, PureNetwork

FINE, HELD, UNLIKE_DATA = 0, 1, 2
CHANGE_FACTOR = 2.0  # times the data's largest change in a step
STDS, CHANGE_STDS = 6.0, 30.0  # these serve for a policy that stores no ranges


def guarded_act(
    actor: Actor | PureNetwork, observation: Frames, carry: Carry, first: Tensor, applied: Tensor, how: Choice
) -> tuple[Carry, Tensor]:
    """Like `act`, and also the status `[*batch]`. `applied` `[*batch, entries]` led to this observation, or is NaN."""
    spec = actor.encoder.spec
    if not spec.discrete:  # an entry that is not known is the policy's own
        own = spec.amounts.to_user_units(carry["action"]).reshape(applied.shape)
        applied = torch.where(applied.isfinite() | ~applied.isfinite().any(-1, keepdim=True), applied, own)
    is_known = applied.isfinite().all(-1)
    carry = carry | {
        "action": select_rows(is_known, _encoded(spec, torch.where(is_known[..., None], applied, 0.0)), carry["action"])
    }
    after, lost = act_or_skip(actor, observation, carry, first, how)
    is_held = first & False
    if "age" in after:
        is_held, lost = (after["age"] > 1).any(-1), is_lost(after["age"], spec.table.hold).any(-1)
    # After readings were held, the change spans several steps.
    steps = carry["age"].amax(-1, keepdim=True).clamp(min=1) if "age" in after else 1.0
    is_unlike = _is_unlike_data(
        actor.encoder, after["frame"], (after["frame"] - carry["frame"]) / steps, carry["started"] & ~first
    )
    for entry in spec.table.categories.keys() & spec.needed_entries:
        code, count = cast(Tensor, observation)[..., entry], len(spec.table.categories[entry])
        is_unlike = is_unlike | (code < 0) | (code >= count) | ((code.round() - code).abs() > 0)
    if spec.limits_rate:  # with no fresh reading of the actuator, what was applied says where it stands
        from_applied = is_known & (is_held | lost | (not spec.actuator))
        after["action"] = after["action"].clamp(*spec.amounts.reach(carry["action"], from_applied))
    if spec.unseen_actions:
        is_unlike = is_unlike | (spec.is_unseen(after["action"]).sum(-1) > 0)
    if how.reward is not None:
        lost = lost | (~how.reward.isfinite() & carry["started"] & ~first)
    if spec.stuck_after:
        limits = after["still"].new_tensor([it or torch.inf for it in spec.stuck_after])
        is_unlike = is_unlike | ((after["still"] >= limits).sum(-1) > 0)
    return after, torch.where(lost | is_unlike, UNLIKE_DATA, is_held.long())


def _is_unlike_data(encoder: HistoryEncoder, numbers: Tensor, change: Tensor, has_previous: Tensor) -> Tensor:
    if ranges := encoder.spec.ranges:
        low, high, largest = numbers.new_tensor(ranges).unbind(1)
        slack = RANGE_MARGIN * (high - low) + 1e-5 * high.abs()
        low, high, largest = low - slack, high + slack, CHANGE_FACTOR * largest + 1e-5 * high.abs()
    else:
        low, high = encoder.frame_mean - STDS * encoder.frame_std, encoder.frame_mean + STDS * encoder.frame_std
        largest = CHANGE_STDS * encoder.change_std
    return ((numbers < low) | (numbers > high) | ((change.abs() > largest) & has_previous[..., None])).sum(-1) > 0


def _encoded(spec: Spec, applied: Tensor) -> Tensor:
    """A text label comes as its index among the labels."""
    actions = spec.actions
    if isinstance(actions, DiscreteActions):
        labels = range(actions.size) if isinstance(actions.labels[0], str) else actions.labels
        return (applied - applied.new_tensor(labels)).abs().argmin(-1)
    if not isinstance(actions, MultiDiscreteActions):
        return actions.to_unit(applied)
    entries = zip(applied.split(1, -1), actions.values, strict=True)
    places = [(entry - entry.new_tensor(values.tolist())).abs().argmin(-1) for entry, values in entries]
    if len(actions.branches) > 1:
        return torch.stack(places, -1)
    joint = places[0]
    for place, count in zip(places[1:], actions.counts[1:], strict=True):
        joint = joint * count + place
    return joint
