"""Finds an input, at any lag, that explains what a predictor with a short memory gets wrong."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import irfft, rfft

HELD_OUT_EVERY, MIN_SCORE = 5, 3.0  # every fifth row only confirms a lag, by this many standard errors
BLOCK_VALUES, BLOCK_SCORES, FEWEST_ROWS = 1 << 21, 5_000_000, 8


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
    groups = errors[~is_held].split(max(1, BLOCK_SCORES // (factors.shape[2] * inputs[0].numel())), -1)
    searched, found = (factors[~is_held], inputs[~is_held]), []
    errors, factors, inputs = errors[is_held].double(), factors[is_held], inputs[is_held]
    for column, scores in enumerate(it for group in groups for it in _scores(group, *searched)):
        factor, source, at = map(int, torch.unravel_index(scores.abs().argmax(), scores.shape))
        products = _centered_products(errors[..., [column]], factors)(slice(None))
        terms = products[:, at + 1 :, factor] * inputs[:, : -at - 1, source]
        score = float(terms.sum() / (terms.norm() + 1e-10) * scores[factor, source, at].sign())
        if score > MIN_SCORE:
            share = min(score**2 / float(effective_count(errors[..., column].square().flatten())), 1.0)
            found.append(Lag(column, at + 1, source, share))
    return found


def effective_count(squares: Tensor) -> Tensor:
    """How many equal terms would be as even as the `squares` `[N, ...]`."""
    return squares.sum(0).square() / squares.square().sum(0).clamp(min=1e-30)


def _centered_products(errors: Tensor, factors: Tensor) -> Callable[[slice], Tensor]:
    """Gives some rows of each error times each factor, less its mean over all rows: `[rows, T, errors * factors]`."""
    is_real = factors.ne(0).any(-1, keepdim=True)
    means = torch.einsum("rtc,rtf->cf", errors, factors.to(errors.dtype)).flatten() / is_real.sum()
    return lambda rows: ((errors[rows, ..., None] * factors[rows, :, None]).flatten(2) - means) * is_real[rows]


def _scores(errors: Tensor, factors: Tensor, inputs: Tensor) -> Tensor:
    """`[error columns, factors, input columns, T - 1]`, for the lags from 1 on."""
    steps, columns = errors.shape[1], errors.shape[2] * factors.shape[2]
    size, products = next_fast_len(2 * steps, real=True), _centered_products(errors, factors)
    sums = torch.zeros(2, size // 2 + 1, columns, inputs.shape[2], dtype=torch.complex128)
    # Each block passes over all of `sums`, so it must hold several rows even where they are wide.
    per_block = max(FEWEST_ROWS, BLOCK_VALUES // (size * (columns + inputs.shape[2])))
    for rows in (slice(at, at + per_block) for at in range(0, len(errors), per_block)):
        for power in (1, 2):
            now, before = (rfft(it.double().mT ** power, size) for it in (products(rows), inputs[rows]))
            sums[power - 1].baddbmm_(now.permute(2, 1, 0).contiguous(), before.conj().permute(2, 0, 1).contiguous())
    total, variance = irfft(sums.movedim(1, -1), size)[..., 1:steps]
    floor = 1e-9 * variance.amax(-1, keepdim=True) + 1e-20  # the transform's rounding, at lags that no row has
    return (total / (variance.clamp(min=0) + floor).sqrt()).unflatten(0, (errors.shape[2], -1))
