"""Finds an input, at any lag, that explains what a predictor with a short memory gets wrong."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import irfft, rfft

HELD_OUT_EVERY, MIN_SCORE = 5, 3.0  # every fifth row only confirms a lag, by this many standard errors
BLOCK_VALUES, BLOCK_SCORES = 1 << 21, 5_000_000


class Lag(NamedTuple):
    column: int  # of the errors
    steps: int
    source: int  # the column of the inputs
    share: float  # of the column's squared error that it explains, in the held-out rows


def scan_lags(errors: Tensor, factors: Tensor, inputs: Tensor) -> list[Lag]:
    """Each column's best lag, if the held-out rows confirm it. All are `[rows, T, columns]`, with zeros for padding.

    It correlates an error times a present factor, such as the action, with an earlier input. Each sum is divided by its
    own standard error, so a cue that matters at one step of an episode counts as much as one that matters at all.
    """
    is_held = torch.arange(len(errors)) % HELD_OUT_EVERY == 0
    groups = errors.split(max(1, BLOCK_SCORES // (factors.shape[2] * inputs[0].numel())), -1)

    def by_column(rows: Tensor) -> Iterator[Tensor]:
        own = factors[rows], inputs[rows]
        return (scores for group in groups for scores in _scores(group[rows], *own))

    squares, found = errors[is_held].double().square(), []
    for column, (scores, checks) in enumerate(zip(by_column(~is_held), by_column(is_held), strict=True)):
        best = torch.unravel_index(scores.abs().argmax(), scores.shape)
        if (score := float(checks[best] * scores[best].sign())) > MIN_SCORE:
            share = min(score**2 / float(effective_count(squares[..., column].flatten())), 1.0)
            found.append(Lag(column, int(best[2]) + 1, int(best[1]), share))
    return found


def effective_count(squares: Tensor) -> Tensor:
    """How many equal terms would be as even as the `squares` `[N, ...]`."""
    return squares.sum(0).square() / squares.square().sum(0).clamp(min=1e-30)


def _scores(errors: Tensor, factors: Tensor, inputs: Tensor) -> Tensor:
    """`[error columns, factors, input columns, T - 1]`, for the lags from 1 on."""
    steps, columns = errors.shape[1], errors.shape[2] * factors.shape[2]
    size, is_real = 1 << math.ceil(math.log2(2 * steps)), factors.ne(0).any(-1, keepdim=True)
    means = torch.einsum("rtc,rtf->cf", errors, factors).flatten() / is_real.sum()
    sums = torch.zeros(2, columns, inputs.shape[2], size // 2 + 1, dtype=torch.complex128)
    for rows in torch.arange(len(errors)).split(max(1, BLOCK_VALUES // (size * (columns + inputs.shape[2])))):
        products = ((errors[rows][..., None] * factors[rows][..., None, :]).flatten(2) - means) * is_real[rows]
        for power in (1, 2):
            now, before = (rfft(it.double().mT ** power, size) for it in (products, inputs[rows]))
            sums[power - 1] += torch.einsum("ruf,rif->uif", now, before.conj())
    total, variance = irfft(sums, size)[..., 1:steps]
    floor = 1e-9 * variance.amax(-1, keepdim=True) + 1e-20  # the transform's rounding, at lags that no row has
    return (total / (variance.clamp(min=0) + floor).sqrt()).unflatten(0, (errors.shape[2], -1))
