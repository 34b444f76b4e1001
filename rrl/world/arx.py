"""A linear autoregression with inputs (ARX), by least squares. It serves where it predicts the log almost exactly."""

from itertools import pairwise

import torch
from torch import Tensor

from rrl.data import Carry, Spec
from rrl.runtime import check_stop
from rrl.sim.log import Log, spread
from rrl.sim.model import WorldModel
from rrl.task.roles import Roles
from rrl.world.direct import DirectModel, Prediction
from rrl.world.series import MAX_REGRESSORS, MAX_ROWS, ROWS_EACH

LAGS, FOLDS, MEMBERS = (1, 2, 3, 4, 8, 16, 32, 48), 10, 8
MIN_VARIANCE = 1e-6  # of the noise, in a step's variance; float32 data is never more exact than this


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
        model = ARX(self.spec, self.roles, self.lags, 1)
        model.copy_scales(self)
        model.weight.copy_(self.weight.mean(0))
        return model

    def features(self, window: Tensor, action: Tensor) -> Tensor:
        """The constant, the action, the last row, and then each earlier change with its action.

        So fewer lags use the first features, and a prior of unit variance suits all of them.
        """
        newest_first = window.flip(1)
        changes = -newest_first[..., : self.inputs].diff(dim=1) / self.change_std
        earlier = torch.cat([changes, newest_first[:, 1:, self.inputs :]], -1).flatten(1)
        return torch.cat([torch.ones_like(action[:, :1]), action, window[:, -1], earlier], 1)


def fit_arx(scales: WorldModel, log: Log) -> ARX:
    """The lags are the fewest whose held-out likelihood is as good as the best, within its error over the folds."""
    row = scales.inputs + log.actions.shape[1]
    most = min(log.typical_length / 4, min(2 * MAX_REGRESSORS, 2 * len(log.steps()) / ROWS_EACH) / row)
    options = [lags for lags in LAGS if lags <= max(most, min(2, log.typical_length - 1), 1)]
    (model := ARX(scales.spec, scales.roles, options[-1], 1)).copy_scales(scales)
    steps, count, sums = spread(log.steps(before=options[-1] - 1), MAX_ROWS), model.outputs, []
    for frames in steps.tensor_split(FOLDS):
        check_stop()
        rows = model.rows(log, log.around(frames, 1 - model.lags, 2)).double()
        changes = (rows[:, -1] - rows[:, -2])[:, :count] / model.change_std[:count]
        both = torch.cat([model.features(rows[:, :-1], rows[:, -1, model.inputs :]), changes], 1)
        sums.append(both.T @ both)
    folds, sizes = torch.stack(sums), [1 + log.actions.shape[1] + lags * row for lags in options]
    losses = torch.stack([_held_out_losses(folds, size, count) for size in sizes])  # [options, folds]
    excess = losses - losses[losses.mean(1).argmin()]
    chosen = int((excess.mean(1) <= excess.std(1) / FOLDS**0.5 + 1e-3).int().argmax())

    size, (weight, variance, basis, precision) = sizes[chosen], _solve(folds.sum(0), sizes[chosen], count)
    # Pairs of members lie on opposite sides of the fit. The folds' scatter shows the errors that last, and the
    # posterior shows the inputs that the log never varied apart.
    residuals = folds[:, :size, -count:] - folds[:, :size, :size] @ weight
    signs = torch.randn(MEMBERS // 2, FOLDS, dtype=weight.dtype, device=weight.device)
    resampled = basis.T @ torch.einsum("pk,kfy->pfy", signs, residuals) / variance / precision
    offsets = basis @ (resampled + torch.randn_like(resampled) / (precision + 4 * size).sqrt())
    (model := ARX(scales.spec, scales.roles, options[chosen])).copy_scales(scales)
    # The features are linear in the window, so the weights are rewritten to apply to the window itself.
    unit = torch.eye(model.weight.shape[1], dtype=weight.dtype, device=weight.device)
    window, action = (unit[:, a:b] for a, b in pairwise([0, model.lags * row, -1]))
    features = model.features(window.unflatten(1, (model.lags, row)), action)
    features[:, 0] = unit[:, -1]
    model.weight.copy_(features @ (weight + torch.cat([offsets, -offsets])))
    model.noise_std.copy_(variance.sqrt())
    return model


def _held_out_losses(folds: Tensor, size: int, count: int) -> Tensor:
    """`[folds]`: the mean logarithm of the outputs' squared errors on each fold, when fitted on the others."""
    found = []
    for fold in folds:
        weight = _solve(folds.sum(0) - fold, size, count)[0]
        errors = fold.diagonal()[-count:] + (weight * (fold[:size, :size] @ weight - 2 * fold[:size, -count:])).sum(0)
        found.append((errors / fold[0, 0].clamp(min=1)).clamp(min=MIN_VARIANCE).log().mean())
    return torch.stack(found)


def _solve(sums: Tensor, size: int, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The posterior's mean `[size, Y]`, the noise's variance `[Y]`, and the posterior's axes and precisions."""
    spreads, basis = torch.linalg.eigh(sums[:size, :size])
    spreads, projected = spreads.clamp(min=0)[:, None], basis.T @ sums[:size, -count:]
    explained = (projected.square() / (spreads + 1e-9 * sums[0, 0])).sum(0)
    variance = ((sums.diagonal()[-count:] - explained) / (sums[0, 0] - size).clamp(min=1)).clamp(MIN_VARIANCE, 4)
    precision = spreads / variance + 1
    return basis @ (projected / variance / precision), variance, basis, precision
