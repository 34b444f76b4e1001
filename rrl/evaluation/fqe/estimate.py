"""Runs fitted Q evaluation on a data set, and reports how reliable the estimate is."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from rrl.config import FQE_READINGS, ModelConfig
from rrl.core import DivergedError, UserError, warn
from rrl.core.observations import map_parts, named_parts
from rrl.data import Episodes, Spec, row_blocks
from rrl.data.replay import ReplayBuffer, Slices
from rrl.evaluation.fqe.learner import FQE, LEARNING_RATE, RESAMPLES, TAU
from rrl.nn import deterministic_action, only_allowed
from rrl.policy import Policy

DECAY_SHARE = 0.4  # the learning rate falls to zero over this last share of the fit
MAX_EPISODES = 10_000  # the value is the mean over the first steps of at most this many episodes
TWO_SIDED_95 = 2.31  # Student's t, for RESAMPLES degrees of freedom
MAX_OOD_SHARE, MAX_DRIFT, MIN_EPISODES = 0.05, 0.1, 10  # thresholds for warnings; OOD is out of distribution
CRITIC_FRAMES = 8192  # in one call of the critic
STEPS, MAX_FRAMES, MAX_VALUES = 128, 1 << 14, 1 << 22  # in one call of the policy's network


class FitSettings(NamedTuple):
    model: ModelConfig
    rows: int
    seq_len: int | None  # None for whole episodes
    burn_in: int
    gamma: float
    updates: int


def fitted_value(
    policy: Policy, episodes: Episodes, spec: Spec, settings: FitSettings, device: torch.device
) -> dict[str, Any]:
    """`spec` is the critic's. Values are discounted, from an episode's start, and in the user's reward units."""
    gamma, replay = settings.gamma, ReplayBuffer(episodes, spec, settings.seq_len, settings.burn_in, device)
    until_terminal, longest = _steps_until_termination(episodes), int(episodes.lengths.max())
    terminated = until_terminal <= episodes.lengths
    if gamma >= 1 and not terminated.all():
        raise UserError("With algo.gamma=1 an episode that never terminates has no finite value. Add algo.gamma=0.99.")
    chosen = policy_actions_on_logs(policy, episodes).to(device)
    fit = FQE(spec, episodes, settings.model, gamma, device)
    # The Bayesian bootstrap: each extra output of Q gives every episode a random weight.
    weights = torch.empty(1 + RESAMPLES, len(episodes.lengths), device=device).exponential_()
    weights[0] = 1
    usable = torch.as_tensor(np.flatnonzero(episodes.learnable_lengths), device=device)
    sampled = usable[torch.randperm(len(usable), device=device)[:MAX_EPISODES]]

    def policy_actions(slices: Slices) -> Tensor:
        times = torch.minimum(slices.start + torch.arange(slices.seq_len + 1, device=device), slices.stop)
        return chosen[replay.episodes[slices.episode, 1:2] + times]

    @torch.no_grad()
    def initial_values() -> Tensor:
        found = []
        for part in sampled.split(CRITIC_FRAMES // 16):
            slices = Slices(part, torch.zeros_like(part)[:, None], torch.ones_like(part)[:, None], 1, 0)
            features = fit.values.encoder.encode(replay.gather(slices))[:, 0]
            found.append(fit.values.q(features, policy_actions(slices)[:, 0]))
        return (fit.in_user_units(torch.cat(found, 1)) * weights[:, sampled]).sum(1) / weights[:, sampled].sum(1)

    readings: list[np.ndarray] = []
    for step in trange(1, settings.updates + 1, desc="Fitting Q", unit="update", leave=False, disable=None):
        for group in fit.optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(1, (1 - (step - 1) / settings.updates) / DECAY_SHARE)
        slices = replay.draw(settings.rows)
        fit.update(replay.gather(slices), policy_actions(slices), weights[:, slices.episode])
        if step * FQE_READINGS // settings.updates > len(readings):
            readings.append(initial_values().cpu().numpy())
    if not np.isfinite(readings).all():
        raise DivergedError("The fit of Q diverged. Try a lower algo.gamma.")

    with torch.no_grad():
        draws = [replay.draw(settings.rows) for _ in range(32)]
        shares = [fit.out_of_distribution_share(replay.gather(slices), policy_actions(slices)) for slices in draws]
        truncated = sampled[torch.as_tensor(~terminated, device=device)[sampled]]
        tail_value = _value_after_truncation(fit, replay, truncated, longest) / len(sampled)
    ood_share = float(torch.stack(shares).mean())
    logged = _discounted_returns(episodes, np.minimum(episodes.lengths, until_terminal), gamma)
    learned = _discounted_returns(episodes, np.minimum(episodes.learnable_lengths, until_terminal), gamma)
    behavior = learned[usable.cpu().numpy()].mean() + tail_value

    value, *resampled = readings[-1]
    earlier, late = (np.mean([it[0] for it in part]) for part in np.array_split(readings[FQE_READINGS * 2 // 5 :], 2))
    drift = abs(late - earlier)
    margin = math.hypot(TWO_SIDED_95 * math.sqrt(np.mean(np.square(np.array(resampled) - value))), drift)
    horizon = min(1 / max(1 - gamma, 1e-9), longest if terminated.all() else math.inf)
    relative_drift = drift / max(abs(value - behavior), abs(value) / 2, logged.std(), 1e-30)
    _warn_if_unreliable(ood_share, relative_drift, horizon, settings.updates, len(usable))
    return {
        "value": float(value),
        "value_interval": [float(value - margin), float(value + margin)],
        "behavior_value": float(behavior),
        "logged_value": float(logged.mean()),
        "gamma": gamma,
        "unlike_data": ood_share,
        "history": [float(reading[0]) for reading in readings],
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


def _value_after_truncation(fit: FQE, replay: ReplayBuffer, truncated: Tensor, longest: int) -> float:
    """What the behaviour policy would have earned after the `truncated` episodes' ends, discounted and summed."""
    total, context = 0.0, replay.burn_in + (replay.seq_len or longest)
    for part in truncated.split(max(1, CRITIC_FRAMES // context)) if len(truncated) else ():
        stop = replay.episodes[part, 2:]
        features = fit.values.encoder.encode(replay.gather(Slices(part, stop - 1, stop, 1, context - 1)))[:, 1]
        total += float((fit.in_user_units(fit.values.behavior(features)) * fit.gamma ** stop[:, 0].double()).sum())
    return total


def _warn_if_unreliable(ood_share: float, drift: float, horizon: float, updates: int, episodes: int) -> None:
    if ood_share > MAX_OOD_SHARE:
        found = f"on {ood_share:.0%} of the steps it takes an action that is rare in the logs at that state"
        warn(f"The policy leaves the data: {found}. Its value is extrapolated, and the interval omits that error.")
    # A reward propagates back by one step each time the target network catches up, which takes 1 / TAU updates.
    if drift > MAX_DRIFT or updates * TAU < 3 * horizon:
        enough = max(2 * updates, math.ceil(5 * horizon / TAU))
        warn(f"The fit may not have settled. Try eval.updates={enough}, or a lower algo.gamma.")
    if episodes < MIN_EPISODES:
        warn(f"The value is estimated from only {episodes} episodes, which is too few for a reliable interval.")


@torch.no_grad()
def policy_actions_on_logs(policy: Policy, episodes: Episodes) -> Tensor:
    """The policy's encoded action `[S+E, *action]` at each frame, given all earlier logged frames and actions."""
    spec, network = policy.spec, policy.network()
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
            before = spec.actions.encode(episodes.actions[(first_step + (times - 1).clip(0, lengths - 1)).ravel()])
            seen = spec.tensors(map_parts(lambda part, frames=frames: part[frames], episodes.observations))
            output, carry = network(seen, torch.as_tensor(before).unflatten(0, frames.shape), carry, None)
            if episodes.masks is not None:
                output = only_allowed(output, spec.choices.allowed(torch.as_tensor(episodes.masks[frames])))
            actions[torch.as_tensor(frames[real])] = deterministic_action(spec, output)[torch.as_tensor(real)]
    return actions
