"""The one loop that plays a controller in a plant. Gradients pass through every step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rrl.core.observations import map_parts
from rrl.data import Carry
from rrl.sim.controller import Controller, warmed_up
from rrl.sim.plant import Plant


class Scenarios(NamedTuple):
    """B simulated episodes in progress. K is the plant's `history`."""

    frame: Tensor  # [B]: the logged frame that each has reached, which gives its replayed entries
    member: Tensor  # [B]: an episode keeps its member, since a model's errors last
    observations: Tensor  # [B, K + 1, D]: the latest ones
    actions: Tensor  # [B, K + 1, A] within ±1, which led to them
    state: Carry  # the model's
    carry: Carry  # the controller's recurrent hidden state, before it reads the latest observation

    @staticmethod
    @torch.no_grad()
    def at(plant: Plant, frames: Tensor, member: Tensor, carry: Carry | None = None) -> "Scenarios":
        log, recent = plant.log, plant.log.around(frames, -plant.history, 1)
        state = plant.model.observe(log, frames, member)
        return Scenarios(frames, member, log.observations[recent], log.actions[recent], state, carry or {})

    @staticmethod
    def in_each_member(plant: Plant, frames: Tensor, controller: Controller, warm_up: int = 0) -> "Scenarios":
        """E times S episodes from the S `frames`, after the `controller` has watched `warm_up` logged steps."""
        members = plant.model.members
        carry = warmed_up(controller, plant.log, frames, torch.full_like(frames, warm_up), warm_up)
        carry = map_parts(lambda part: torch.cat([part] * members), carry)
        member = torch.arange(members, device=frames.device).repeat_interleave(len(frames))
        return Scenarios.at(plant, frames.repeat(members), member, carry)

    def combine(self, function: Callable[..., Tensor], *others: "Scenarios") -> "Scenarios":
        return Scenarios(*(map_parts(function, *parts) for parts in zip(self, *others, strict=True)))


class Trajectory(NamedTuple):
    """T steps of B episodes."""

    observations: Tensor  # [B, K + T + 1, D], from the scenarios' own on
    actions: Tensor  # [B, K + T + 1, A] within ±1, which led to them
    commands: Tensor  # [B, T, A]: the controller's, before any offsets
    rewards: Tensor  # [B, T]
    ends: Tensor  # [B, T]: the probability of a true end
    slack: Tensor  # [B, T, constraints]
    expected: Tensor  # [B, T, Y]: see `Outputs`
    disagreement: Tensor | None  # [B, T]
    memories: Tensor | None  # [B, T + 1, M]: see `WorldModel.memory`
    after: Scenarios

    @property
    def inputs(self) -> tuple[Tensor, Tensor]:
        """The observations `[B, T, D]` that the controller acted on, and the actions that led to them."""
        steps = self.rewards.shape[1]
        return self.observations[:, -steps - 1 : -1], self.actions[:, -steps - 1 : -1]


def simulate(
    plant: Plant,
    controller: Controller,
    scenarios: Scenarios,
    steps: int,
    offsets: Tensor | None = None,
    noise: Tensor | None = None,
    with_memories: bool = False,
) -> Trajectory:
    """`offsets` `[B, T, A]` are added to the commands. `noise` is from `WorldModel.noise`, or is drawn here."""
    model, log = plant.model, plant.log
    frame, member, past_observations, past_actions, state, carry = scenarios
    noise = model.noise(log, frame, steps, expected=False) if noise is None else noise
    future, has_previous = log.around(frame, 1, steps + 1), frame > log.first[frame]
    observations, actions = [past_observations[:, -1]], [past_actions[:, -1]]
    commands, outputs, memories = [], [], [model.memory(state) if with_memories else None]
    for step, logged in enumerate(log.observations[future].unbind(1)):
        command, carry = controller.act(observations[-1][:, None], actions[-1][:, None], carry)
        commands.append(command)
        command = command[:, 0] if offsets is None else command[:, 0] + offsets[:, step]
        actions.append(plant.actuate(command, observations[-1], actions[-1], has_previous | (step > 0)))
        state, output = model.step(state, actions[-1], logged, noise[:, step])
        observations.append(plant.observation(output.readings, actions[-1], logged))
        outputs.append(output)
        memories.append(model.memory(state) if with_memories else None)

    def stacked(parts: list) -> Tensor | None:
        return None if parts[0] is None else torch.stack(parts, 1)

    seen = torch.cat([past_observations, torch.stack(observations[1:], 1)], 1)
    applied, kept = torch.cat([past_actions, torch.stack(actions[1:], 1)], 1), past_actions.shape[1]
    disagreement, rewards, ends = (stacked([it[at] for it in outputs]) for at in (2, 3, 4))
    return Trajectory(
        seen,
        applied,
        torch.cat(commands, 1),
        *plant.score(seen, applied, steps, rewards, ends),
        torch.stack([it.expected for it in outputs], 1),
        disagreement,
        stacked(memories),
        Scenarios(future[:, -1], member, seen[:, -kept:], applied[:, -kept:], state, carry),
    )
