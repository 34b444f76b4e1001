"""A GRU with a head for each member, which predicts the next frame with its noise, the reward and true ends."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from rrl.config.sizes import count_by_size
from rrl.core import load_tensors, save_tensors
from rrl.data import Carry, Spec
from rrl.losses import masked_mean
from rrl.nn import INPUT_LIMIT
from rrl.nn.fitting import fit, optimizer_for, require_finite
from rrl.nn.heads import LOG_STD_RANGE
from rrl.nn.stacked_rnn import StackedGRU
from rrl.runtime import reseed
from rrl.sim.log import Log, draw
from rrl.sim.model import WorldModel
from rrl.task.roles import Roles
from rrl.world.direct import DirectModel, Prediction

FORMAT, FORMAT_VERSION, TITLE = "rrl fit checkpoint", 1, "Fitting the world"
MEMBERS, WARM_UP = 4, 16  # the latter: logged frames that the memory reads before a rollout
ROWS, STEPS, MAX_EPOCHS, SAVES = 32, 12, 100, 20
RESTART_SHARE, START_SHARE = 0.15, 0.1  # of the rows at each update; and of the new ones, at an episode's start
MAX_END_WEIGHT, COMMON_ENDS = 20.0, 0.05  # the loss of ends that are rarer than this share is weighted up


class Heads(nn.Module):
    def __init__(self, inputs: int, actions: int, outputs: int, members: int, width: int) -> None:
        super().__init__()
        self.memory = nn.GRU(inputs, width * 5 // 8, batch_first=True)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in pairwise([inputs + self.memory.hidden_size + actions, width, width, 2 * outputs + 1]):
            self.weights.append(torch.randn(members, before, after) / before**0.5)
            self.biases.append(torch.zeros(members, 1, after))
        self.weights[-1].data *= 0.1

    def beliefs(self, inputs: Tensor, belief: Tensor | None = None) -> Tensor:
        """`[B, T, inputs + memory]`: `inputs` `[B, T, inputs]` beside the memory, which goes on from `belief`."""
        carry = None if belief is None else belief[None, :, -self.memory.hidden_size :].contiguous()
        if inputs.is_cpu and inputs.shape[1] > 1 and not torch.is_autocast_enabled("cpu"):
            return torch.cat([inputs, StackedGRU.apply(inputs[None], carry, *self.memory.parameters())[0]], -1)
        return torch.cat([inputs, self.memory(inputs, carry)[0]], -1)

    def forward(self, beliefs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `[N, ...]` inputs, the members' means and standard deviations `[E, N, outputs]`, and end logits."""
        x = torch.cat([beliefs, actions], -1).expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, silu(x) if layer else x, weight)
        (mean, raw_std), (low, high) = x[..., :-1].chunk(2, -1), LOG_STD_RANGE
        return mean, (low + (high - low) * raw_std.sigmoid()).exp(), x[..., -1]


class Recurrent(DirectModel):
    is_linear = False

    def __init__(self, spec: Spec, roles: Roles, width: int, members: int = MEMBERS) -> None:
        super().__init__(spec, roles, width=width, members=members)
        self.members, self.warm_up = members, WARM_UP
        self.network = Heads(self.row_size + self.inputs + 1, spec.actions.size, self.outputs + 1, members, width)

    def logged_beliefs(self, log: Log, frames: Tensor, belief: Tensor | None = None) -> Tensor:
        """`[B, T, ...]` along consecutive `frames` `[B, T]`, from `belief` or an empty memory."""
        first = log.first[frames]
        inputs = self._inputs(self.rows(log, frames), self.rows(log, (frames - 1).clamp(min=first)), frames == first)
        return self.network.beliefs(inputs, belief)

    def observe(self, log: Log, frames: Tensor, member: Tensor) -> Carry:
        begin = (frames - self.warm_up).clamp(min=log.first[frames])
        read = (begin[:, None] + torch.arange(self.warm_up + 1, device=frames.device)).minimum(frames[:, None])
        belief = self.logged_beliefs(log, read).take_along_dim((frames - begin)[:, None, None], 1)[:, 0]
        return super().observe(log, frames, member) | {"belief": belief}

    def predict(self, state: Carry, action: Tensor) -> Prediction:
        (mean, std, logit), (shift, scale, lowest, highest) = self.network(state["belief"], action), self.reward_scale
        reward = (shift + scale * mean[..., -1]).clamp(lowest, highest) if self.roles.learns_reward else None
        return Prediction(mean[..., :-1], std[..., :-1], reward, logit.sigmoid() if self.roles.learns_ends else None)

    def advance(self, state: Carry, row: Tensor) -> Carry:
        inputs = self._inputs(row, state["window"][:, -1], torch.zeros_like(row[:, 0]))
        return super().advance(state, row) | {"belief": self.network.beliefs(inputs[:, None], state["belief"])[:, 0]}

    def memory(self, state: Carry) -> Tensor:
        return state["belief"]

    def _inputs(self, rows: Tensor, earlier: Tensor, is_first: Tensor) -> Tensor:
        changes = (rows - earlier)[..., : self.inputs] / self.change_std
        return torch.cat([rows, changes, is_first[..., None]], -1).clamp(-INPUT_LIMIT, INPUT_LIMIT)


def default_updates(spec: Spec, log: Log) -> int:
    most = count_by_size(spec.size, 5_000, 10_000, 10_000, step=100)
    return min(most, max(200, MAX_EPOCHS * len(log.first) // (ROWS * STEPS)))


def fit_recurrent(scales: WorldModel, log: Log, updates: int, checkpoint: Path, key: str) -> Recurrent:
    """A `checkpoint` of a fit with the same `key` is continued."""
    model = Recurrent(scales.spec, scales.roles, count_by_size(scales.spec.size, 64, 192, 192, step=32))
    model.with_scales_of(scales)
    loss, optimizer, seed, done = _Loss(model, log), optimizer_for(model), torch.initial_seed(), 0
    model.network.biases[-1].data[..., -1] = loss.end_share.logit(1e-6)
    if checkpoint.exists() and (stored := load_tensors(checkpoint, FORMAT, FORMAT_VERSION))["key"] == key:
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
        done = stored["updates"]

    def save_now_and_then(update: int) -> None:
        if update % max(updates // SAVES, 4 * STEPS) == 0:
            reseed(log.first.device, (seed + update) % 2**63)  # so that a continued fit draws the same batches
            loss.begin.fill_(len(log.first) - 1)  # from which no row can go on
            if update > done:
                require_finite(model, TITLE)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save_tensors(checkpoint, FORMAT, FORMAT_VERSION, {"key": key, "updates": update} | state)

    fit(model, loss, updates, TITLE, optimizer, done, save_now_and_then)
    reseed(log.first.device, seed)
    return model.requires_grad_(False)


class _Loss:
    """Most rows go on from the last call. A memory that only ever ran for a few steps would drift in a rollout."""

    def __init__(self, model: Recurrent, log: Log) -> None:
        self.model, self.log, self.has_next = model, log, log.frames < log.last
        self.usable = self.has_next | log.terminated
        self.starts, learned = log.frames[self.usable], log.observations[:, list(model.roles.learned)]
        change = learned.diff(dim=0, append=learned[-1:]) / (model.change_std * model.std)[: model.outputs]
        reward = (log.rewards[:, None] - model.reward_scale[0]) / model.reward_scale[1]
        self.targets = torch.cat([change * self.has_next[:, None], reward], 1)
        self.end_share = log.terminated[self.usable].float().mean()
        self.end_weight = (COMMON_ENDS / self.end_share).clamp(1, MAX_END_WEIGHT)
        self.begin, self.memory = self.starts.new_zeros(ROWS), reward.new_zeros(ROWS, model.network.memory.hidden_size)

    def __call__(self) -> Tensor:
        model, log, usable, device = self.model, self.log, self.usable, self.usable.device
        chance, fresh = torch.rand(2, ROWS, device=device), draw(self.starts, ROWS)
        fresh = torch.where((chance[0] < START_SHARE) & usable[log.first[fresh]], log.first[fresh], fresh)
        goes_on = (chance[1] > RESTART_SHARE) & (self.begin + STEPS < log.last[self.begin])
        begin = self.begin.copy_(torch.where(goes_on, self.begin + STEPS, fresh))
        frames = log.around(begin, 0, STEPS)
        mask = (usable[frames] & (frames == begin[:, None] + torch.arange(STEPS, device=device))).flatten()
        beliefs, frames = model.logged_beliefs(log, frames, self.memory * goes_on[:, None]), frames.flatten()
        self.memory.copy_(beliefs[:, -1, -self.memory.shape[1] :].detach())
        mean, std, logit = model.network(beliefs.flatten(0, 1), log.actions[(frames + 1).clamp(max=len(usable) - 1)])
        # Weighting by the standard deviation keeps noisy steps from being ignored (Seitzer et al. 2022, "On the
        # Pitfalls of Heteroscedastic Uncertainty Estimation with Probabilistic Neural Networks").
        errors = (((mean - self.targets[frames]) / std).square() / 2 + std.log()) * std.detach()
        loss = errors[..., :-1].sum(-1) * self.has_next[frames] + errors[..., -1] * model.roles.learns_reward
        if model.roles.learns_ends:
            ended = log.terminated[frames].float().expand_as(logit)
            loss = loss + self.end_weight * binary_cross_entropy_with_logits(logit, ended, reduction="none")
        return masked_mean(loss.mean(0) / errors.shape[-1], mask)
