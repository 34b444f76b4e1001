"""Plays controllers through the same stretches of a log, and estimates the gain of one over another."""

import math
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor

from rrl.runtime import check_stop, seeded
from rrl.sim.controller import Controller
from rrl.sim.log import Log, spread
from rrl.sim.model import WorldModel
from rrl.sim.plant import Plant
from rrl.sim.simulate import Scenarios, Trajectory, simulate

STRETCHES, STRETCH_STEPS, EPISODE_STEPS, WARM_UP = 48, 400, 1_000, 96
MANY_EPISODES = 30  # a log with this many is one of episodes, whose starts matter
CONFIDENCE, PIECES = 0.95, 10


class Stretches(NamedTuple):
    frames: Tensor  # [S]: where each starts
    counted: Tensor  # [S, T] bool: the steps that count in a mean
    warm_up: int  # the logged steps that a controller has watched before

    @property
    def steps(self) -> int:
        return self.counted.shape[1]

    def mean(self, values: Tensor) -> Tensor:
        """From `[..., S, T]` to `[...]`."""
        return (values * self.counted).sum((-2, -1)) / self.counted.sum().clamp(min=1)


def is_episodic(log: Log) -> bool:
    return len(log.starts) >= MANY_EPISODES


def choose_stretches(log: Log, part: Log) -> tuple[Stretches, Stretches]:
    """With an empty memory, and warmed up. They may run on through the whole `log`, but only `part`'s steps count."""
    steps, lengths = min(STRETCH_STEPS, log.typical_length), part.last[part.starts] - part.starts
    if is_episodic(log) and log.typical_length <= EPISODE_STEPS:
        whole = min(EPISODE_STEPS, log.typical_length)
        cold = _stretches(log, part, spread(part.starts, STRETCHES * min(4, STRETCH_STEPS // whole + 1)), whole, 0)
        half = max(1, steps // 2)
        return cold, _stretches(log, part, spread(part.steps(half // 2, half), STRETCHES), half, WARM_UP)
    pieces = [part.starts[lengths > at] + at for at in range(0, int(lengths.max()), steps)]
    frames = torch.cat(pieces).sort().values
    frames = frames[4 * (part.last[frames] - frames) >= min(steps, part.typical_length)]  # no short remainders
    cold = _stretches(log, part, spread(frames, STRETCHES), steps, 0)
    return cold, cold._replace(warm_up=WARM_UP)


def _stretches(log: Log, part: Log, frames: Tensor, steps: int, warm_up: int) -> Stretches:
    reached, wanted = log.around(frames, 0, steps), frames[:, None] + torch.arange(steps, device=frames.device)
    is_own = (wanted < part.last[frames, None]) | (part.terminated[reached] & (reached == wanted))
    return Stretches(frames, (is_own & log.settled[reached]) | _has_ended(log, reached), warm_up)


def _has_ended(log: Log, frames: Tensor) -> Tensor:
    """`[S, T]` bool: whether a true end lies before each of the consecutive `frames`."""
    ends = log.terminated[frames].long()
    return ends.cumsum(1) - ends > 0


class Played(NamedTuple):
    """E members times S stretches of T steps."""

    trajectory: Trajectory  # with E times S rows
    rewards: Tensor  # [E, S, T], allowing for the chance that the episode has ended
    reached: Tensor  # [E, S, T]: the chance that it has not

    def by_member(self, values: Tensor) -> Tensor:
        """From the trajectory's `[E * S, K + T, ...]` to `[E, ..., S, T]`."""
        own = values[:, -self.rewards.shape[2] :].unflatten(0, self.rewards.shape[:2])
        return own.movedim((1, 2), (-2, -1))


@torch.no_grad()
def play(plant: Plant, controller: Controller, stretches: Stretches, offsets: Tensor | None = None) -> Played:
    """Every call meets the same noise. `offsets` `[S, T, A]` are added to the commands."""
    check_stop()
    members, frames = plant.model.members, stretches.frames
    scenarios = Scenarios.in_each_member(plant, frames, controller, stretches.warm_up)
    with seeded(frames.device, 0):
        found = simulate(
            plant, controller, scenarios, stretches.steps, offsets if offsets is None else offsets.repeat(members, 1, 1)
        )
    reached = torch.cat([torch.ones_like(found.ends[:, :1]), 1 - found.ends[:, :-1]], 1).cumprod(1)
    rewards = reached * found.rewards + (1 - reached) * plant.after_end
    return Played(found, *(it.unflatten(0, (members, -1)) for it in (rewards, reached)))


def logged_rewards(plant: Plant, stretches: Stretches) -> Tensor:
    """`[S, T]`, with true ends priced as in a simulation."""
    log, frames = plant.log, plant.log.around(stretches.frames, 0, stretches.steps)
    rewards = log.rewards[frames] - plant.end_cost * log.terminated[frames]
    return torch.where(_has_ended(log, frames), plant.after_end, rewards)


class Gain(NamedTuple):
    """In the reward of a step."""

    value: float
    error: float  # the standard error, over the members and the stretches
    margin: float  # to either side, at `CONFIDENCE`
    by_member: Tensor  # [E]: the most that each member's gain may be, given the stretches' standard error


def paired_gain(ours: Tensor, theirs: Tensor, stretches: Stretches, model: WorldModel) -> Gain:
    """From two controllers' rewards `[E, S, T]`. Members with a margin are no part of the estimate."""
    gains, counted = (ours - theirs).double(), stretches.counted
    by_member, drawn = stretches.mean(gains), model.drawn
    value = by_member[:drawn].mean()
    # A linear model's members are draws from its uncertainty. A network's are separate estimates, whose mean is used.
    of_members = by_member[:drawn].var().nan_to_num() / (1 if model.is_linear else drawn)
    # A short log has too few stretches to show their scatter, so each is cut into pieces.
    both, cuts = torch.stack([(gains[:drawn].mean(0) - value) * counted, counted]), math.ceil(PIECES / len(counted))
    deviations, counts = torch.cat([piece.sum(2) for piece in both.tensor_split(cuts, 2)], 1)
    used = int(counts.count_nonzero())
    of_stretches = deviations.square().sum() / counts.sum().clamp(min=1) ** 2 * used / max(used - 1, 1)
    quantiles = stdtrit([max(drawn - 1, 1), max(used - 1, 1)], (1 + CONFIDENCE) / 2)
    margin = (quantiles[0] ** 2 * of_members + quantiles[1] ** 2 * of_stretches).sqrt()
    return Gain(float(value), float((of_members + of_stretches).sqrt()), float(margin), by_member + of_stretches.sqrt())
