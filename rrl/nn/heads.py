"""Heads: what is computed from a step's features. Candidate actions enter here, after the memory."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, softplus

from rrl.data import ContinuousActions
from rrl.runtime.device import no_autocast

LOG_STD_RANGE = (-5.0, 1.0)
NORM_EPSILON = 1e-5  # as in torch's LayerNorm
FORBIDDEN = -1e9  # finite, so that padding gives no NaN gradients
CACHED_BYTES = 1 << 21  # actions are scored in blocks whose activations in one layer fit in the CPU's cache


class Float32Linear(nn.Linear):
    """An output layer that stays in float32: bfloat16's eight bits of precision cannot separate close Q-values."""

    def forward(self, input: Tensor) -> Tensor:
        with no_autocast(input.device):
            return super().forward(input.to(self.weight.dtype))


def mlp(inputs: int, widths: Sequence[int], outputs: int, normalise: bool = False) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.append(nn.Linear(before, after))
        if normalise:
            layers.append(nn.LayerNorm(after, elementwise_affine=False))
        layers.append(nn.ReLU(inplace=True))
    return layers.append(Float32Linear(widths[-1], outputs))


def greedy_action(output: Tensor) -> Tensor:
    """The mode `[..., A]` of the squashed Gaussian that `output` `[..., 2A]` describes."""
    return output.chunk(2, -1)[0].tanh()


def only_allowed(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Lowers the `scores` `[..., size]` of forbidden actions so far that no maximum or softmax counts them."""
    return scores if allowed is None else torch.where(allowed, scores, FORBIDDEN)


def action_std(output: Tensor) -> Tensor:
    """The standard deviation `[..., A]` of the Gaussian in `output` `[..., 2A]`, before the tanh."""
    return _log_std(output.chunk(2, -1)[1]).exp()


def _log_std(raw_std: Tensor) -> Tensor:
    low, high = LOG_STD_RANGE
    return low + (high - low) * (raw_std + 1).sigmoid()  # the standard deviation starts near 0.5


def sample_actions(output: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Reparameterised samples `[..., count, A]` of the squashed Gaussian, and their log-densities `[..., count]`."""
    mean, raw_std = output[..., None, :].chunk(2, -1)
    log_std = _log_std(raw_std)
    noise = torch.randn_like(mean.expand(*output.shape[:-1], count, -1))
    raw = mean + log_std.exp() * noise
    log_jacobian = 2 * (math.log(2) - raw - softplus(-2 * raw))  # log(1 - tanh²), finite when saturated
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - log_jacobian
    return raw.tanh(), log_density.sum(-1)


class NormalizedRelu(torch.autograd.Function):
    """`relu(layer_norm(x))` for an `x` `[..., W]` whose rows have a mean of zero. It is twice as fast on the CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.addcmul(x.new_full((), NORM_EPSILON), length, length, value=1 / x.shape[-1]).rsqrt_()
        ctx.save_for_backward(x, scale, output := (x * scale).relu_())
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, scale, output = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, as in a gradient penalty
            return torch.autograd.grad(layer_norm(x, x.shape[-1:]).relu(), x, gradient, create_graph=True)[0]
        passed, only_input = torch.ops.aten.threshold_backward(gradient, output, 0), [True, False, False]
        moments = torch.zeros_like(scale), scale
        return torch.ops.aten.native_layer_norm_backward(passed, x, x.shape[-1:], *moments, None, None, only_input)[0]


class QHeads(nn.Module):
    """E independent Q heads, with their weights stacked so that a layer is one batched product.

    The first layer is split: a history is projected once, however many actions are scored on it.
    """

    def __init__(
        self, feature_size: int, actions: ContinuousActions, widths: Sequence[int], normalise: bool, critics: int = 2
    ) -> None:
        super().__init__()
        self.feature_size, self.actions, self.normalise, self.critics = feature_size, actions, normalise, critics
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in pairwise([feature_size + actions.size, *widths, 1]):
            bound = before**-0.5
            self.weights.append(torch.empty(critics, before, after).uniform_(-bound, bound))
            self.biases.append(torch.empty(critics, 1, after).uniform_(-bound, bound))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Q `[E, *steps, N]` of `actions` `[*steps, N, A]` after the histories `features` `[*steps, F]`."""
        return self.score(self.project(features), actions)

    def project(self, features: Tensor) -> Tensor:
        """The features' term `[E, *steps, W]` of the first layer, which several calls of `score` can share."""
        rows = features.reshape(1, -1, self.feature_size).expand(self.critics, -1, -1)
        history = torch.baddbmm(
            self._centered(self.biases[0]), rows, self._centered(self.weights[0])[:, : self.feature_size]
        )
        return history.reshape(self.critics, *features.shape[:-1], -1)

    def score(self, history: Tensor, actions: Tensor, frozen: bool = False) -> Tensor:
        """Q `[E, *steps, N]` of `actions` `[*steps, N, A]`, or of each head's own `[E, *steps, N, A]`.

        With `frozen`, gradients reach only the actions.
        """
        steps, (count, size) = history.shape[1:-1], actions.shape[-2:]
        if actions.shape[:-2] not in (steps, (self.critics, *steps)):
            raise ValueError(f"Actions {list(actions.shape)} do not match histories {list(history.shape)}.")
        history, *layers = (part.detach() if frozen else part for part in (history, *self.weights, *self.biases))
        weights, biases = layers[: len(self.weights)], layers[len(self.weights) :]
        # Under autocast `history` has the low precision; the casts are made once for all blocks.
        inner = weights[0][:, self.feature_size :], *weights[1:-1], *biases[1:-1]
        of_action, *hidden = (self._centered(part).to(history.dtype) for part in inner)
        depth, last = len(hidden) // 2, weights[-1].squeeze(-1)
        history = history.reshape(self.critics, -1, history.shape[-1])
        actions = self.actions.snap(actions)  # Q is learned at whole choices, and means nothing between them
        actions = (
            actions.to(history.dtype).expand(self.critics, *steps, count, size).reshape(self.critics, -1, count, size)
        )

        def block(history: Tensor, actions: Tensor) -> Tensor:
            x = torch.bmm(actions.flatten(1, 2), of_action).unflatten(1, (-1, count))
            x = (x + history[:, :, None]).flatten(1, 2)
            for weight, bias in zip(hidden[:depth], hidden[depth:], strict=True):
                x = torch.baddbmm(bias, self._activate(x), weight)
            # Head by head: the backward pass of a batched product with one column is eight times as slow.
            return torch.stack(list(map(torch.mv, self._activate(x).to(last.dtype), last)))

        per_block = max(1, CACHED_BYTES // (count * history[:, 0].nbytes)) if history.is_cpu else history.shape[1]
        with no_autocast(history.device):
            if per_block >= history.shape[1]:
                q = block(history, actions)
            else:
                q = torch.cat(list(map(block, history.split(per_block, 1), actions.split(per_block, 1))), -1)
        return (q + biases[-1][:, 0]).reshape(self.critics, *steps, count)

    def _centered(self, weight: Tensor) -> Tensor:
        """LayerNorm removes each row's mean, which is cheaper to remove from the weights. Its gradient is zero."""
        return weight - weight.detach().mean(-1, keepdim=True) if self.normalise else weight

    def _activate(self, x: Tensor) -> Tensor:
        if self.normalise and x.is_cpu and x.dtype != torch.bfloat16:
            return NormalizedRelu.apply(x)
        return (layer_norm(x, x.shape[-1:]) if self.normalise else x).relu_()
