"""Compares two policies in a world, on the same starts, exogenous inputs, members and noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from rrl.nn import Actor
from rrl.world.imagine import Imagination
from rrl.world.log import draw

STARTS, MAX_STEPS, CHUNK = 32, 400, 100


class Outcome(NamedTuple):
    """Means of a step, for each of E members and S starts."""

    reward: Tensor  # [E, S]
    broken: Tensor  # [E, S, constraints]
    disagreement: Tensor  # [E, S]


def comparison_starts(imagination: Imagination) -> tuple[Tensor, int]:
    """Logged frames, and how many steps to play from them. Where there are many episodes, they are their starts."""
    log = imagination.log
    steps = min(MAX_STEPS, log.typical_length)
    firsts = log.first.unique()
    return draw(firsts if len(firsts) >= STARTS else log.steps(after=steps), STARTS), steps


@torch.no_grad()
def play(imagination: Imagination, actor: Actor, frames: Tensor, steps: int) -> Outcome:
    """The policy starts with an empty memory. Seed torch alike for each policy, so that they meet the same noise."""
    members = imagination.model.architecture.members
    member = torch.arange(members, device=frames.device).repeat_interleave(len(frames))
    episodes = imagination.begin(actor, frames.repeat(members), member, torch.zeros_like(member), 0)
    alive, totals = torch.ones(len(member), 1, device=frames.device), []
    for done in range(0, steps, CHUNK):
        rollout = imagination.roll(actor, episodes, min(CHUNK, steps - done))
        survival = torch.cat([alive, 1 - rollout.ends], 1).cumprod(1)
        parts = (
            rollout.rewards[..., None] - imagination.after_end,
            rollout.margins < 0,
            rollout.disagreement.mean(-1, keepdim=True),
        )
        totals.append((survival[:, :-1, None] * torch.cat(parts, -1)).sum(1))
        episodes, alive = rollout.after, survival[:, -1:]
    means = torch.stack(totals).sum(0).unflatten(0, (members, -1)) / steps
    return Outcome(means[..., 0] + imagination.after_end, means[..., 1:-1], means[..., -1])


def gain_and_error(ours: Outcome, theirs: Outcome) -> tuple[float, float]:
    """The mean gain of a step, and its standard error: the members' spread, and the sampling error of the starts."""
    gains = ours.reward - theirs.reward
    return float(gains.mean()), float((gains.mean(1).var() + gains.mean(0).var() / gains.shape[1]).sqrt())


def logged_reward(imagination: Imagination, frames: Tensor, steps: int) -> float:
    """The mean reward of a step that the log has after the same `frames`."""
    log = imagination.log
    wanted = frames[:, None] + torch.arange(steps, device=frames.device)
    reached = log.around(frames, 0, steps)
    weights = (wanted == reached) & (log.baseline[reached] | imagination.model.layout.learns_ends)
    total = ((log.rewards[reached] - imagination.after_end) * weights).sum()
    return imagination.after_end + float(
        total / (weights.numel() if imagination.model.layout.learns_ends else weights.sum().clamp(min=1))
    )
