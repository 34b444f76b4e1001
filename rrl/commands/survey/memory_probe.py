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
from rrl.runtime.trace import Traced

UPDATES, CHECK_EVERY, LEARNING_RATE = 600, 100, 5e-3
BATCH_SIZE, SEQ_LEN, SHORT_EPISODE, WHOLE_SHARE = 20, 16, 32, 0.8
HELD_OUT_SHARE, HELD_OUT_BATCHES, MIN_STEPS = 0.2, 12, 200
TARGETS = ("next_frame", "reward", "action")
# Memory helps if it explains this much more of a target's variance. Actions need more, because a behaviour policy
# that is a steep function of the current frame is also easier to fit with a history.
MIN_GAIN = {"next_frame": 0.1, "reward": 0.1, "action": 0.2}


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


class Probe:
    """Two networks, of which only the second has a memory. It learns from every span up to `SEQ_LEN`."""

    def __init__(self, episodes: Episodes, spec: Spec) -> None:
        self.spec, self.scales = spec, measure_scales(episodes, spec)
        self.is_short = (longest := int(episodes.lengths.max())) <= SHORT_EPISODE
        self.data = ReplayBuffer(episodes, spec, longest if self.is_short else SEQ_LEN, 0, torch.device("cpu"))
        self.replay, heldout = self.data.split(HELD_OUT_SHARE)
        assert heldout
        self.heldout, heldout.burn_in = heldout, longest if self.is_short else SEQ_LEN // 2
        self.sizes = [target.shape[-1] for target in self._targets(self.replay.sample(1))]
        self.networks = [_Predictor(spec, self.scales, has_memory, self.sizes[0]) for has_memory in (False, True)]

    def train(self) -> dict[str, Errors]:
        """Returns the errors for each of `TARGETS` that is not constant."""
        tests = [self.heldout.sample(BATCH_SIZE) for _ in range(HELD_OUT_BATCHES)]
        unpadded = [[target[batch.mask] for target in self._targets(batch)] for batch in tests]
        truths = [torch.cat(parts) for parts in zip(*unpadded, strict=True)]
        variances = torch.stack([(truth - truth.mean(0)).square().sum() for truth in truths])
        optimizer = adam([(network, LEARNING_RATE) for network in self.networks])

        def learn() -> None:
            errors = self._squared_errors(self._sample())
            gradient_step(optimizer, {"errors": (errors / variances.clamp(min=1)).sum()})

        update, test = Traced(learn), Traced(torch.no_grad()(self._squared_errors))
        best = variances.expand(2, -1)  # early stopping for each target, starting from the error of predicting the mean
        for step in trange(
            1, UPDATES + 1, desc="Testing whether memory helps", unit="update", leave=False, disable=None
        ):
            update()
            optimizer.set_learning_rate(LEARNING_RATE * (1 - step / UPDATES))
            if step % CHECK_EVERY == 0:
                best = best.fmin(torch.stack([test(batch).clone() for batch in tests]).sum(0))
        shares = zip(TARGETS, (best / variances).T.tolist(), variances / len(truths[0]), strict=True)
        return {target: Errors(*pair) for target, pair, variance in shares if variance > 1e-6}

    def residuals(self, batch: Batch, with_history: bool) -> tuple[Tensor, Tensor]:
        """All the targets side by side, and what one network gets wrong of them; both `[B, T, sum(sizes)]`."""
        truth = torch.cat(targets := self._targets(batch), -1)
        return truth, truth - torch.cat(self.networks[with_history](batch, targets[-1]), -1)

    def frames(self, batch: Batch) -> Tensor:
        """`[B, T+1, sizes[0]]`: the numbers, and then the labels as one-hot vectors, without the burn-in."""
        spec, (rows, steps) = self.spec, batch.mask.shape
        at = torch.arange(rows)[:, None], batch.burn_in[:, None] + torch.arange(steps + 1)
        frames = {name: part[at] for name, part in named_parts(batch.observations).items() if name not in spec.images}
        parts = [frames[name].reshape(rows, steps + 1, -1) for name in spec.vector_sizes]
        labels = [OneHot(it)(frames[name].flatten(0, 1)).unflatten(0, (rows, -1)) for name, it in spec.labels.items()]
        return torch.cat([torch.empty(rows, steps + 1, 0), *parts, *labels], -1)

    def _sample(self) -> Batch:
        """Most rows of short episodes are whole ones, so that a cue is seen with the step that needs it."""
        slices = self.replay.draw(BATCH_SIZE)
        if self.is_short:
            is_whole, lengths = torch.rand(BATCH_SIZE, 1) < WHOLE_SHARE, self.replay.episodes[slices.episode, 2:]
            slices = slices._replace(start=slices.start * ~is_whole, stop=lengths.where(is_whole, slices.stop))
        return self.replay.gather(slices)

    def _targets(self, batch: Batch) -> list[Tensor]:
        """Each `[B, T, size]`: the next frame (changes of numbers, and one-hot labels), the reward, and the action."""
        spec, scales, frames = self.spec, self.scales, self.frames(batch)
        changes = frames[..., : spec.state_size].diff(dim=1) / scales.change_std
        frame = torch.cat([changes, frames[:, 1:, spec.state_size :]], -1).clamp(-INPUT_LIMIT, INPUT_LIMIT)
        actions = spec.choices.one_hot(batch.actions).float() if spec.discrete else batch.actions
        return [frame, (batch.rewards[..., None] - scales.reward_shift) / scales.reward_std, actions]

    def _squared_errors(self, batch: Batch) -> Tensor:
        """`[2, 3]`: the summed squared error of each network on each target."""
        targets = self._targets(batch)
        results = (zip(network(batch, targets[-1]), targets, strict=True) for network in self.networks)
        errors = [torch.stack([(a - b).square().sum(-1) for a, b in pairs]) for pairs in results]  # [3, B, T]
        return torch.stack(errors).where(batch.mask, 0.0).sum((2, 3))
