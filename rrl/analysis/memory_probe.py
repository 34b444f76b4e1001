"""Does memory help? Small networks with and without one predict held-out steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import trange

from rrl.algos.common import adam, gradient_step
from rrl.config import ModelConfig
from rrl.core.observations import named_parts
from rrl.data import Batch, Episodes, Scales, Spec, measure_scales
from rrl.data.replay import ReplayBuffer
from rrl.nn import INPUT_LIMIT, HistoryEncoder, OneHot, mlp
from rrl.nn.memory.mlp import MLPConfig

UPDATES, CHECK_EVERY, RATE = 600, 50, 5e-3
ROWS, SEQ_LEN, BURN_IN, SHORT_EPISODE = 32, 8, 8, 32
HELD_OUT, HELD_OUT_BATCHES, FEWEST_STEPS = 0.2, 12, 200
TARGETS = ("next_frame", "reward", "action")


class Errors(NamedTuple):
    """The shares of a target's held-out variance that are left unexplained."""

    without_history: float
    with_history: float


class _Predictor(nn.Module):
    """The next frame and the reward follow from all that came before. The action gets no earlier ones to copy."""

    def __init__(self, spec: Spec, scales: Scales, remembers: bool, frame_size: int) -> None:
        super().__init__()

        def encoder(previous_action: bool) -> HistoryEncoder:
            keys: dict[str, Any] = {"hidden_size": 32, "differences": remembers, "previous_action": previous_action}
            model = ModelConfig(name="lstm", **keys) if remembers else MLPConfig(name="mlp", num_layers=0, **keys)
            return HistoryEncoder(spec, model, scales)

        self.for_outcome, self.for_action, self.sizes = encoder(remembers), encoder(False), [frame_size, 1]
        self.outcome = mlp(self.for_outcome.output_size + spec.actions.size, [64, 64], frame_size + 1)
        self.action = mlp(self.for_action.output_size, [64, 64], spec.actions.size)

    def forward(self, batch: Batch, actions: Tensor) -> list[Tensor]:
        outcome = self.outcome(torch.cat([self.for_outcome.encode(batch)[:, :-1], actions], -1))
        return [*outcome.split(self.sizes, -1), self.action(self.for_action.encode(batch)[:, :-1])]


def probe_memory(episodes: Episodes, spec: Spec) -> dict[str, Errors]:
    """For each of `TARGETS` that varies; for none if the data is too small."""
    if episodes.learnable_lengths.sum() < FEWEST_STEPS:
        return {}
    seq_len = None if episodes.lengths.max() <= SHORT_EPISODE else SEQ_LEN
    replay, heldout = ReplayBuffer(episodes, spec, seq_len, BURN_IN, torch.device("cpu")).split(HELD_OUT)
    assert heldout
    scales = measure_scales(episodes, spec)

    def example(source: ReplayBuffer) -> tuple[Batch, list[Tensor]]:
        batch = source.sample(ROWS)
        return batch, _targets(batch, spec, scales)

    tests = [example(heldout) for _ in range(HELD_OUT_BATCHES)]
    truths = [
        torch.cat(parts) for parts in zip(*([it[batch.mask] for it in wanted] for batch, wanted in tests), strict=True)
    ]
    variances = torch.stack([(truth - truth.mean(0)).square().sum() for truth in truths])
    networks = [_Predictor(spec, scales, remembers, truths[0].shape[-1]) for remembers in (False, True)]
    optimizer = adam([(network, RATE) for network in networks])

    def squared_errors(batch: Batch, wanted: list[Tensor]) -> Tensor:
        """`[2, 3]` sums."""
        guesses = (zip(network(batch, wanted[-1]), wanted, strict=True) for network in networks)
        return torch.stack([torch.stack([(a - b)[batch.mask].square().sum() for a, b in pairs]) for pairs in guesses])

    best = variances.expand(2, -1)  # that of the mean; each target then stops where it does best
    for step in trange(1, UPDATES + 1, desc="Trying a memory", unit="update", leave=False, disable=None):
        gradient_step(optimizer, {"errors": (squared_errors(*example(replay)) / variances.clamp(min=1)).sum()})
        for group in optimizer.param_groups:
            group["lr"] = RATE * (1 - step / UPDATES)
        if step % CHECK_EVERY == 0:
            with torch.no_grad():
                best = best.fmin(torch.stack([squared_errors(*test) for test in tests]).sum(0))
    shares = zip(TARGETS, (best / variances).T.tolist(), variances / len(truths[0]), strict=True)
    return {target: Errors(*pair) for target, pair, variance in shares if variance > 1e-6}


def _targets(batch: Batch, spec: Spec, scales: Scales) -> list[Tensor]:
    """Each `[B, T, size]`: the change of the frame's numbers beside its next labels, the reward, and the action."""
    rows, steps = batch.mask.shape
    at = torch.arange(rows)[:, None], batch.burn_in[:, None] + torch.arange(steps + 1)
    frames = {name: part[at] for name, part in named_parts(batch.observations).items() if name not in spec.images}
    numbers = torch.cat(
        [torch.empty(rows, steps + 1, 0), *(frames[name].reshape(rows, steps + 1, -1) for name in spec.numbers)], -1
    )
    labels = [
        OneHot(entries)(frames[name][:, 1:].flatten(0, 1)).unflatten(0, (rows, steps))
        for name, entries in spec.labels.items()
    ]
    frame = torch.cat([numbers.diff(dim=1) / scales.change_std, *labels], -1).clamp(-INPUT_LIMIT, INPUT_LIMIT)
    actions = spec.choices.one_hot(batch.actions).float() if spec.discrete else batch.actions
    return [frame, (batch.rewards[..., None] - scales.reward_shift) / scales.reward_std, actions]
