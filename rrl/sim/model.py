"""`WorldModel`, which is all that a simulation knows of a model of the plant. Each kind in `world/` is a subclass."""

from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from rrl.data import Carry, Spec
from rrl.sim.log import Log, spread
from rrl.task.roles import Roles, entry_names

AT_BOUND = 0.01  # an extreme at which a reading rests for this share of the steps is a physical bound
SAMPLE = 200_000  # steps from which scales are measured
SCALES = ("mean", "std", "change_std", "low", "high", "margin", "typical", "reward_scale")


class Outputs(NamedTuple):
    """Of one step of B episodes. Readings are the Y learned entries, in standard deviations from their mean."""

    readings: Tensor  # [B, Y]
    expected: Tensor  # the same without this step's noise, and before any clipping to their range
    disagreement: Tensor | None = None  # [B]: the members' spread, in standard deviations of a step
    reward: Tensor | None = None  # [B], in the user's units, if the model predicts it
    end: Tensor | None = None  # [B]: likewise, the probability of a true end


class WorldModel(nn.Module):
    """An ensemble of E `members`. A state is an opaque `Carry` (a recurrent hidden state) with the batch axis first.

    This base class learns nothing, so in it every reading is replayed.
    """

    is_linear: ClassVar[bool] = True
    replays_disturbances: ClassVar[bool] = False  # if so, the logged actions give the logged readings in every member
    members, margins, lags = 1, 0, 1  # the last of the members have `MARGINS`; the earlier frames that a step reads
    mean: Tensor  # [inputs], like `std`. The inputs are the learned entries, and then the replayed ones that it reads
    std: Tensor
    change_std: Tensor  # of a step, in standard deviations
    low: Tensor  # [Y]: the log's range, in standard deviations
    high: Tensor
    margin: Tensor  # [2, Y]: how far a prediction may lie below and above that range
    typical: Tensor  # [D]: stands in for the entries that are left out
    reward_scale: Tensor  # [4]: the rewards' mean, standard deviation, lowest and highest

    def __init__(self, spec: Spec, roles: Roles, **sizes: int) -> None:
        super().__init__()
        self.spec, self.roles, self.sizes, self.outputs = spec, roles, sizes, len(roles.learned)
        (count,) = cast(tuple[int], spec.observation_shape)
        self.names = entry_names(spec.table.observation, "obs", count)
        self.action_names = entry_names(spec.table.action, "action", spec.actions.size)
        self.known = {*roles.learned, *roles.replayed, *spec.actuator}
        # Set points do not act on the plant, but a reward that is learned may depend on them.
        self.reads = spec.of_entries(roles.learned + (roles.replayed if roles.learns_reward else roles.exogenous))
        self.inputs = self.reads.state_size
        shapes: list[Any] = [*[self.inputs] * 3, self.outputs, self.outputs, (2, self.outputs), count, 4]
        for name, shape in zip(SCALES, shapes, strict=True):
            self.register_buffer(name, torch.ones(shape))

    @property
    def drawn(self) -> int:
        """How many members have no margin. They are the first, and are draws from what the log leaves open."""
        return self.members - self.margins

    def observe(self, log: Log, frames: Tensor, member: Tensor) -> Carry:
        """The state of each row's `member` `[B]` at the logged `frames` `[B]`. It holds nothing from after them."""
        return {}

    def noise(self, log: Log, frames: Tensor, steps: int, expected: bool) -> Tensor:
        """`[B, steps, ...]`: what disturbs the plant after `frames`, or with `expected` the best guess of that."""
        return (torch.zeros if expected else torch.randn)(len(frames), steps, self.outputs, device=frames.device)

    def step(self, state: Carry, action: Tensor, logged: Tensor, noise: Tensor) -> tuple[Carry, Outputs]:
        """`action` is `[B, A]` within ±1. Of the next `logged` frame `[B, D]`, only the replayed entries are read."""
        return state, Outputs(noise, noise)

    def memory(self, state: Carry) -> Tensor | None:
        """`[B, M]`: what a critic should know of the state, besides the latest frames and actions."""
        return None

    def standardize(self, observations: Tensor) -> Tensor:
        """From `[..., D]` in the user's units to `[..., inputs]`."""
        return (cast(Tensor, self.reads.prepare(observations)) - self.mean) / self.std

    def clip(self, readings: Tensor) -> Tensor:
        return readings.clamp(self.low - self.margin[0], self.high + self.margin[1])

    def measure(self, log: Log) -> "WorldModel":
        """Takes the scales and ranges from `log`."""
        steps, inputs = spread(log.steps(), SAMPLE), cast(Tensor, self.reads.prepare(log.observations))
        now, later, extremes = inputs[steps].double(), inputs[steps + 1].double(), inputs.aminmax(dim=0)
        self.mean.copy_(now.mean(0))
        self.std.copy_(_safe(now.std(0), self.mean))
        self.change_std.copy_(_safe((later - now).square().mean(0).sqrt(), self.mean) / self.std)
        for bound, extreme in zip((self.low, self.high), extremes, strict=True):
            bound.copy_(((extreme - self.mean) / self.std)[: self.outputs])
        resting = torch.stack([(now == extreme).double().mean(0) for extreme in extremes])
        self.margin.copy_((self.high - self.low) * (resting[:, : self.outputs] < AT_BOUND))
        self.typical.copy_(log.observations[steps].median(0).values)
        rewards = log.rewards[(log.frames < log.last) | log.terminated].double()
        self.reward_scale.copy_(torch.stack([rewards.mean(), _safe(rewards.std(), rewards.mean()), *rewards.aminmax()]))
        return self

    def with_scales_of(self, other: "WorldModel") -> Self:
        self.to(other.mean.device)
        for name in SCALES:
            self.get_buffer(name).copy_(other.get_buffer(name))
        return self


def of_member(values: Tensor, member: Tensor) -> Tensor:
    """From `[E, B, ...]` to `[B, ...]`: each row's own `member` `[B]`."""
    return values.take_along_dim(member.reshape(1, -1, *[1] * (values.ndim - 2)), 0)[0]


def _safe(spread: Tensor, level: Tensor) -> Tensor:
    return torch.where(spread > 1e-7 * level.abs() + 1e-30, spread, 1.0)
