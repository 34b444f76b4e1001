"""Tests whether memory helps: small networks with and without memory are trained to predict held-out steps."""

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
from rrl.nn.trace import Traced

UPDATES, CHECK_EVERY, LEARNING_RATE = 600, 50, 5e-3
BATCH_SIZE, SEQ_LEN, BURN_IN, SHORT_EPISODE = 32, 8, 8, 32
HELD_OUT_SHARE, HELD_OUT_BATCHES, MIN_STEPS = 0.2, 12, 200
TARGETS = ("next_frame", "reward", "action")


class Errors(NamedTuple):
    """The fraction of a target's held-out variance that each network leaves unexplained."""

    without_history: float
    with_history: float


class _Predictor(nn.Module):
    """Predicts `TARGETS`. The action's encoder does not see previous actions, which it could simply copy."""

    def __init__(self, spec: Spec, scales: Scales, has_memory: bool, frame_size: int) -> None:
        super().__init__()

        def encoder(previous_action: bool) -> HistoryEncoder:
            keys: dict[str, Any] = {"hidden_size": 32, "differences": has_memory, "previous_action": previous_action}
            model = ModelConfig(name="lstm", **keys) if has_memory else MLPConfig(name="mlp", num_layers=0, **keys)
            return HistoryEncoder(spec, model, scales)

        self.for_outcome, self.for_action, self.sizes = encoder(has_memory), encoder(False), [frame_size, 1]
        self.outcome = mlp(self.for_outcome.output_size + spec.actions.size, [64, 64], frame_size + 1)
        self.action = mlp(self.for_action.output_size, [64, 64], spec.actions.size)

    def forward(self, batch: Batch, actions: Tensor) -> list[Tensor]:
        outcome = self.outcome(torch.cat([self.for_outcome.encode(batch)[:, :-1], actions], -1))
        return [*outcome.split(self.sizes, -1), self.action(self.for_action.encode(batch)[:, :-1])]


def probe_memory(episodes: Episodes, spec: Spec) -> dict[str, Errors]:
    """The errors for each of `TARGETS` that is not constant. Empty if the data set is too small."""
    if episodes.learnable_lengths.sum() < MIN_STEPS:
        return {}
    seq_len = None if episodes.lengths.max() <= SHORT_EPISODE else SEQ_LEN
    replay, heldout = ReplayBuffer(episodes, spec, seq_len, BURN_IN, torch.device("cpu")).split(HELD_OUT_SHARE)
    assert heldout
    scales = measure_scales(episodes, spec)

    def example(source: ReplayBuffer) -> tuple[Batch, list[Tensor]]:
        batch = source.sample(BATCH_SIZE)
        return batch, _targets(batch, spec, scales)

    tests = [example(heldout) for _ in range(HELD_OUT_BATCHES)]
    unpadded = [[target[batch.mask] for target in targets] for batch, targets in tests]
    truths = [torch.cat(parts) for parts in zip(*unpadded, strict=True)]
    variances = torch.stack([(truth - truth.mean(0)).square().sum() for truth in truths])
    networks = [_Predictor(spec, scales, has_memory, truths[0].shape[-1]) for has_memory in (False, True)]
    optimizer = adam([(network, LEARNING_RATE) for network in networks])

    def squared_errors(batch: Batch, *targets: Tensor) -> Tensor:
        """`[2, 3]`: the summed squared error of each network on each target."""
        results = (zip(network(batch, targets[-1]), targets, strict=True) for network in networks)
        errors = [torch.stack([(a - b).square().sum(-1) for a, b in pairs]) for pairs in results]  # [3, B, T]
        return torch.stack(errors).where(batch.mask, 0.0).sum((2, 3))

    def learn() -> None:
        batch, targets = example(replay)
        gradient_step(optimizer, {"errors": (squared_errors(batch, *targets) / variances.clamp(min=1)).sum()})

    update, test = Traced(learn, enabled=bool(seq_len)), Traced(torch.no_grad()(squared_errors))
    best = variances.expand(2, -1)  # early stopping for each target, starting from the error of predicting the mean
    for step in trange(1, UPDATES + 1, desc="Testing whether memory helps", unit="update", leave=False, disable=None):
        update()
        optimizer.set_learning_rate(LEARNING_RATE * (1 - step / UPDATES))
        if step % CHECK_EVERY == 0:
            best = best.fmin(torch.stack([test(batch, *targets).clone() for batch, targets in tests]).sum(0))
    shares = zip(TARGETS, (best / variances).T.tolist(), variances / len(truths[0]), strict=True)
    return {target: Errors(*pair) for target, pair, variance in shares if variance > 1e-6}


def _targets(batch: Batch, spec: Spec, scales: Scales) -> list[Tensor]:
    """Each `[B, T, size]`: the next frame (changes of numbers, and one-hot labels), the reward, and the action."""
    rows, steps = batch.mask.shape
    at = torch.arange(rows)[:, None], batch.burn_in[:, None] + torch.arange(steps + 1)
    frames = {name: part[at] for name, part in named_parts(batch.observations).items() if name not in spec.images}
    parts = [frames[name].reshape(rows, steps + 1, -1) for name in spec.vector_sizes]
    numbers = torch.cat([torch.empty(rows, steps + 1, 0), *parts], -1)
    one_hots = [OneHot(entries)(frames[name][:, 1:].flatten(0, 1)) for name, entries in spec.labels.items()]
    labels = [one_hot.unflatten(0, (rows, steps)) for one_hot in one_hots]
    frame = torch.cat([numbers.diff(dim=1) / scales.change_std, *labels], -1).clamp(-INPUT_LIMIT, INPUT_LIMIT)
    actions = spec.choices.one_hot(batch.actions).float() if spec.discrete else batch.actions
    return [frame, (batch.rewards[..., None] - scales.reward_shift) / scales.reward_std, actions]
