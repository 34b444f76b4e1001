"""Measures how far back the history still improves the held-out prediction of the data."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rrl.commands.survey.lag_scan import Lag, effective_count, scan_lags
from rrl.commands.survey.memory_probe import MIN_GAIN, MIN_STEPS, SEQ_LEN, TARGETS, Errors, Probe
from rrl.core.observations import named_parts
from rrl.data import Episodes, Spec
from rrl.data.replay.logged import Slices

SPANS = (0, 1, 2, 4, 8, SEQ_LEN)
TESTED_STEPS, MIN_EVENTS = 2_048, 30  # a column that varies in fewer of those steps is left to the scan
MIN_ROWS, MAX_COLUMNS, MAX_FACTORS = 10, 64, 8
MAX_STEPS, MAX_PRODUCTS, MAX_SCORES, MAX_PIXELS = 2_500_000, 40_000_000, 50_000_000, 200_000_000
BLOCK_ROWS, BLOCK_VALUES = 2_048, 2_000_000
RARE_CUE_ROWS = 50  # with fewer, a fifth of them cannot reach the scan's three standard errors
VARIED_ACTION = 0.2  # if less of its variance is unexplained, a past action tells no more than the past frames do


class Span(NamedTuple):
    steps: int
    curves: dict[str, dict[int, float]]  # each target's unexplained share of its variance, by span
    is_an_actions_delay: bool = False  # whether the furthest input that helps is an action
    needs_actions: bool = False  # whether past actions help, at any lag
    note: str = ""  # what the scan found, and what it could not test


def _frame_size(spec: Spec) -> int:
    return sum(map(math.prod, named_parts(spec.frame_shape).values()))


def _block_rows(spec: Spec) -> int:
    """How many rows are encoded at once."""
    return min(max(BLOCK_VALUES // (SEQ_LEN * _frame_size(spec)), 8), BLOCK_ROWS)


@torch.no_grad()
def _short_curves(probe: Probe) -> tuple[Tensor, Tensor, Tensor]:
    """Summed squared errors on the same held-out steps, `[len(SPANS), columns]`.

    Also those at the longest span with another row's past actions, `[columns]`, and the steps' squared deviations.
    """
    slices = probe.heldout.draw(TESTED_STEPS)
    starts = slices.start + (torch.rand(TESTED_STEPS, 1) * (slices.stop - slices.start)).long()
    errors, swapped, truths = torch.zeros(len(SPANS), sum(probe.sizes)), torch.zeros(sum(probe.sizes)), []
    for episode, start in zip(*(it.split(_block_rows(probe.spec)) for it in (slices.episode, starts)), strict=True):
        for at, span in enumerate(SPANS):  # a row's first frame comes with its difference from the one before
            batch = probe.heldout.gather(Slices(episode, start, start + 1, 1, max(span - 1, 0)))
            truth, error = (part[:, 0] for part in probe.residuals(batch, with_history=span > 0))
            errors[at] += error.square().sum(0)
        batch = replace(batch, previous_actions=batch.previous_actions.roll(1, 0))
        swapped += probe.residuals(batch, with_history=True)[1][:, 0].square().sum(0)
        truths.append(truth)
    truth = torch.cat(truths)
    return errors, swapped, (truth - truth.mean(0)).square()


def _rows(lengths: np.ndarray, probe: Probe) -> Tensor:
    """`[rows, 3]`: an episode, a first step and a stop. Few or very long episodes are cut into several rows."""
    frame, factors = min(probe.sizes[0], MAX_COLUMNS), min(probe.sizes[-1], MAX_FACTORS) + 1
    products = sum(min(size, MAX_COLUMNS) for size in probe.sizes) * factors
    steps = min(MAX_STEPS, MAX_PRODUCTS // products, MAX_PIXELS // _frame_size(probe.spec))
    # Rows are padded to the longest, so one very long episode must not set their length.
    usual = lengths.sum() // MIN_ROWS if len(lengths) < MIN_ROWS else 2 * np.quantile(lengths, 0.95, method="higher")
    longest = max(
        int(min(lengths.max(), usual, MAX_SCORES // (products * (2 * frame + factors)), steps // MIN_ROWS)), 2
    )
    most, order = max(MIN_ROWS, steps // longest), np.random.default_rng(0).permutation(len(lengths))
    rows = [(it, at, min(at + longest, lengths[it])) for it in order[:most] for at in range(0, lengths[it], longest)]
    return torch.tensor(rows[:most])


def _untested(rows: Tensor, lengths: np.ndarray) -> list[str]:
    reach = int((rows[:, 2] - rows[:, 1]).max())
    notes = [f"Lags of {reach:,} steps or more were not tested."] * (reach < int(lengths.max()))
    rare = f"A cue that matters once in an episode shows only in {RARE_CUE_ROWS} episodes or more."
    return notes + [rare] * (len(rows) < RARE_CUE_ROWS)


@torch.no_grad()
def _far_lags(probe: Probe, rows: Tensor) -> list[tuple[Lag, float, bool]]:
    """Each confirmed lag, the share of its column's variance that it explains, and whether it is an action's."""
    sizes, actions = probe.sizes, min(probe.sizes[-1], MAX_FACTORS)
    kept = torch.cat([it[:MAX_COLUMNS] for it in torch.arange(sum(sizes)).split(sizes)])
    episode, first, stop = rows.unbind(1)
    starts = first[:, None] + torch.arange(0, int((stop - first).max()), SEQ_LEN)
    flat = [it.expand_as(starts).reshape(-1, 1) for it in (episode[:, None], starts, stop[:, None])]
    blocks = []
    for owner, start, end in zip(*(it.split(_block_rows(probe.spec) // 2) for it in flat), strict=True):
        is_real, start = start < end, torch.minimum(start, end - 1)
        batch = probe.data.gather(
            Slices(owner[:, 0], start, torch.minimum(start + SEQ_LEN, end), SEQ_LEN, SEQ_LEN // 2)
        )
        truth, error = (part[..., kept] for part in probe.residuals(batch, with_history=True))
        is_start = (start + torch.arange(SEQ_LEN) == 0)[..., None]
        parts = [truth, error, probe.frames(batch)[:, :-1, :MAX_COLUMNS], is_start, torch.ones_like(is_start)]
        blocks.append(torch.cat(parts, -1) * (batch.mask & is_real)[..., None])
    columns = torch.cat(blocks).reshape(len(starts), -1, blocks[0].shape[-1])
    mask, count, frame = columns[..., -1:], len(kept), min(sizes[0], MAX_COLUMNS)
    errors = columns[..., count : 2 * count]
    centered = (columns - columns.sum((0, 1)) / mask.sum()) * mask
    taken = centered[..., frame + 1 : frame + 1 + actions]
    inputs = torch.cat([taken, centered[..., :frame], centered[..., 2 * count : -1]], -1)
    unexplained = errors.square().sum((0, 1)) / centered[..., :count].square().sum((0, 1)).clamp(min=1e-6 * mask.sum())
    varies = centered[..., :count].square().sum((0, 1)) > 1e-6 * mask.sum()
    lags = [it for it in scan_lags(errors, torch.cat([mask, taken], -1), inputs) if varies[it.column]]
    return [
        (
            it._replace(column=int(kept[it.column])),
            it.share * min(float(unexplained[it.column]), 1),
            it.source < actions,
        )
        for it in lags
    ]


def measure_memory(episodes: Episodes, spec: Spec) -> tuple[dict[str, Errors], Span | None]:
    """The errors for each of `TARGETS` that is not constant, and the span. Both are empty for too little data."""
    if episodes.learnable_lengths.sum() < MIN_STEPS:
        return {}, None
    probe = Probe(episodes, spec)
    found = probe.train()
    errors, swapped, deviations = _short_curves(probe)
    names = [name for name, size in zip(TARGETS, probe.sizes, strict=True) for _ in range(size)]
    variances, steps, curves, needs_actions = deviations.sum(0), 0, {}, False
    for name, columns in zip(TARGETS, torch.arange(len(names)).split(probe.sizes), strict=True):
        if name not in found:
            continue
        shares = errors[:, columns].sum(1) / variances[columns].sum().clamp(min=1e-30)
        curves[name] = dict(zip(SPANS, shares.clamp(max=1).tolist(), strict=True))
        for column in columns[(effective_count(deviations[:, columns]) >= MIN_EVENTS) & (variances[columns] > 1e-3)]:
            excess = (errors[:, column] - errors[:, column].min()) / variances[column]
            if excess[0] > MIN_GAIN[name] and errors[:, column].min() < (1 - MIN_GAIN[name]) * variances[column]:
                steps = max(steps, SPANS[int((excess < MIN_GAIN[name] / 2).long().argmax())])
                needs_actions |= bool(swapped[column] - errors[-1, column] > MIN_GAIN[name] * variances[column])
    steps = min(steps, int(episodes.lengths.max()) - 1)
    needs_actions &= "action" in found and min(found["action"]) > VARIED_ACTION
    is_delay, rows, notes = False, _rows(episodes.learnable_lengths, probe), []
    for lag, gain, of_action in sorted(_far_lags(probe, rows), key=lambda it: it[0].steps):
        if gain > MIN_GAIN[name := names[lag.column]]:  # a very rare event may have looked constant so far
            before = min(share for span, share in curves.setdefault(name, {0: 1.0}).items() if span < lag.steps)
            curves[name][lag.steps] = max(before - gain / names.count(name), 0.0)
            needs_actions |= of_action and name != "action"
            if lag.steps > SEQ_LEN:
                notes = [f"The {name.replace('_', ' ')} depends on an input from {lag.steps:,} steps before."]
            if lag.steps >= steps:
                steps, is_delay = lag.steps, of_action and name != "action"
    note = " ".join(notes + _untested(rows, episodes.learnable_lengths))
    return found, Span(steps, curves, is_delay, needs_actions, note) if curves else None
