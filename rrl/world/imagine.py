"""Plays a policy in a world, with gradients through every step."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rrl.core.observations import map_parts
from rrl.data import Carry
from rrl.nn import Actor, greedy_action
from rrl.world.log import Log
from rrl.world.model import Dynamics, of_member
from rrl.world.objective import Objective

FREE_MARGIN = 0.2  # the share of a network's margin beyond the log's range that has no price
LAG_BINS = (0, 1, 2, 4, 8, 16, 32)  # a state's summary has the mean row between each of these lags and the next


class Imagined(NamedTuple):
    """B imagined episodes in progress."""

    frame: Tensor  # [B]: the logged frame that each has reached, which gives its exogenous inputs
    member: Tensor  # [B]: an episode keeps its member, since the model's errors last
    observations: Tensor  # [B, lookback + 1, D]: the latest ones
    actions: Tensor  # [B, lookback + 1, A] within ±1, which led to them
    state: Carry  # the world's
    carry: Carry  # the policy's recurrent hidden state, before it reads the latest observation

    def combine(self, function: Callable[..., Tensor], *others: "Imagined") -> "Imagined":
        return Imagined(*(map_parts(function, *parts) for parts in zip(self, *others, strict=True)))


class Rollout(NamedTuple):
    """H steps of B episodes. The first eight are `[B, H, ...]`."""

    observations: Tensor  # that the policy acted on
    previous_actions: Tensor
    moves: Tensor  # the policy's outputs, without noise
    rewards: Tensor
    margins: Tensor  # of each constraint
    ends: Tensor  # the probability of a true end
    disagreement: Tensor  # the members' standard deviation of each learned entry's change, in usual changes
    overshoot: Tensor  # how far the learned entries head outside the log's range, summed, in standard deviations
    rows: Tensor  # [B, lags + H, row]: the world's history, from the first window on
    beliefs: Tensor  # [B, H + 1, ...]: its network's, which may have no entries
    after: Imagined


class Imagination:
    def __init__(self, model: Dynamics, log: Log, objective: Objective) -> None:
        self.model, self.log, self.objective, self.spec = model, log, objective, model.layout.spec
        # The reward of a step after an end. A trip must not look like a saving.
        self.after_end = float(model.reward_scale[0]) if model.layout.learns_ends and log.ends_are_trips else 0.0

    @torch.no_grad()
    def begin(self, actor: Actor, frames: Tensor, member: Tensor, warm_up: Tensor, longest: int) -> Imagined:
        """Episodes from the logged `frames` `[B]`, before which the policy has read `warm_up` `[B]` frames."""
        log, recent = self.log, self.log.around(frames, -self.objective.lookback, 1)
        carry = self.warmed_up(actor, frames, warm_up, longest)
        return Imagined(
            frames, member, log.observations[recent], log.actions[recent], self.model.start(log, frames), carry
        )

    @torch.no_grad()
    def warmed_up(self, actor: Actor, frames: Tensor, warm_up: Tensor, longest: int) -> Carry:
        log, encoder = self.log, actor.encoder
        begin, past = (frames - warm_up).clamp(min=log.first[frames]), log.around(frames, -longest, 0)
        carry = empty = encoder.initial_carry(len(frames))
        if longest:
            carry = encoder(
                encoder.spec.prepare(log.observations[past]), log.actions[past], empty, past <= begin[:, None]
            )[1]
        return map_parts(lambda cold, warm: select(begin == frames, cold, warm), empty, carry)

    def roll(
        self,
        actor: Actor,
        episodes: Imagined,
        steps: int,
        action_noise: float | Tensor = 0.0,
        held: Tensor | None = None,
    ) -> Rollout:
        """No gradient reaches the policy through the action's entries that `held` `[A]` marks."""
        model, spec, encoder = self.model, actor.encoder.spec, actor.encoder
        frame, member, past_observations, past_actions, state, carry = episodes
        observations, actions = list(past_observations.unbind(1)), list(past_actions.unbind(1))
        future, no_reset = self.log.around(frame, 1, steps + 1), torch.zeros_like(frame, dtype=torch.bool)[:, None]
        jitter = action_noise * torch.randn(steps, *actions[0].shape, device=frame.device)
        shocks = torch.randn(steps, len(frame), model.outputs, device=frame.device)
        states, moves, predictions = [state], [], []
        for step, logged in enumerate(self.log.observations[future].unbind(1)):
            acted = carry["started"]
            features, carry = encoder(spec.prepare(observations[-1][:, None]), actions[-1][:, None], carry, no_reset)
            moves.append(greedy_action(actor.head(features[:, 0])))
            action = moves[-1] if held is None else torch.where(held, moves[-1].detach(), moves[-1])
            action = (action + jitter[step]).clamp(-1, 1)
            if spec.limits_rate:
                action = spec.amounts.from_move(action, *spec.actuator_position(observations[-1], actions[-1], acted))
            predictions.append(predicted := model.predict(state["window"], state.get("belief"), action))
            # The noise's size gets no gradient, or the policy would seek out the states in which it is misjudged.
            change = of_member(torch.addcmul(predicted.change, predicted.noise.detach(), shocks[step]), member)
            state, observation = model.advance(state, change, action, logged)
            observations.append(observation)
            actions.append(action)
            states.append(state)

        change, _, learned, ends = (torch.stack(parts, 2) for parts in zip(*predictions, strict=True))
        seen, applied, kept = torch.stack(observations, 1), torch.stack(actions, 1), self.objective.lookback + 1
        in_user_units = self.spec.amounts.to_user_units(applied).reshape(applied.shape)
        rows = torch.cat([states[0]["window"], *(it["window"][:, -1:] for it in states[1:])], 1)
        beliefs = torch.stack([it["belief"] for it in states], 1) if model.network else rows[:, : steps + 1, :0]
        return Rollout(
            observations=seen[:, kept - 1 : -1],
            previous_actions=applied[:, kept - 1 : -1],
            moves=torch.stack(moves, 1),
            rewards=self.objective.rewards(seen, in_user_units, of_member(learned, member)),
            margins=self.objective.margins(seen, in_user_units),
            ends=of_member(ends, member),
            disagreement=((change - change.mean(0)).square().mean(0) + 1e-10).sqrt(),
            overshoot=self._overshoot(rows[:, -steps - 1 : -1], of_member(change, member)),
            rows=rows,
            beliefs=beliefs,
            after=Imagined(future[:, -1], member, seen[:, -kept:], applied[:, -kept:], state, carry),
        )

    @property
    def summary_size(self) -> int:
        model, network = self.model, self.model.network
        belief = network.memory.input_size + network.memory_size if network else 0
        return len(self._bins()) * model.row_size + belief

    def summaries(self, rollout: Rollout) -> Tensor:
        """`[B, H + 1, summary_size]`: the world's state before each step and after the last, for a critic."""
        lags, model = self.model.architecture.lags, self.model
        sums = torch.nn.functional.pad(rollout.rows.cumsum(1), (0, 0, 1, 0))
        count = rollout.beliefs.shape[1]
        means = [
            (sums[:, lags - new :][:, :count] - sums[:, lags - old :][:, :count]) / (old - new)
            for new, old in self._bins()
        ]
        if lags > 1:  # a velocity is a small difference between two rows, so it is scaled up
            scale = torch.nn.functional.pad(model.change_std, (0, model.row_size - model.inputs), value=1.0)
            means[1] = (means[0] - means[1]) / scale
        return torch.cat([*means, rollout.beliefs], -1)

    def _overshoot(self, rows: Tensor, change: Tensor) -> Tensor:
        """`[B, H]`, from the `rows` before each step and the expected `change` `[B, H, Y]`, which no clamp has cut."""
        model = self.model
        learned = rows[..., : model.outputs] + change * model.change_std[: model.outputs]
        # A network's members part ways outside the data, which has its own price. Linear ones do not.
        free = FREE_MARGIN * model.margin * model.architecture.recurrent
        return ((learned - model.high - free[1]).relu() + (model.low - free[0] - learned).relu()).sum(-1)

    def _bins(self) -> list[tuple[int, int]]:
        lags = self.model.architecture.lags
        edges = [*(edge for edge in LAG_BINS if edge < lags), lags]
        return list(pairwise(edges))


def select(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the `rows` `[B]` that are true, for tensors `[B, ...]`."""
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)
