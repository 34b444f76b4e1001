"""The hand-written recurrences, against torch's own layers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from helpers import CONTINUOUS, MODELS, build, everything
from rrl.nn import encode
from rrl.nn.stacked_rnn import StackedGRU, StackedLSTM


@pytest.mark.parametrize(("layer", "stacked"), [(nn.LSTM, StackedLSTM), (nn.GRU, StackedGRU)])
@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_are_torchs(layer, stacked, seed):
    torch.manual_seed(seed)
    count, rows, steps, size, width = torch.randint(1, 5, (5,)).tolist()
    shared, learns_input, learning = seed % 2, seed % 3 == 0, 1 + seed % count
    layers = [layer(size, width, batch_first=True).double().requires_grad_(at < learning) for at in range(count)]
    x = (3 * torch.randn(1 if shared else count, rows, steps, size)).double().requires_grad_(learns_input)
    has_first = layer is nn.GRU and seed % 4 < 2
    first = torch.randn(count, rows, width).double().requires_grad_(seed % 4 == 0) if has_first else None
    weights = [weight for it in layers for weight in it.parameters()]
    ours = stacked.apply(x, first, *weights)
    theirs = [it(x[at % len(x)], first[at][None] if has_first else None)[0] for at, it in enumerate(layers)]
    assert_close(ours, torch.stack(theirs))
    inputs, direction = (
        [it for it in (x, first, *weights) if it is not None and it.requires_grad],
        torch.randn_like(ours),
    )
    assert_close(*(torch.autograd.grad(it, inputs, direction) for it in (ours, torch.stack(theirs))))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_networks_encoded_together_give_what_each_gives_step_by_step(model, layers, monkeypatch):
    monkeypatch.setattr("rrl.nn.memory.lstm.MIN_STACKED_UNITS", 0)
    learner, replay = build(CONTINUOUS, "algo=td3_bc", f"model={model}", f"model.num_layers={layers}")
    batch, networks = everything(replay), (learner.actor, learner.critic, learner.target)
    for weight in learner.target.parameters():
        weight.mul_(0.5)
    rows, steps = batch.mask.shape
    no_resets, expected = torch.zeros(batch.observations.shape[:2], dtype=torch.bool), []
    for encoder in (it.encoder for it in networks):
        carry = encoder.initial_carry(rows) | {"frame": batch.previous_frame.flatten(1), "started": batch.started}
        features = encoder(batch.observations, batch.previous_actions, carry, no_resets)[0]
        expected.append(torch.stack([row[at:][: steps + 1] for row, at in zip(features, batch.burn_in, strict=True)]))
    found = encode(batch, *networks)
    assert_close(found, expected)
    assert not found[2].requires_grad
    weights = [*learner.actor.encoder.parameters(), *learner.critic.encoder.parameters()]
    assert_close(*(torch.autograd.grad((it[0] * it[1]).mean(), weights) for it in (found, expected)))
