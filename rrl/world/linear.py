"""Fits the linear model by least squares: on all folds but one to choose its lags, and on all for the ensemble."""

import torch
from torch import Tensor

from rrl.world.log import FOLDS, Log
from rrl.world.model import Architecture, Dynamics

LAGS = (1, 2, 3, 4, 8, 16, 32, 48, 96)
LOGGED_LAGS = 48
MAX_FEATURES, MAX_STEPS, BLOCK = 800, 100_000, 4096
MIN_VARIANCE = 1e-6  # of the noise, in usual changes; float32 data is never more exact than this


def candidate_lags(model: Dynamics, log: Log) -> list[int]:
    """Those that the episodes' lengths and the number of steps can support."""
    most = min(log.typical_length / 4, min(MAX_FEATURES, len(log.steps()) / 8) / model.row_size)
    return [lags for lags in LAGS if lags <= max(most, min(2, log.typical_length - 1), 1)]


class LeastSquares:
    """The sums that each fold adds to the normal equations, in float64, for up to `lags` frames.

    The features are the constant, the action, the last row, and then each earlier change with its earlier action. So
    fewer lags use the first features, and a prior of unit variance suits all of them.
    """

    def __init__(self, model: Dynamics, log: Log, folds: Tensor, lags: int) -> None:
        # An episode's first steps often hold its largest change, so the longest lags may reach before its start.
        self.model, self.lags, steps = model, lags, log.steps(before=min(lags, LOGGED_LAGS) - 1)
        steps = steps[:: 1 + len(steps) // MAX_STEPS]
        size = self._size(lags) + model.outputs
        self.sums = torch.zeros(FOLDS, size, size, dtype=torch.float64, device=steps.device)
        for fold in range(FOLDS):
            for frames in steps[folds[steps] == fold].split(BLOCK):
                rows = model.rows(log, log.around(frames, 1 - lags, 2)).double()
                features = self._features(rows[:, :-1], rows[:, -1, model.inputs :])
                both = torch.cat(
                    [features, ((rows[:, -1] - rows[:, -2])[:, : model.inputs] / model.change_std)[:, : model.outputs]],
                    1,
                )
                self.sums[fold] += both.T @ both

    def cross_validated(self, lags: int) -> Dynamics:
        """A model whose member k has not seen fold k."""
        solved = [self._solve(self.sums.sum(0) - held_out, lags) for held_out in self.sums]
        return self._model(Architecture(lags, FOLDS), torch.stack([it[0] for it in solved]), solved[0][1])

    def ensemble(self, architecture: Architecture) -> Dynamics:
        """Pairs of members lie on opposite sides of the fit, as far as the data leaves its weights uncertain.

        The folds' scatter shows errors that last, and the posterior shows the inputs that the log never varied apart.
        """
        sums, size = self.sums, self._size(architecture.lags)
        weight, variance, basis, precision = self._solve(sums.sum(0), architecture.lags)
        residuals = sums[:, :size, -self.model.outputs :] - sums[:, :size, :size] @ weight  # [folds, features, Y]
        pairs = architecture.members // 2
        signs = torch.randn(pairs, len(sums), dtype=weight.dtype, device=weight.device)
        resampled = basis.T @ torch.einsum("pk,kfy->pfy", signs, residuals) / variance / precision
        # In directions that the log never varied, weights as large as the prior's would make a member unstable.
        offsets = basis @ (resampled + torch.randn_like(resampled) / (precision + 4 * size).sqrt())
        return self._model(architecture, weight + torch.cat([offsets, -offsets]), variance)

    def _size(self, lags: int) -> int:
        return 1 + self.model.row_size - self.model.inputs + lags * self.model.row_size

    def _features(self, window: Tensor, action: Tensor) -> Tensor:
        inputs, newest_first = self.model.inputs, window.flip(1)
        changes = -newest_first[..., :inputs].diff(dim=1) / self.model.change_std
        earlier = torch.cat([changes, newest_first[:, 1:, inputs:]], -1).flatten(1)
        return torch.cat([torch.ones_like(action[:, :1]), action, window[:, -1], earlier], 1)

    def _solve(self, sums: Tensor, lags: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The posterior's mean `[features, Y]`, the noise's variance `[Y]`, and the posterior's axes and precisions."""
        size, outputs = self._size(lags), self.model.outputs
        gram, cross, squares = sums[:size, :size], sums[:size, -outputs:], sums.diagonal()[-outputs:]
        spreads, basis = torch.linalg.eigh(gram)
        spreads, projected = spreads.clamp(min=0)[:, None], basis.T @ cross
        explained = (projected.square() / (spreads + 1e-9 * sums[0, 0])).sum(0)
        variance = ((squares - explained) / (sums[0, 0] - size).clamp(min=1)).clamp(MIN_VARIANCE, 4)
        precision = spreads / variance + 1
        return basis @ (projected / variance / precision), variance, basis, precision

    def _model(self, architecture: Architecture, weights: Tensor, variance: Tensor) -> Dynamics:
        """The features are linear in the window, so the weights are rewritten to apply to the window itself."""
        model = self.model.resized(architecture)
        unit = torch.eye(model.weight.shape[1], dtype=weights.dtype, device=weights.device)
        split = architecture.lags * model.row_size
        features = self._features(unit[:, :split].unflatten(1, (architecture.lags, -1)), unit[:, split:-1])
        features[:, 0] = unit[:, -1]
        model.weight.copy_(features @ weights)
        model.noise.copy_(variance.sqrt())
        return model
