"""What the models share that predict the next frame straight from the earlier frames and actions.

Such a direct fit takes all that an action predicts for its effect, so it needs a log with much random variation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rrl.data import Carry
from rrl.sim.log import Log
from rrl.sim.model import Outputs, WorldModel, of_member


class Prediction(NamedTuple):
    """Of one step, by each of the E members."""

    change: Tensor  # [E, B, Y], in standard deviations of a step
    std: Tensor  # of its noise
    reward: Tensor | None = None  # [E, B], in the user's units
    end: Tensor | None = None  # [E, B]: the probability of a true end


class DirectModel(WorldModel):
    """A row is a frame's standardised inputs, and then the action that led to it."""

    @property
    def row_size(self) -> int:
        return self.inputs + self.spec.actions.size

    def rows(self, log: Log, frames: Tensor) -> Tensor:
        return torch.cat([self.standardize(log.observations[frames]), log.actions[frames]], -1)

    def observe(self, log: Log, frames: Tensor, member: Tensor) -> Carry:
        return {"window": self.rows(log, log.around(frames, 1 - self.lags, 1)), "member": member}

    def predict(self, state: Carry, action: Tensor) -> Prediction:
        raise NotImplementedError

    def advance(self, state: Carry, row: Tensor) -> Carry:
        return {"window": torch.cat([state["window"][:, 1:], row[:, None]], 1), "member": state["member"]}

    def step(self, state: Carry, action: Tensor, logged: Tensor, noise: Tensor) -> tuple[Carry, Outputs]:
        prediction, count = self.predict(state, action), self.outputs
        change, std, reward, end = (it if it is None else of_member(it, state["member"]) for it in prediction)
        assert change is not None and std is not None
        expected = torch.addcmul(state["window"][:, -1, :count], change, self.change_std[:count])
        # The noise's size gets no gradient, or a policy would seek out the states in which it is misjudged.
        readings = self.clip(torch.addcmul(expected, std.detach() * noise, self.change_std[:count]))
        disagreement = ((prediction.change - prediction.change.mean(0)).square().mean((0, 2)) + 1e-10).sqrt()
        row = torch.cat([readings, self.standardize(logged)[:, count:], action], 1)
        return self.advance(state, row), Outputs(readings, expected, disagreement, reward, end)
