"""Whether to believe a world: its errors on held-out stretches, and its response to a step in each action."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rrl.sim.controller import Controller
from rrl.sim.log import Log, spread
from rrl.sim.model import WorldModel
from rrl.sim.plant import Plant
from rrl.sim.simulate import Scenarios, simulate
from rrl.world.arx import ARX

LONGEST_HORIZON, TEST_STARTS, GROUPS = 128, 256, 8
RESPONSE_STEPS, RESPONSE_STARTS = 200, 16
MIN_EFFECT = 0.02  # of a reading's standard deviation: a smaller response counts as none
DEPENDS, OUTCOME_STARTS = 0.15, 2048  # of an outcome's standard deviation: a smaller change is the fit's own noise
ONSET = 0.05  # of what soon follows: a response has begun when it is this large


@torch.no_grad()
def predicted(model: WorldModel, log: Log, frames: Tensor, steps: int, actions: Tensor | None = None) -> Tensor:
    """`[E, S, steps, D]`: what each member expects after the S `frames`, under `actions` or else the logged ones."""
    plant, plan = Plant(model, log), Controller()
    actions = log.actions[log.around(frames, 1, steps + 1)] if actions is None else actions
    offsets, noise = (it.repeat(model.members, 1, 1) for it in (actions, model.noise(log, frames, steps, True)))
    played = simulate(plant, plan, Scenarios.in_each_member(plant, frames, plan), steps, offsets, noise)
    return played.observations[:, -steps:].unflatten(0, (model.members, -1))


def expected(model: WorldModel, log: Log, frames: Tensor, steps: int) -> Tensor:
    """`[S, steps, D]`: the best prediction under the logged actions."""
    return predicted(model.best_fit() if isinstance(model, ARX) else model, log, frames, steps).mean(0)


class Errors(NamedTuple):
    """Mean squares `[groups, horizons, Y]` in the user's units. Each group of starts has its own part of the log."""

    horizons: list[int]
    model: Tensor
    no_change: Tensor
    usual: Tensor  # [Y]: the standard deviation of a step

    def relative(self, within: int = LONGEST_HORIZON, columns: list[int] | None = None) -> Tensor:
        """`[groups]`: the root mean square error as a share of that of "no change", over horizons and columns."""
        shares = (self.model.sqrt() / self.no_change.mean(0).sqrt().maximum(self.usual / 2)).clamp(max=3)
        return shares[:, : sum(horizon <= within for horizon in self.horizons), columns or slice(None)].mean((1, 2))


def held_out_starts(log: Log, longest: int = LONGEST_HORIZON) -> tuple[Tensor, int]:
    steps = max(1, min(longest, log.typical_length // 2))
    return spread(log.steps(min(steps // 2, 8), steps), TEST_STARTS), steps


def held_out_errors(model: WorldModel, log: Log, longest: int = LONGEST_HORIZON) -> Errors:
    (frames, steps), learned = held_out_starts(log, longest), list(model.roles.learned)
    horizons = [*(2**power for power in range((steps - 1).bit_length())), steps]
    logged = log.observations[log.around(frames, 0, steps + 1)][..., learned].double()
    errors = logged[:, 1:] - expected(model, log, frames, steps)[..., learned], logged[:, 1:] - logged[:, :1]
    squares = (
        error[:, [it - 1 for it in horizons]].square().tensor_split(min(GROUPS, len(frames))) for error in errors
    )
    own, no_change = (torch.stack([group.mean(0) for group in groups]) for groups in squares)
    return Errors(horizons, own, no_change, (model.change_std * model.std)[: model.outputs])


@torch.no_grad()
def outcome_inputs(plant: Plant, entries: list[int]) -> tuple[int, ...]:
    """Those of the `entries` that a learned reward or end depends on: it is worse with those of another time."""
    model, log, plan, found = plant.model, plant.log, Controller(), []
    frames, trial = spread(log.steps(), OUTCOME_STARTS), replace(log, observations=log.observations.clone())
    plant, actions = Plant(model, trial, None, plant.outcomes), log.actions[frames + 1, None]

    def outcomes() -> Tensor:
        starts = Scenarios.at(plant, frames, torch.zeros_like(frames))
        played = simulate(
            plant, plan, starts, 1, actions, model.noise(trial, frames, 1, not model.replays_disturbances)
        )
        return torch.cat([played.rewards * model.roles.learns_reward, played.ends], 1)

    usual = outcomes()
    logged = torch.stack([log.rewards[frames] * model.roles.learns_reward, log.terminated[frames]], 1)
    for entry in entries:
        trial.observations[:, entry] = log.observations[:, entry].roll(len(log.first) * 3 // 7)
        worse = ((mixed := outcomes()) - logged).square() - (usual - logged).square()
        is_real = worse.mean(0) > 2 * worse.std(0) / len(frames) ** 0.5  # a network also reacts to inputs of no use
        found += [entry] * bool((is_real & ((mixed - usual).std(0) > DEPENDS * usual.std(0))).any())
        trial.observations[:, entry] = log.observations[:, entry]
    return tuple(found)


class Responses(NamedTuple):
    """The change of each learned entry after a step in each action, in the user's units."""

    size: Tensor  # [A]: the step, in units of ±1
    mean: Tensor  # [A, steps, Y]
    spread: Tensor  # over the members that have no margin
    clear: Tensor  # [A, Y] bool: whether the response is large enough to matter, and the members agree on it
    delays: Tensor  # [A, Y]: the steps in which nothing happens yet

    @property
    def delay(self) -> int:
        """The plant's delay: the longest time that an entry takes to answer the action that it answers soonest."""
        soonest = torch.where(self.clear, self.delays, RESPONSE_STEPS).amin(0)[self.clear.any(0)]
        return int(soonest.max()) if len(soonest) else 0


def step_responses(model: WorldModel, log: Log) -> Responses:
    """Between two held values of each action, a tenth of its limits apart, or a quarter of its logged span if less."""
    steps, count = min(RESPONSE_STEPS, max(2, log.typical_length)), log.actions.shape[1]
    frames, (low, high) = spread(log.steps(), 1 if model.is_linear else RESPONSE_STARTS), log.actions.aminmax(dim=0)
    size = ((high - low) / 4).clamp(max=0.2)
    # A linear model answers alike everywhere, so it is played far from any bound. A network is played from the log.
    held = (log.actions.mean(0)[None] if model.is_linear else log.actions[frames]).clamp(
        low + size / 2, high - size / 2
    )
    halves = torch.diag(size / 2)[:, None]
    actions = torch.cat([held + halves, held - halves]).flatten(0, 1)
    plant, starts = Plant(model, log), frames.repeat(2 * count)
    plant.spec = model.spec.without_rate  # so that the response is the plant's, and not the actuator's
    noise = model.noise(log, starts, steps, expected=not model.replays_disturbances).repeat(model.members, 1, 1)
    offsets, plan = actions[:, None].repeat(model.members, steps, 1), Controller()
    with torch.no_grad():
        found = simulate(plant, plan, Scenarios.in_each_member(plant, starts, plan), steps, offsets, noise).expected
    found = found.unflatten(0, (model.members, 2, count, -1)).mean(3)[: model.drawn]
    change = found[:, 0] - found[:, 1]
    mean, scatter = change[0] if model.replays_disturbances else change.mean(0), change.std(0)
    is_clear = (mean.abs() > MIN_EFFECT) & (mean.abs() > 2 * scatter)
    soon = mean.abs().cummax(1).values[:, (2 * torch.arange(steps, device=frames.device) + 8).clamp(max=steps - 1)]
    has_begun = (mean.abs() > ONSET * soon.clamp(min=MIN_EFFECT)) & (
        mean.abs() > 3 * scatter * (not model.replays_disturbances)
    )
    units = model.std[: model.outputs]
    return Responses(size, mean * units, scatter * units, is_clear.any(1), has_begun.int().argmax(1))
