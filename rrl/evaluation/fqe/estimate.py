"""Runs fitted Q evaluation on a data set, and reports how reliable the estimate is."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from rrl.config import FQE_READINGS, ModelConfig
from rrl.core import DivergedError, UserError, require, warn
from rrl.core.observations import map_parts, named_parts
from rrl.data import Episodes, Spec, row_blocks
from rrl.data.replay import ReplayBuffer, Slices
from rrl.deploy.policy import Policy
from rrl.evaluation.fqe.learner import FQE, LEARNING_RATE, RESAMPLES, TAU
from rrl.nn import best_action, only_allowed

DECAY_SHARE = 0.4  # the learning rate falls to zero over this last share of the fit
MAX_EPISODES = 10_000  # the value is the mean over at most this many starts
TWO_SIDED_95 = 2.31  # Student's t, for RESAMPLES degrees of freedom
MAX_OOD_SHARE, MAX_DRIFT, MIN_EPISODES = 0.05, 0.1, 10  # thresholds for warnings; OOD is out of distribution
MANY_EPISODES, LONG_EPISODE, STRETCHES = 30, 4, 100  # a log of fewer, longer ones (in horizons) is continuous
CRITIC_FRAMES = 8192  # in one call of the critic
STEPS, MAX_FRAMES, MAX_VALUES = 128, 1 << 14, 1 << 22  # in one call of the policy's network


class FitSettings(NamedTuple):
    model: ModelConfig
    rows: int
    seq_len: int | None  # None for whole episodes
    burn_in: int
    gamma: float
    updates: int
    doublings: int = 2  # how often a fit that has not settled may go on for as long again


class Fitting:
    """A fit of Q in progress, and the logged steps from which values are counted."""

    def __init__(
        self,
        policy: Policy,
        episodes: Episodes,
        baseline: np.ndarray,
        spec: Spec,
        settings: FitSettings,
        device: torch.device,
    ) -> None:
        self.settings, self.baseline = settings, torch.as_tensor(baseline, device=device)
        self.replay = ReplayBuffer(episodes, spec, settings.seq_len, settings.burn_in, device)
        self.chosen = policy_actions_on_logs(policy, episodes).to(device)
        self.fit = FQE(spec, episodes, settings.model, settings.gamma, device)
        lengths = episodes.learnable_lengths
        usable = np.flatnonzero(lengths)
        # A plant's log has few starts, and a policy may take over at any step of it.
        self.spread = len(usable) < MANY_EPISODES and lengths[usable].mean() * (1 - settings.gamma) >= LONG_EPISODE
        self.spread = bool(self.spread and settings.seq_len and not episodes.terminated.any())
        self.stretch = -(-len(baseline) // STRETCHES) if self.spread else 0
        # The Bayesian bootstrap: each extra output of Q gives every episode, or every stretch, a random weight.
        self.weights = torch.empty(1 + RESAMPLES, STRETCHES if self.spread else len(lengths), device=device)
        self.weights.exponential_()[0] = 1
        owner, time = usable, 0 * usable
        if self.spread:
            owner = np.repeat(np.arange(len(lengths)), episodes.lengths)
            time = np.arange(len(owner)) - episodes.first_steps[owner]
            owner, time = (it[baseline & (time < lengths[owner])] for it in (owner, time))
        picked = torch.randperm(len(owner), device=device)[: MAX_EPISODES // (5 if self.spread else 1)]
        self.episode, self.time = (torch.as_tensor(it, device=device)[picked] for it in (owner, time))

    def policy_actions(self, slices: Slices) -> Tensor:
        times = slices.start + torch.arange(slices.seq_len + 1, device=slices.start.device)
        return self.chosen[self.replay.episodes[slices.episode, 1:2] + torch.minimum(times, slices.stop)]

    def _weights(self, slices: Slices) -> Tensor:
        if not self.spread:
            return self.weights[:, slices.episode]
        return self.weights[:, (self.replay.episodes[slices.episode, 0] + slices.start[:, 0]) // self.stretch]

    @torch.no_grad()
    def start_values(self) -> tuple[Tensor, float]:
        """The policy's mean value `[1 + RESAMPLES]` under each of the bootstrap's weights, and the behaviour's."""
        found, context, values = [], self.replay.burn_in * self.spread, self.fit.values
        for episode, time in zip(*(it.split(CRITIC_FRAMES // 16) for it in (self.episode, self.time)), strict=True):
            slices = Slices(episode, time[:, None], time[:, None] + 1, 1, context)
            features = values.encoder.encode(self.replay.gather(slices))[:, 0]
            q = values.q(features, self.policy_actions(slices)[:, 0])
            found.append((self.fit.in_user_units(q), self._weights(slices), values.behavior(features)))
        q, weights, behavior = (torch.cat(parts, -1) for parts in zip(*found, strict=True))
        return (q * weights).sum(1) / weights.sum(1), float(self.fit.in_user_units(behavior).mean())

    def train(self, updates: int) -> np.ndarray:
        """One cycle of the learning rate. Returns `[FQE_READINGS, 1 + RESAMPLES]` readings of the value."""
        readings: list[np.ndarray] = []
        for step in trange(1, updates + 1, desc="Fitting Q", unit="update", leave=False, disable=None):
            self.fit.optimizer.set_learning_rate(LEARNING_RATE * min(1, (1 - (step - 1) / updates) / DECAY_SHARE))
            slices = self.replay.draw(self.settings.rows)
            times = torch.minimum(slices.start + torch.arange(slices.seq_len, device=self.time.device), slices.stop - 1)
            baseline = self.baseline[self.replay.episodes[slices.episode, :1] + times]
            self.fit.update(self.replay.gather(slices), self.policy_actions(slices), self._weights(slices), baseline)
            if step * FQE_READINGS // updates > len(readings):
                readings.append(self.start_values()[0].cpu().numpy())
        if not np.isfinite(readings).all():
            raise DivergedError("The fit of Q diverged. Try a lower algo.gamma.")
        return np.array(readings)

    @torch.no_grad()
    def out_of_distribution_share(self) -> float:
        draws = [self.replay.draw(self.settings.rows) for _ in range(32)]
        shares = [self.fit.out_of_distribution_share(self.replay.gather(it), self.policy_actions(it)) for it in draws]
        return float(torch.stack(shares).mean())


def fitted_value(
    policy: Policy,
    episodes: Episodes,
    baseline: np.ndarray | None,
    spec: Spec,
    settings: FitSettings,
    device: torch.device,
) -> dict[str, Any]:
    """`spec` is the critic's, and `baseline` `[S]` the behaviour's steps. Values are in the user's reward units."""
    gamma, baseline = settings.gamma, np.ones(len(episodes.rewards), bool) if baseline is None else baseline
    until_terminal, longest = _steps_until_termination(episodes), int(episodes.lengths.max())
    terminated = until_terminal <= episodes.lengths
    if gamma >= 1 and not terminated.all():
        raise UserError("With algo.gamma=1 an episode that never terminates has no finite value. Add algo.gamma=0.99.")
    fitting = Fitting(policy, episodes, baseline, spec, settings, device)
    logged = _discounted_returns(episodes, np.minimum(episodes.lengths, until_terminal), gamma)
    learned = _discounted_returns(episodes, np.minimum(episodes.learnable_lengths, until_terminal), gamma)
    horizon = min(1 / max(1 - gamma, 1e-9), longest if terminated.all() else math.inf)
    usable, updates = np.flatnonzero(episodes.learnable_lengths), 0

    for _ in range(1 + settings.doublings):
        readings, updates = fitting.train(updates or settings.updates), 2 * updates or settings.updates
        if fitting.spread or not baseline.all():  # the logged returns are then not the behaviour's from these starts
            behavior = fitting.start_values()[1]
        else:
            truncated = fitting.episode[torch.as_tensor(~terminated, device=device)[fitting.episode]]
            tail = _value_after_truncation(fitting.fit, fitting.replay, truncated, longest) / len(fitting.episode)
            behavior = learned[usable].mean() + tail
        value, *resampled = readings[-1]
        earlier, late = (part.mean() for part in np.array_split(readings[FQE_READINGS * 2 // 5 :, 0], 2))
        drift, size = abs(late - earlier), max(abs(value - behavior), abs(value) / 2, logged.std(), 1e-30)
        # A reward propagates back by one step each time the target network catches up, which takes 1 / TAU updates.
        if settled := drift <= MAX_DRIFT * size and updates * TAU >= 3 * horizon:
            break

    margin = math.hypot(TWO_SIDED_95 * math.sqrt(np.mean(np.square(np.array(resampled) - value))), drift)
    if (ood_share := fitting.out_of_distribution_share()) > MAX_OOD_SHARE:
        found = f"on {ood_share:.0%} of the steps it takes an action that is rare in the logs at that state"
        warn(f"The policy leaves the data: {found}. Its value is extrapolated, and the interval omits that error.")
    if not settled:
        enough = max(2 * updates, math.ceil(5 * horizon / TAU))
        warn(f"The fit may not have settled. Try eval.updates={enough}, or a lower algo.gamma.")
    if (count := len(usable)) < MIN_EPISODES and not (fitting.spread and len(baseline) > MIN_EPISODES * horizon):
        warn(f"The value is estimated from only {count} episodes, which is too few for a reliable interval.")
    return {
        "value": float(value),
        "value_interval": [float(value - margin), float(value + margin)],
        "behavior_value": float(behavior),
        "logged_value": float(episodes.rewards[baseline].mean() * horizon if fitting.spread else logged.mean()),
        "gamma": gamma,
        "unlike_data": ood_share,
        "history": readings[:, 0].tolist(),
        "starts": "spread" if fitting.spread else "episodes",
        "updates": updates,
    }


def _steps_until_termination(episodes: Episodes) -> np.ndarray:
    """`[E]`, above the length if an episode never terminates. Like Q, returns must stop at the first terminal step."""
    ends = np.append(np.flatnonzero(episodes.terminated), len(episodes.terminated))
    return ends[np.searchsorted(ends, episodes.first_steps)] - episodes.first_steps + 1


def _discounted_returns(episodes: Episodes, lengths: np.ndarray, gamma: float) -> np.ndarray:
    """`[E]`: the discounted sum of each episode's first `lengths` rewards."""
    sums, starts = np.zeros(len(lengths)), episodes.first_steps
    for rows in row_blocks(episodes.rewards):
        steps = np.arange(rows.start, rows.stop)
        owner = np.searchsorted(starts, steps, "right") - 1
        time = steps - starts[owner]
        sums += np.bincount(owner, episodes.rewards[rows] * gamma**time * (time < lengths[owner]), len(sums))
    return sums


@torch.no_grad()
def _value_after_truncation(fit: FQE, replay: ReplayBuffer, truncated: Tensor, longest: int) -> float:
    """What the behaviour policy would have earned after the `truncated` episodes' ends, discounted and summed."""
    total, context = 0.0, replay.burn_in + (replay.seq_len or longest)
    for part in truncated.split(max(1, CRITIC_FRAMES // context)) if len(truncated) else ():
        stop = replay.episodes[part, 2:]
        features = fit.values.encoder.encode(replay.gather(Slices(part, stop - 1, stop, 1, context - 1)))[:, 1]
        total += float((fit.in_user_units(fit.values.behavior(features)) * fit.gamma ** stop[:, 0].double()).sum())
    return total


@torch.no_grad()
def policy_actions_on_logs(policy: Policy, episodes: Episodes) -> Tensor:
    """The policy's encoded action `[S+E, *action]` at each frame, given all earlier logged frames and actions."""
    spec, network = policy.spec, policy.network()
    require("actor" not in policy.initial_carry(), "Fitted Q evaluation cannot judge an actor that keeps a state.")
    values = sum(map(math.prod, named_parts(spec.observation_shape).values()))
    rows = max(1, min(MAX_FRAMES, MAX_VALUES // values) // min(STEPS, int(episodes.lengths.max()) + 1))
    shape, dtype = policy.initial_carry()["action"].shape, torch.long if spec.discrete else torch.float32
    actions = torch.empty(len(episodes.rewards) + len(episodes.lengths), *shape, dtype=dtype)
    table = np.stack([episodes.first_steps, episodes.first_frames, episodes.lengths], 1)[np.argsort(episodes.lengths)]
    for group in np.split(table, range(rows, len(table), rows)):
        first_step, first_frame, lengths = np.hsplit(group, 3)
        carry = network.initial_carry(len(group))
        for start in range(0, lengths.max() + 1, STEPS):
            times = np.arange(start, min(start + STEPS, lengths.max() + 1))
            frames, real = first_frame + np.minimum(times, lengths), times <= lengths
            led = first_step + (times - 1).clip(0, lengths - 1)
            before, rewards = spec.actions.encode(episodes.actions[led.ravel()]), torch.as_tensor(episodes.rewards[led])
            seen = spec.tensors(map_parts(lambda part, frames=frames: part[frames], episodes.observations))
            output, carry = network(seen, torch.as_tensor(before).unflatten(0, frames.shape), carry, None, rewards)
            if episodes.masks is not None:
                output = only_allowed(output, spec.choices.allowed(torch.as_tensor(episodes.masks[frames])))
            actions[torch.as_tensor(frames[real])] = best_action(network, output)[torch.as_tensor(real)]
    return actions
