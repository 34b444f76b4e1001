"""The ensemble that predicts the next frame: linear members with long lags, or recurrent ones."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from rrl.data import Carry
from rrl.world.layout import Layout
from rrl.world.log import Log
from rrl.world.network import RecurrentEnsemble

WARM_UP = 16  # logged frames that the network's memory reads before a rollout
AT_BOUND = 0.01  # the share of the steps
INPUT_LIMIT = 20.0  # standard deviations


class Architecture(NamedTuple):
    lags: int  # frames that the linear model reads
    members: int
    width: int = 0  # of the network, or 0 for none
    recurrent: bool = False  # whether the network predicts the frames too, and not only rewards and ends


class Prediction(NamedTuple):
    """Of one step, by each of the E members. Y is the number of learned entries."""

    change: Tensor  # [E, B, Y], in units of a usual change
    noise: Tensor  # its standard deviation
    reward: Tensor  # [E, B], in the user's units; zero unless it is learned
    end: Tensor  # [E, B]: the probability of a true end


class Dynamics(nn.Module):
    """A row is a frame's standardised inputs (learned entries first), and then the action that led to it.

    The state is a `Carry` (a recurrent hidden state): `window` `[B, lags, row]`, and with a network `belief`.
    """

    mean: Tensor  # [inputs], like `std` and `change_std`
    std: Tensor
    change_std: Tensor  # in standard deviations
    low: Tensor  # [Y]: the data's range, in standard deviations
    high: Tensor
    margin: Tensor  # [2, Y]: how far a prediction may lie below and above that range
    typical: Tensor  # [D]: stands in for the entries that are left out
    reward_scale: Tensor  # [4]: the rewards' mean, standard deviation, lowest and highest
    weight: Tensor  # [E, lags * row + A + 1, Y]
    noise: Tensor  # [Y]
    compose: Tensor

    def __init__(self, layout: Layout, architecture: Architecture) -> None:
        super().__init__()
        self.layout, self.architecture, spec = layout, architecture, layout.spec
        self.inputs, self.outputs, actions = layout.inputs.state_size, len(layout.learned), spec.actions.size
        self.row_size = self.inputs + actions
        sizes: dict[str, Any] = {"typical": layout.size, "reward_scale": 4, "margin": (2, self.outputs)}
        sizes |= dict.fromkeys(("mean", "std", "change_std"), self.inputs)
        for name, size in (sizes | dict.fromkeys(("low", "high", "noise"), self.outputs)).items():
            self.register_buffer(name, torch.ones(size))
        features = architecture.lags * self.row_size + actions + 1
        self.register_buffer("weight", torch.zeros(architecture.members, features, self.outputs))
        self.network: RecurrentEnsemble | None = None
        if architecture.width:
            self.network = RecurrentEnsemble(
                self.row_size + self.inputs + 1, actions, self.outputs + 1, architecture.members, architecture.width
            )
        # An observation is gathered from the learned entries, the actions, the logged frame and `typical`.
        places = {entry: self.outputs + actions + entry for entry in layout.exogenous}
        places |= {entry: at for at, entry in enumerate(layout.learned)}
        places |= {entry: self.outputs + at for at, entry in enumerate(spec.actuator)}
        order = [places.get(entry, self.outputs + actions + layout.size + entry) for entry in range(layout.size)]
        self.register_buffer("compose", torch.tensor(order), persistent=False)

    def measure(self, log: Log) -> None:
        """Takes the scales and ranges from `log`."""
        steps, inputs = log.steps(), self._prepared(log.observations)
        sample = steps[:: 1 + len(steps) // 200_000]
        now, later = inputs[sample].double(), inputs[sample + 1].double()
        self.mean.copy_(now.mean(0))
        self.std.copy_(_safe(now.std(0), self.mean))
        self.change_std.copy_(_safe((later - now).square().mean(0).sqrt(), self.mean) / self.std)
        for bound, extreme in zip((self.low, self.high), inputs.aminmax(dim=0), strict=True):
            bound.copy_(((extreme - self.mean) / self.std)[: self.outputs])
        # An extreme at which the plant often rests is a physical bound, such as a full tank.
        resting = torch.stack([(now == extreme).double().mean(0) for extreme in inputs.aminmax(dim=0)])
        self.margin.copy_((self.high - self.low) * (resting[:, : self.outputs] < AT_BOUND))
        self.typical.copy_(log.observations[sample].median(0).values)
        rewards = log.rewards[steps].double()
        self.reward_scale.copy_(torch.stack([rewards.mean(), _safe(rewards.std(), rewards.mean()), *rewards.aminmax()]))

    def resized(self, architecture: Architecture) -> "Dynamics":
        """A new, unfitted model with these scales."""
        other = Dynamics(self.layout, architecture).to(self.mean.device)
        for name in ("mean", "std", "change_std", "low", "high", "margin", "typical", "reward_scale"):
            other.get_buffer(name).copy_(self.get_buffer(name))
        return other

    def rows(self, log: Log, frames: Tensor) -> Tensor:
        return torch.cat([self._standardized(log.observations[frames]), log.actions[frames]], -1)

    def network_inputs(self, rows: Tensor, earlier: Tensor, is_first: Tensor) -> Tensor:
        changes = (rows - earlier)[..., : self.inputs] / self.change_std
        return torch.cat([rows, changes, is_first[..., None]], -1).clamp(-INPUT_LIMIT, INPUT_LIMIT)

    def logged_beliefs(self, log: Log, frames: Tensor, belief: Tensor | None = None) -> Tensor:
        """The network's beliefs `[B, T, ...]` along consecutive `frames` `[B, T]`, from `belief` or an empty memory."""
        assert self.network
        rows, first = self.rows(log, frames), log.first[frames]
        return self.network.beliefs(
            self.network_inputs(rows, self.rows(log, (frames - 1).clamp(min=first)), frames == first), belief
        )

    def start(self, log: Log, frames: Tensor, warm_up: int = WARM_UP) -> Carry:
        """The state at the logged `frames` `[B]`. It holds nothing from after them."""
        state = {"window": self.rows(log, log.around(frames, 1 - self.architecture.lags, 1))}
        if self.network:
            begin = (frames - warm_up).clamp(min=log.first[frames])
            beliefs = self.logged_beliefs(log, log.around(begin, 0, warm_up + 1))
            state["belief"] = beliefs.take_along_dim((frames - begin)[:, None, None], 1)[:, 0]
        return state

    def predict(self, window: Tensor, belief: Tensor | None, action: Tensor) -> Prediction:
        """For B states and their `action` `[B, A]` within ±1."""
        if not self.architecture.recurrent:
            change = torch.cat([window.flatten(1), action, torch.ones_like(action[:, :1])], 1) @ self.weight
            noise = self.noise.expand_as(change)
            if not self.network:
                return Prediction(change, noise, *change.new_zeros(2, *change.shape[:2]))
        assert self.network
        mean, std, logit = self.network(belief, action)
        if self.architecture.recurrent:
            change, noise = mean[..., :-1], std[..., :-1]
        reward = change.new_zeros(change.shape[:2])
        end = logit.sigmoid() if self.layout.learns_ends else reward
        if self.layout.learns_reward:
            shift, scale, lowest, highest = self.reward_scale
            reward = (shift + scale * mean[..., -1]).clamp(lowest, highest)
        return Prediction(change, noise, reward, end)

    def advance(self, state: Carry, change: Tensor, action: Tensor, logged: Tensor) -> tuple[Carry, Tensor]:
        """The state and the observation `[B, D]` after `change` `[B, Y]`. `logged` `[B, D]` gives what is exogenous."""
        before, count = state["window"][:, -1], self.outputs
        learned = torch.addcmul(before[:, :count], change, self.change_std[:count]).clamp(
            self.low - self.margin[0], self.high + self.margin[1]
        )
        row = torch.cat([learned, self._standardized(logged)[:, count:], action], 1)
        after = {"window": torch.cat([state["window"][:, 1:], row[:, None]], 1)}
        if self.network:
            inputs = self.network_inputs(row, before, torch.zeros_like(row[:, 0]))
            after["belief"] = self.network.beliefs(inputs[:, None], state["belief"])[:, 0]
        positions = (
            self.layout.spec.amounts.to_user_units(action).reshape(action.shape)
            if self.layout.spec.actuator
            else action
        )
        parts = (
            torch.addcmul(self.mean[:count], learned, self.std[:count]),
            positions,
            logged,
            self.typical.expand_as(logged),
        )
        return after, torch.cat(parts, 1).index_select(1, self.compose)

    def run(
        self,
        log: Log,
        frames: Tensor,
        member: Tensor,
        steps: int,
        actions: Tensor | None = None,
        warm_up: int = WARM_UP,
    ) -> Tensor:
        """The `[B, steps, D]` observations, without noise, that each row's `member` expects after the logged `frames`.

        The `actions` `[B, steps, A]` are the log's own unless they are given.
        """
        state, future, found = self.start(log, frames, warm_up), log.around(frames, 1, steps + 1), []
        actions = log.actions[future] if actions is None else actions
        for action, logged in zip(actions.unbind(1), log.observations[future].unbind(1), strict=True):
            change = of_member(self.predict(state["window"], state.get("belief"), action).change, member)
            state, observation = self.advance(state, change, action, logged)
            found.append(observation)
        return torch.stack(found, 1)

    def _standardized(self, observations: Tensor) -> Tensor:
        return (self._prepared(observations) - self.mean) / self.std

    def _prepared(self, observations: Tensor) -> Tensor:
        return cast(Tensor, self.layout.inputs.prepare(observations))


def of_member(values: Tensor, member: Tensor) -> Tensor:
    """From `[E, B, ...]` to `[B, ...]`: each row's own `member` `[B]`."""
    return values.take_along_dim(member.reshape(1, -1, *[1] * (values.ndim - 2)), 0)[0]


def _safe(spread: Tensor, level: Tensor) -> Tensor:
    return torch.where(spread > 1e-6 * level.abs() + 1e-30, spread, 1.0)
