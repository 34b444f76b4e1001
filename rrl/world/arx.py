"""A linear autoregression with inputs (ARX), by least squares. It serves where it predicts the log almost exactly."""

import numpy as np
import torch
from torch import Tensor

from rrl.data import Carry, Spec
from rrl.sim.log import Log, spread
from rrl.sim.model import WorldModel
from rrl.task.roles import Roles
from rrl.world.direct import DirectModel, Prediction
from rrl.world.series import MAX_REGRESSORS, MAX_ROWS, ROWS_EACH, regress

LAGS, MEMBERS = (1, 2, 3, 4, 8, 16, 32), 4


class ARX(DirectModel):
    weight: Tensor  # [E, lags * row + A + 1, Y]
    noise_std: Tensor  # [Y]

    def __init__(self, spec: Spec, roles: Roles, lags: int, members: int = MEMBERS) -> None:
        super().__init__(spec, roles, lags=lags, members=members)
        self.lags, self.members = lags, members
        self.register_buffer("weight", torch.zeros(members, lags * self.row_size + spec.actions.size + 1, self.outputs))
        self.register_buffer("noise_std", torch.ones(self.outputs))

    def predict(self, state: Carry, action: Tensor) -> Prediction:
        change = torch.cat([state["window"].flatten(1), action, torch.ones_like(action[:, :1])], 1) @ self.weight
        return Prediction(change, self.noise_std.expand_as(change))

    def best_fit(self) -> "ARX":
        """With one member. The members drift apart exponentially, so their mean path is not the fit's own."""
        model = ARX(self.spec, self.roles, self.lags, 1).with_scales_of(self)
        model.weight.copy_(self.weight.mean(0))
        return model


def fit_arx(scales: WorldModel, log: Log) -> ARX:
    """Each member is fitted on its own part of the log. The lags are the fewest that predict the others' parts well."""
    row = scales.inputs + log.actions.shape[1]
    most = min(log.typical_length / 4, min(MAX_REGRESSORS, len(log.steps()) / ROWS_EACH) / row)
    options = [lags for lags in LAGS if lags <= max(most, min(2, log.typical_length - 1), 1)]
    steps, fits = spread(log.steps(before=options[-1] - 1), MAX_ROWS), []
    for lags in options:
        model, count = ARX(scales.spec, scales.roles, lags).with_scales_of(scales), scales.outputs
        rows = model.rows(log, log.around(steps, 1 - lags, 2)).double()
        inputs = torch.cat([rows[:, :-1].flatten(1), rows[:, -1, model.inputs :], torch.ones_like(rows[:, 0, :1])], 1)
        changes = (rows[:, -1] - rows[:, -2])[:, :count] / model.change_std[:count]
        parts = list(zip(*(np.array_split(it.cpu().numpy(), MEMBERS) for it in (inputs, changes)), strict=True))
        weights = np.array([regress(*part) for part in parts])
        errors = [np.square(y - x @ np.delete(weights, at, 0).mean(0)).mean(0) for at, (x, y) in enumerate(parts)]
        model.weight.copy_(torch.as_tensor(weights))
        model.noise_std.copy_(torch.as_tensor(np.mean(errors, 0)).clamp(1e-6, 4).sqrt())
        fits.append(model)
    losses = torch.stack([model.noise_std.log().mean() for model in fits])  # the held-out negative log-likelihood
    return fits[int((losses <= losses.min() + 0.01).int().argmax())]
