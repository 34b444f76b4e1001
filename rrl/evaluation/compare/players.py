"""Plays any stored policy, or the baseline's clone, through stretches of a log in a world."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rrl.core import UserError, format_names, normalize_name, require
from rrl.core.observations import map_parts
from rrl.data import Spec
from rrl.deploy.acting import act, acting_carry
from rrl.deploy.policy import Policy
from rrl.nn import deterministic_action
from rrl.runtime.seeding import reseed
from rrl.world.imagine import Imagination, select
from rrl.world.model import of_member

WARM_UP = 96  # logged steps that a warmed-up policy has read


def matching_entries(own: tuple[str, ...], task: tuple[str, ...], sizes: tuple[int, int], role: str) -> list[int]:
    """For each of a policy's `own` entries, the task's. They match by name, or by position if either has no names."""
    names = [normalize_name(name) for name in task]
    if own and task and set(map(normalize_name, own)) <= set(names):
        return [names.index(normalize_name(name)) + own[:at].count(name) for at, name in enumerate(own)]
    if own and task:
        lacking = [name for name in own if normalize_name(name) not in names]
        raise UserError(f"The policy has the {role} columns {format_names(lacking)}, which the task lacks.")
    require(sizes[0] == sizes[1], f"The policy's {role} has {sizes[0]} entries, and the task's has {sizes[1]}.")
    return list(range(sizes[0]))


class Player:
    """A policy behind the task's own columns and units. Its memory follows the actions that were really applied."""

    def __init__(self, policy: Policy, task: Spec, device: torch.device) -> None:
        own, table = policy.spec, task.table
        is_vector = isinstance(own.observation_shape, tuple) and len(own.observation_shape) == 1
        require(
            is_vector and not own.discrete and not own.amounts.labels,
            "The policy has other kinds of observation or action than the task.",
        )
        sizes: Any = own.observation_shape[0], task.observation_shape[0]  # type: ignore[index]
        self.entries = matching_entries(own.table.observation, table.observation, sizes, "observation")
        self.actions = matching_entries(own.table.action, table.action, (own.actions.size, task.actions.size), "action")
        require(len(self.actions) == task.actions.size, "The policy does not set all of the task's actions.")
        self.codes = {}
        for entry, labels in own.table.categories.items():
            known, theirs = [label.lower() for label in labels], table.categories.get(self.entries[entry], ())
            codes = [known.index(label.lower()) if label.lower() in known else -1 for label in theirs]
            self.codes[entry] = torch.tensor(codes or range(len(labels)), dtype=torch.float32, device=device)
        self.spec, self.network = own, policy.network().requires_grad_(False).to(device)
        self.task_order = sorted(range(len(self.actions)), key=self.actions.__getitem__)

    def reset(self, rows: int) -> None:
        self.carry = acting_carry(self.network, rows)

    def act(self, observation: Tensor, applied: Tensor, active: Tensor | None = None) -> Tensor:
        """The command `[B, A]` for `observation` `[B, D]`, which `applied` led to. Only `active` rows remember it."""
        spec, seen = self.spec, observation[:, self.entries]
        for entry, codes in self.codes.items():
            seen[:, entry] = codes[seen[:, entry].long()]
        before = self.carry | {"action": spec.amounts.to_unit(applied[:, self.actions])}
        after = act(self.network, seen, before, ~before["started"], lambda output: deterministic_action(spec, output))
        self.carry = after if active is None else map_parts(lambda new, old: select(active, new, old), after, before)
        return spec.amounts.to_user_units(after["action"]).reshape(len(seen), -1)[:, self.task_order]


class Stretches(NamedTuple):
    frames: Tensor  # [S]: where each starts in the log
    steps: int
    warm: bool  # whether the policy has read the log before that


class Played(NamedTuple):
    """E members times S stretches of T steps, in the user's units. The first two start `lookback` steps earlier."""

    observations: Tensor  # [E, S, lookback + T + 1, D]
    actions: Tensor  # [E, S, lookback + T + 1, A], which led to them
    rewards: Tensor  # [E, S, T], allowing for the chance that the episode has ended
    broken: Tensor  # [E, S, constraints]: the share of the steps
    reached: Tensor  # [E, S, T]
    distance: float  # the mean squared distance from the clone's commands, in units of ±1


class Arena:
    def __init__(self, imagination: Imagination, clone: Policy) -> None:
        self.imagination, self.log, self.spec = imagination, imagination.log, imagination.spec
        self.device = self.log.first.device
        self.clone, self.shadow = (Player(clone, self.spec, self.device) for _ in range(2))
        self.unit = torch.tensor(self.spec.amounts.move_size, device=self.device).clamp(min=1e-30)

    def in_user_units(self, unit: Tensor) -> Tensor:
        return self.spec.amounts.to_user_units(unit).reshape(unit.shape)

    def _start(self, player: Player, frames: Tensor, warm: bool) -> None:
        player.reset(len(frames))
        longest = min(WARM_UP, int((frames - self.log.first[frames]).max())) if warm else 0
        for back in range(longest, 0, -1):
            past = (frames - back).clamp(min=self.log.first[frames])
            player.act(self.log.observations[past], self.in_user_units(self.log.actions[past]), past == frames - back)

    @torch.no_grad()
    def residuals(self, stretches: Stretches) -> Tensor:
        """`[S, T, A]`: what the logged actions add to the clone's commands, such as noise and manual moves."""
        log, frames = self.log, self.log.around(stretches.frames, 0, stretches.steps + 1)
        actions = self.in_user_units(log.actions[frames])
        self._start(self.clone, stretches.frames, warm=True)
        commands = [self.clone.act(log.observations[frames[:, at]], actions[:, at]) for at in range(stretches.steps)]
        return (actions[:, 1:] - torch.stack(commands, 1)) * (frames[:, 1:] > frames[:, :-1])[..., None]

    @torch.no_grad()
    def play(self, player: Player, stretches: Stretches, residuals: Tensor | None = None) -> Played:
        """Every call reseeds torch, and so meets the same noise. `residuals` are added to the commands."""
        model, objective, log, spec = self.imagination.model, self.imagination.objective, self.log, self.spec
        members = model.architecture.members
        reseed(self.device, 0)
        frames = stretches.frames.repeat(members)
        member = torch.arange(members, device=self.device).repeat_interleave(len(stretches.frames))
        recent, future = log.around(frames, -objective.lookback, 1), log.around(frames, 1, stretches.steps + 1)
        seen, applied = list(log.observations[recent].unbind(1)), list(log.actions[recent].unbind(1))
        state, acted, outcomes, distances = model.start(log, frames), frames > log.first[frames], [], []
        self._start(player, frames, stretches.warm or residuals is not None)
        if residuals is None:
            self._start(self.shadow, frames, warm=True)
        for step in range(stretches.steps):
            before = self.in_user_units(applied[-1])
            command = player.act(seen[-1], before)
            command = command if residuals is None else command + residuals[:, step].repeat(members, 1)
            action = spec.amounts.to_unit(command)
            if spec.limits_rate:  # the plant keeps to its limits, whatever the policy asks
                action = action.clamp(
                    *spec.amounts.reach(*spec.actuator_position(seen[-1], applied[-1], acted | (step > 0)))
                )
            if residuals is None:
                distances.append(
                    ((self.in_user_units(action) - self.shadow.act(seen[-1], before)) / self.unit).square().mean(1)
                )
            change, std, reward, end = (
                of_member(it, member) for it in model.predict(state["window"], state.get("belief"), action)
            )
            change = change + std * torch.randn_like(change)
            state, observation = model.advance(state, change, action, log.observations[future[:, step]])
            seen.append(observation)
            applied.append(action)
            outcomes.append(torch.stack([reward, end]))

        observations, actions = torch.stack(seen, 1), self.in_user_units(torch.stack(applied, 1))
        learned, ends = torch.stack(outcomes, -1)
        reached = torch.cat([torch.ones_like(ends[:, :1]), 1 - ends[:, :-1]], 1).cumprod(1)
        rewards = (
            reached * objective.rewards(observations, actions, learned) + (1 - reached) * self.imagination.after_end
        )
        broken = ((objective.margins(observations, actions) < 0) * reached[..., None]).sum(1) / reached.sum(
            1, keepdim=True
        )
        distance = float((torch.stack(distances, 1) * reached).sum() / reached.sum()) if distances else 0.0
        parts = (part.unflatten(0, (members, -1)) for part in (observations, actions, rewards, broken, reached))
        return Played(next(parts), next(parts), next(parts), next(parts), next(parts), distance)
