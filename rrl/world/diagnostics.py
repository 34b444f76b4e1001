"""Whether to believe a world: its errors on held-out stretches, and its response to a step in each action."""

from typing import NamedTuple

import torch
from torch import Tensor

from rrl.world.log import Log, draw
from rrl.world.model import Dynamics

LONGEST_HORIZON, RESPONSE_STEPS, RESPONSE_STARTS = 128, 200, 16
STEP_SHARE = 0.1  # of an action's range
ONSET = 0.05
MIN_EFFECT, MIN_CERTAINTY = 0.02, 2.0  # a clear response's size: in the column's standard deviations, and in its own


class Errors(NamedTuple):
    horizons: list[int]
    model: Tensor  # [horizons, Y]: the root mean square error, in the user's units
    no_change: Tensor
    usual: Tensor  # [Y]: the usual change in a step, over the whole log

    @property
    def relative(self) -> float:
        """The mean over horizons and columns of the error, as a share of that of "no change"."""
        return self.relative_within(LONGEST_HORIZON)

    def relative_within(self, steps: int) -> float:
        return float(self.by_horizon(steps).mean())

    def by_horizon(self, steps: int) -> Tensor:
        shares = (self.model / self.no_change.maximum(self.usual / 2)).clamp(max=3)
        return shares[: sum(horizon <= steps for horizon in self.horizons)].mean(1)


class Responses(NamedTuple):
    """The change of each learned entry after a step in each action, in the user's units: `[A, steps, Y]`."""

    mean: Tensor
    spread: Tensor  # over the members
    clear: Tensor  # [A, Y] bool: whether the response is large, and the members agree on it
    delays: Tensor  # [A, Y]: the steps in which nothing happens yet

    @property
    def delay(self) -> int:
        """The plant's delay: the longest time that an entry takes to answer the action that it answers soonest."""
        soonest = torch.where(self.clear, self.delays, RESPONSE_STEPS).amin(0)[self.clear.any(0)]
        return int(soonest.max()) if len(soonest) else 0


def rollout_steps(delay: int) -> int:
    """How far a policy's imagined rollouts reach: long enough for an action's effect to arrive and to be corrected."""
    return min(max(6 * delay, 16), LONGEST_HORIZON)


def longest_horizon(log: Log) -> int:
    return max(1, min(LONGEST_HORIZON, log.typical_length // 2))


@torch.no_grad()
def held_out_errors(model: Dynamics, log: Log, frames: Tensor, member: Tensor | None = None) -> Errors:
    """From these `frames`, under the logged actions. It takes each row's own `member`, or else the members' mean."""
    steps, learned = longest_horizon(log), list(model.layout.learned)
    horizons = [*(2**power for power in range((steps - 1).bit_length())), steps]
    predicted = expected(model, log, frames, steps) if member is None else model.run(log, frames, member, steps)
    logged = log.observations[log.around(frames, 0, steps + 1)][..., learned].double()
    errors = logged[:, 1:] - predicted[..., learned], logged[:, 1:] - logged[:, :1]
    own, no_change = (error.square().mean(0).sqrt()[[it - 1 for it in horizons]] for error in errors)
    return Errors(horizons, own, no_change, (model.change_std * model.std)[: model.outputs])


def by_member(
    model: Dynamics, log: Log, frames: Tensor, steps: int, actions: Tensor | None = None, **options: int
) -> Tensor:
    """`[E, B, steps, D]`: what each member expects."""
    members = model.architecture.members
    member = torch.arange(members, device=frames.device).repeat_interleave(len(frames))
    actions = None if actions is None else actions.repeat(members, 1, 1)
    return model.run(log, frames.repeat(members), member, steps, actions, **options).unflatten(0, (members, -1))


def expected(model: Dynamics, log: Log, frames: Tensor, steps: int, **options: int) -> Tensor:
    if not model.architecture.recurrent:  # members drift apart exponentially, so their mean is not the fit's own path
        weight, model = model.weight, model.resized(model.architecture._replace(members=1, width=0))
        model.weight.copy_(weight.mean(0))
    return by_member(model, log, frames, steps, None, **options).mean(0)


class Sensitivity(NamedTuple):
    """How a world answers actions that differ from the logged ones."""

    growth: float  # the late response to one changed action, over the early one
    variation: float  # the share of the response to a lasting change that depends on the state


@torch.no_grad()
def sensitivity(model: Dynamics, log: Log, frames: Tensor, reach: int) -> Sensitivity:
    """From the logged `frames`, for a plant whose actions take effect well within `reach` steps."""
    steps, learned = min(4 * reach, LONGEST_HORIZON), list(model.layout.learned)
    logged = log.actions[log.around(frames, 1, steps + 1)]
    offsets = 2 * STEP_SHARE * torch.randn_like(logged[:, :1]).sign()
    is_first = (torch.arange(steps, device=frames.device) == 0)[:, None]
    plain, once, lasting = (
        by_member(model, log, frames, steps, (logged + it).clamp(-1, 1)).mean(0)[..., learned]
        / model.std[: model.outputs]
        for it in (0, offsets * is_first, offsets)
    )
    sizes = (once - plain).square().mean((0, 2)).sqrt()
    response = (lasting - plain)[:, :reach].flatten(1)
    left = response - offsets[:, 0] @ (offsets[:, 0].pinverse() @ response)
    return Sensitivity(
        float(sizes[-1] / sizes[: reach // 4].max().clamp(min=1e-12)),
        float(left.square().sum() / response.square().sum().clamp(min=1e-12)),
    )


@torch.no_grad()
def step_responses(model: Dynamics, log: Log) -> Responses:
    """From logged states, with each action raised by `STEP_SHARE` of its range and held, against holding it."""
    steps, size = min(RESPONSE_STEPS, max(2, log.typical_length)), log.actions.shape[1]
    frames = draw(log.steps(), RESPONSE_STARTS)
    # A linear world answers alike everywhere, and the mean action keeps it clear of its bounds.
    held = log.actions[frames] if model.architecture.recurrent else log.actions.mean(0).expand(len(frames), -1)
    raised = (
        held.clamp(max=1 - 2 * STEP_SHARE) + 2 * STEP_SHARE * torch.eye(size + 1, size, device=frames.device)[:, None]
    )
    actions = raised.flatten(0, 1)[:, None].expand(-1, steps, -1)
    found = by_member(model, log, frames.repeat(size + 1), steps, actions)[..., list(model.layout.learned)]
    found = found.unflatten(1, (size + 1, -1)).mean(2)  # [E, A + 1, steps, Y]
    change = found[:, :-1] - found[:, -1:]
    mean, spread = change.mean(0), change.std(0)
    is_clear = (mean.abs() > MIN_EFFECT * model.std[: model.outputs]) & (mean.abs() > MIN_CERTAINTY * spread)
    # A response has begun when it stands out from the members' spread, from the noise, and from what follows soon.
    size_soon = mean.abs().cummax(1).values[:, (2 * torch.arange(steps, device=frames.device) + 8).clamp(max=steps - 1)]
    usual_change = (model.change_std * model.std)[: model.outputs]
    has_begun = mean.abs() > (3 * spread).maximum(ONSET * size_soon).maximum(2 * ONSET * usual_change)
    return Responses(mean, spread, is_clear.any(1), has_begun.int().argmax(1))
