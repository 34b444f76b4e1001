"""Trains a world's network to predict the next frame, the reward and true ends."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import trange

from rrl.core import DivergedError, load_tensors, save_tensors
from rrl.losses import masked_mean
from rrl.runtime import check_stop
from rrl.runtime.adam import Adam
from rrl.runtime.seeding import reseed
from rrl.runtime.trace import Traced
from rrl.world.log import Log, draw
from rrl.world.model import Dynamics

FORMAT, FORMAT_VERSION = "rrl fit checkpoint", 1
LEARNING_RATE, WEIGHT_DECAY, RAMP_SHARE = 3e-3, 0.02, 0.05
MAX_END_WEIGHT, COMMON_ENDS = 20.0, 0.05  # the loss of ends that are rarer than this share is weighted up
ROWS, STEPS, SAVE_EVERY = 32, 12, 500
RESTART_SHARE, START_SHARE = 0.15, 0.1  # of the rows at each update; and of the new ones, at an episode's start


def train_network(model: Dynamics, log: Log, usable: Tensor, updates: int, checkpoint: Path, key: str) -> None:
    """Learns from the `[N]` `usable` frames' steps. A `checkpoint` of a fit with the same `key` is continued."""
    assert model.network
    parameters, device = list(model.network.parameters()), usable.device
    optimizer = Adam([(parameters, LEARNING_RATE)], WEIGHT_DECAY)
    usable, done = usable & ((log.frames < log.last) | log.terminated), 0
    if checkpoint.exists() and (stored := load_tensors(checkpoint, FORMAT, FORMAT_VERSION))["key"] == key:
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
        done = stored["updates"]
    seed, objective = torch.initial_seed(), _Loss(model, log, usable)
    if model.layout.learns_ends and not done:
        model.network.biases[-1].data[..., -1] = objective.end_share.logit(1e-6)

    def learn() -> None:
        optimizer.zero_grad()
        objective().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    step = Traced(learn, device.type == "cpu")
    for update in trange(
        done, updates, initial=done, total=updates, desc="Fitting the world", unit="update", leave=False, disable=None
    ):
        if update % SAVE_EVERY == 0:
            reseed(device, (seed + update) % 2**63)  # so that a continued fit draws the same batches
            objective.restart()
            if update > done:
                _require_finite(model)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save_tensors(checkpoint, FORMAT, FORMAT_VERSION, {"key": key, "updates": update} | state)
        check_stop()
        optimizer.set_learning_rate(LEARNING_RATE * min((update + 1) / (RAMP_SHARE * updates), 1 - update / updates))
        step()
    _require_finite(model)


class _Loss:
    """Most rows go on from the last call. A memory that only ever ran for a few steps would drift in a rollout."""

    def __init__(self, model: Dynamics, log: Log, usable: Tensor) -> None:
        assert model.network
        self.model, self.network, self.log, self.usable = model, model.network, log, usable
        self.starts, self.has_next, self.targets = log.frames[usable], log.frames < log.last, _targets(model, log)
        self.end_share = log.terminated[usable].float().mean()
        self.end_weight = (COMMON_ENDS / self.end_share).clamp(1, MAX_END_WEIGHT)
        self.begin = self.starts.new_zeros(ROWS)
        self.memory = self.targets.new_zeros(ROWS, self.network.memory_size)

    def restart(self) -> None:
        self.begin.fill_(len(self.usable) - 1)  # from which no row can go on

    def __call__(self) -> Tensor:
        model, log, usable, device = self.model, self.log, self.usable, self.usable.device
        chance, anywhere = torch.rand(2, ROWS, device=device), draw(self.starts, ROWS)
        fresh = torch.where(chance[0] < START_SHARE, log.first[anywhere], anywhere)
        following = (self.begin + STEPS).clamp(max=len(usable) - 1)
        goes_on = (chance[1] > RESTART_SHARE) & (following < log.last[self.begin]) & usable[following]
        begin = self.begin.copy_(torch.where(goes_on, following, fresh))
        frames = log.around(begin, 0, STEPS)
        mask = (usable[frames] & (frames == begin[:, None] + torch.arange(STEPS, device=device))).flatten()
        beliefs, frames = model.logged_beliefs(log, frames, self.memory * goes_on[:, None]), frames.flatten()
        self.memory.copy_(beliefs[:, -1, -self.network.memory_size :].detach())
        mean, std, logit = self.network(beliefs.flatten(0, 1), log.actions[(frames + 1).clamp(max=len(usable) - 1)])
        # Weighting by the standard deviation keeps noisy steps from being ignored (Seitzer et al. 2022, "On the
        # Pitfalls of Heteroscedastic Uncertainty Estimation with Probabilistic Neural Networks").
        errors = (((mean - self.targets[frames]) / std).square() / 2 + std.log()) * std.detach()
        loss = errors[..., :-1].sum(-1) * self.has_next[frames] + errors[..., -1] * model.layout.learns_reward
        if model.layout.learns_ends:
            ended = log.terminated[frames].float().expand_as(logit)
            loss = loss + self.end_weight * binary_cross_entropy_with_logits(logit, ended, reduction="none")
        return masked_mean(loss.mean(0) / errors.shape[-1], mask)


def _targets(model: Dynamics, log: Log) -> Tensor:
    """`[N, Y + 1]`: for each frame's step, the change in usual changes, and the standardised reward."""
    learned = log.observations[:, list(model.layout.learned)]
    change = learned.diff(dim=0, append=learned[-1:]) / (model.change_std * model.std)[: model.outputs]
    reward = (log.rewards[:, None] - model.reward_scale[0]) / model.reward_scale[1]
    return torch.cat([change * (log.frames < log.last)[:, None], reward], 1)


def _require_finite(model: Dynamics) -> None:
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise DivergedError("Fitting the world diverged. Check the log for extreme values with rrl inspect.")
