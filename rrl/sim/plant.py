"""`Plant`: a model with all that is known and need not be learned, from the actuators' limits to the formulas."""

from collections.abc import Collection
from contextlib import suppress

import torch
from torch import Tensor

from rrl.config import EnvConfig
from rrl.core import UserError, collect_warnings
from rrl.data import Spec
from rrl.data.prepare.formulas import step_columns
from rrl.envs.formula_reward import can_compute_while_playing
from rrl.sim.log import Log
from rrl.sim.model import WorldModel
from rrl.sim.outcomes import OutcomeModel
from rrl.task.formulas import bind
from rrl.task.objective import CONSTRAINT, Objective


def objective_for(env: EnvConfig, spec: Spec, known: Collection[int]) -> Objective:
    """With the reward and the constraints that read only actions and the observation's `known` entries."""
    columns, found = step_columns(spec.observation_shape, spec.actions.size, spec.table), {}
    for key in env.formulas.keys() - {"env.baseline"}:
        with suppress(UserError), collect_warnings():  # the log's reader has already reported any mistake
            bound = bind(env.formulas[key], columns)
            entries = {read.entry.position for read in bound.reads if read.entry.array == "observation"}
            if can_compute_while_playing(bound, {"observation"}) and entries <= set(known):
                found[key] = bound
    ignored = [key for key in env.formulas if key.startswith(CONSTRAINT) and key not in found]
    terms = env.formulas["env.reward"].terms if "env.reward" in found else []
    return Objective({key: found[key] for key in env.formulas if key in found}, terms, ignored)


class Plant:
    """It takes its starts and its replayed entries from `log`."""

    def __init__(
        self, model: WorldModel, log: Log, env: EnvConfig | None = None, outcomes: OutcomeModel | None = None
    ) -> None:
        env, roles, self.spec = env or EnvConfig(), model.roles, model.spec
        self.model, self.log, self.outcomes = model, log, outcomes
        self.objective = objective_for(env, self.spec, model.known)
        self.history = max(self.objective.lookback, 1)  # the earlier frames that an episode keeps
        self.held: Tensor | None = None  # [A] bool: the entries of a command that no gradient passes through
        mean, _, lowest, _ = model.reward_scale.tolist()
        # Where rewards are costs, an end must not look like a saving, unless the task says that it is a goal.
        self.end_cost = env.terminal_cost or 0.0
        usual = lowest if env.terminal_cost is None else mean if env.terminal_cost > 0 else 0.0
        self.after_end = usual if mean < 0 and roles.learns_ends else 0.0  # the reward of each step after an end
        self.ends_are_trips = bool(self.after_end) or self.end_cost > 0
        # The change of an action within ±1 that a change of 1 in a network's output makes.
        self.move_size = torch.tensor(self.spec.amounts.unit_rate, device=log.first.device).clamp(max=1)
        # An observation is gathered from the learned entries, the actions, the logged frame and the typical one.
        count, offset = len(model.names), model.outputs + self.spec.actions.size
        places = {entry: offset + entry for entry in roles.replayed}
        places |= {entry: at for at, entry in enumerate(roles.learned)}
        places |= {entry: model.outputs + at for at, entry in enumerate(self.spec.actuator)}
        order = [places.get(entry, offset + count + entry) for entry in range(count)]
        origin = [self.spec.origin[entry] for entry in roles.learned if self.spec.origin]
        self._origin = torch.tensor(origin, dtype=torch.float64, device=log.first.device) if origin else None
        self._order = torch.tensor(order, device=log.first.device)

    def in_user_units(self, actions: Tensor) -> Tensor:
        return self.spec.amounts.to_user_units(actions).reshape(actions.shape)

    def actuate(self, command: Tensor, observation: Tensor, previous: Tensor, has_previous: Tensor) -> Tensor:
        """The action `[B, A]` that follows a `command`. The plant keeps to its limits, whatever a controller asks."""
        command = command if self.held is None else torch.where(self.held, command.detach(), command)
        if not self.spec.limits_rate:
            return command.clamp(-1, 1)
        return command.clamp(
            *self.spec.amounts.reach(*self.spec.actuator_position(observation, previous, has_previous))
        )

    def observation(self, readings: Tensor, action: Tensor, logged: Tensor) -> Tensor:
        """`[B, D]` in the user's units."""
        model, positions = self.model, self.in_user_units(action) if self.spec.actuator else action
        learned = torch.addcmul(model.mean[: model.outputs], readings, model.std[: model.outputs])
        learned = learned if self._origin is None else learned + self._origin
        return torch.cat([learned, positions, logged, model.typical.expand_as(logged)], 1).index_select(1, self._order)

    def score(
        self, observations: Tensor, actions: Tensor, steps: int, rewards: Tensor | None, ends: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rewards and the chances of an end `[B, T]`, and the constraints' slack. The model may have given two."""
        model, commands = self.model, self.in_user_units(actions)
        if self.outcomes:
            standardized, logits = self.outcomes(model, observations[:, -steps - 2 :], actions[:, -steps - 2 :])
            mean, std, lowest, highest = model.reward_scale
            rewards, ends = (mean + std * standardized).clamp(lowest, highest), logits.sigmoid()
        if self.objective.reward_formula:
            rewards = self.objective.rewards(observations, commands, steps)
        rewards = observations.new_zeros(len(observations), steps) if rewards is None else rewards
        ends = ends if ends is not None and model.roles.learns_ends else torch.zeros_like(rewards)
        return rewards - self.end_cost * ends, ends, self.objective.slack(observations, commands, steps)
