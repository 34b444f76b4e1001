"""Heads: what is computed from a step's features. Candidate actions enter here, after the memory."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, softplus

LOG_STD_RANGE = (-5.0, 1.0)


def mlp(inputs: int, widths: Sequence[int], outputs: int, normalise: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.append(nn.Linear(before, after))
        if normalise:
            layers.append(nn.LayerNorm(after, elementwise_affine=False))
        layers.append(nn.ReLU())
    return layers.append(nn.Linear(widths[-1], outputs))


def greedy_action(output: Tensor) -> Tensor:
    """The mode `[..., A]` of the squashed Gaussian that `output` `[..., 2A]` describes."""
    return output.chunk(2, -1)[0].tanh()


def sample_actions(output: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Differentiable draws `[..., count, A]` from that Gaussian, and their log-densities `[..., count]`."""
    mean, spread = output[..., None, :].chunk(2, -1)
    low, high = LOG_STD_RANGE
    log_std = low + (high - low) * (spread + 1).sigmoid()  # starts near a deviation of 0.5
    noise = torch.randn_like(mean.expand(*output.shape[:-1], count, -1))
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - softplus(-2 * raw))  # log(1 - tanh²), finite when saturated
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - log_slope
    return raw.tanh(), log_density.sum(-1)


class TwinQ(nn.Module):
    """Two independent Q heads, with their weights stacked so that a layer is one batched product.

    The first layer is split: a history is projected once, however many actions are scored on it.
    """

    def __init__(self, feature_size: int, action_size: int, widths: Sequence[int], normalise: bool) -> None:
        super().__init__()
        self.feature_size, self.normalise = feature_size, normalise
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in pairwise([feature_size + action_size, *widths, 1]):
            bound = before**-0.5
            self.weights.append(torch.empty(2, before, after).uniform_(-bound, bound))
            self.biases.append(torch.empty(2, 1, after).uniform_(-bound, bound))

    def forward(self, features: Tensor, actions: Tensor, frozen: bool = False) -> Tensor:
        """Q `[2, *steps, N]` of `actions` `[*steps, N, A]` after the histories `features` `[*steps, F]`.

        With `frozen`, gradients pass through the weights without training them.
        """
        *steps, count, action_size = actions.shape
        if features.shape[:-1] != tuple(steps):
            raise ValueError(f"Actions {list(actions.shape)} do not match features {list(features.shape)}.")
        (weight, bias), *layers = [
            (w.detach(), b.detach()) if frozen else (w, b) for w, b in zip(self.weights, self.biases, strict=True)
        ]
        of_history, of_action = weight.split([self.feature_size, action_size], 1)
        history = torch.baddbmm(bias, features.reshape(1, -1, self.feature_size).expand(2, -1, -1), of_history)
        x = torch.bmm(actions.reshape(1, -1, action_size).expand(2, -1, -1), of_action)
        x = (x.unflatten(1, (-1, count)) + history[:, :, None]).flatten(1, 2)
        for weight, bias in layers:
            x = layer_norm(x, x.shape[-1:]) if self.normalise else x
            x = torch.baddbmm(bias, x.relu_(), weight)
        return x.reshape(2, *steps, count)
