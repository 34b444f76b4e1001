"""`Controller`, which is all that a simulation knows of a policy, and the one that plays a network."""

import torch
from torch import Tensor

from rrl.core import UserError, category_key, format_names, normalize_name, require
from rrl.core.observations import map_parts
from rrl.data import Carry, Spec
from rrl.nn import Actor, PureNetwork
from rrl.sim.log import Log


class Controller:
    """This base class always commands zero, so with `simulate`'s `offsets` it plays a planned sequence of actions."""

    def initial_carry(self, rows: int) -> Carry:
        """The recurrent hidden state, with the batch axis first."""
        return {}

    def act(
        self, observations: Tensor, previous: Tensor, carry: Carry, first: Tensor | None = None
    ) -> tuple[Tensor, Carry]:
        """The commands `[B, T, A]` within ±1, for raw `observations` `[B, T, D]` and the actions that led to them.

        `first` `[B, T]` marks the frames before which the carry is reset.
        """
        return torch.zeros_like(previous), carry


@torch.no_grad()
def warmed_up(controller: Controller, log: Log, frames: Tensor, steps: Tensor, longest: int) -> Carry:
    """The carry after `controller` has watched up to `steps` `[B]` logged frames before each of `frames` `[B]`."""
    begin, past = (frames - steps).clamp(min=log.first[frames]), log.around(frames, -longest, 0)
    carry = empty = controller.initial_carry(len(frames))
    if longest:
        carry = controller.act(log.observations[past], log.actions[past], empty, past <= begin[:, None])[1]
    return map_parts(lambda cold, warm: select(begin == frames, cold, warm), empty, carry)


def select(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the `rows` `[B]` that are true, for tensors `[B, ...]`."""
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)


class NetworkController(Controller):
    """An actor on its own task."""

    def __init__(self, actor: Actor | PureNetwork) -> None:
        self.actor, self.spec = actor, actor.encoder.spec

    def initial_carry(self, rows: int) -> Carry:
        return self.actor.encoder.initial_carry(rows)

    def act(
        self, observations: Tensor, previous: Tensor, carry: Carry, first: Tensor | None = None
    ) -> tuple[Tensor, Carry]:
        spec, started = self.spec, carry["started"]
        features, carry = self.actor.encoder(spec.prepare(observations), previous, carry, first)
        commands = self.actor.head.act(self.actor.head(features))
        if spec.limits_rate:
            has_acted = started[:, None] | (torch.arange(previous.shape[1], device=started.device) > 0)
            commands = spec.amounts.from_move(commands, *spec.actuator_position(observations, previous, has_acted))
        return commands, carry


class StoredController(NetworkController):
    """A stored policy behind the columns, the categories and the limits of another `task`."""

    def __init__(self, network: PureNetwork, task: Spec, device: torch.device) -> None:
        super().__init__(network.requires_grad_(False).to(device))
        own, table, self.task = self.spec, task.table, task
        is_vector = isinstance(own.observation_shape, tuple) and len(own.observation_shape) == 1
        is_alike = is_vector and not own.discrete and not own.amounts.labels
        require(is_alike, "The policy has other kinds of observation or action than the task.")
        is_plain = not (network.encoder.model.reads_rewards or network.head.state_size)
        require(is_plain, "A world cannot play a policy that reads rewards, or whose actor keeps a state.")
        sizes = own.observation_shape[0], task.observation_shape[0]  # type: ignore[index]
        self.entries = _matching(own.table.observation, table.observation, *sizes, "observation")  # type: ignore[arg-type]
        self.actions = _matching(own.table.action, table.action, own.actions.size, task.actions.size, "action")
        require(len(self.actions) == task.actions.size, "The policy does not set all of the task's actions.")
        self.task_order, self.codes = sorted(range(len(self.actions)), key=self.actions.__getitem__), {}
        for entry, labels in own.table.categories.items():
            known, theirs = [category_key(label) for label in labels], table.categories.get(self.entries[entry], ())
            codes = [known.index(category_key(label)) if category_key(label) in known else -1 for label in theirs]
            self.codes[entry] = torch.tensor(codes or range(len(labels)), dtype=torch.float32, device=device)

    def act(
        self, observations: Tensor, previous: Tensor, carry: Carry, first: Tensor | None = None
    ) -> tuple[Tensor, Carry]:
        own, task, seen = self.spec.amounts, self.task.amounts, observations[..., self.entries]
        for entry, codes in self.codes.items():
            seen[..., entry] = codes[seen[..., entry].long()].to(seen.dtype)
        applied = task.to_user_units(previous).reshape(previous.shape)[..., self.actions]
        commands, carry = super().act(seen, own.to_unit(applied), carry, first)
        return task.to_unit(own.to_user_units(commands).reshape(previous.shape)[..., self.task_order]), carry


def _matching(own: tuple[str, ...], task: tuple[str, ...], size: int, task_size: int, role: str) -> list[int]:
    """For each of a policy's `own` entries, the task's. They match by name, or by position if either has no names."""
    if not (own and task):
        require(size == task_size, f"The policy's {role} has {size} entries, and the task's has {task_size}.")
        return list(range(size))
    # A name that is spelled otherwise matches only if one column can be meant.
    alike = {
        name: {name} & set(task) or {it for it in task if normalize_name(it) == normalize_name(name)} for name in own
    }
    if lacking := [name for name, found in alike.items() if len(found) != 1 or (found - {name}) & set(own)]:
        raise UserError(f"The policy has the {role} columns {format_names(lacking)}, which the task lacks.")
    return [task.index(min(alike[name])) + own[:at].count(name) for at, name in enumerate(own)]
