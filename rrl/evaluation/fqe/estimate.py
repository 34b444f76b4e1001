"""Runs fitted Q evaluation on a data set, and says how far to trust it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from rrl.config import FQE_READINGS, ModelConfig
from rrl.core import DivergedError, require, warn
from rrl.core.observations import map_parts, named_parts
from rrl.data import Episodes, Spec, measure_scales, row_blocks
from rrl.data.replay import ReplayBuffer, Slices
from rrl.evaluation.fqe.learner import FQE, RATE, RESAMPLES, TAU
from rrl.nn import deterministic_action
from rrl.policy import Policy

DECAY_SHARE = 0.4  # the learning rate falls to zero over this last share of the fit
MAX_EPISODES, AT_ONCE = 10_000, 8192  # whose first steps give the value, and frames in one call
TWO_SIDED_95 = 2.31  # Student's t, for RESAMPLES degrees of freedom
UNLIKE_SHARE, UNSETTLED, FEW_EPISODES = 0.05, 0.1, 10
STEPS, MAX_FRAMES, MAX_VALUES = 128, 1 << 14, 1 << 22  # in one call of the network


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
    to_the_end, longest = _steps_to_a_true_end(episodes), int(episodes.lengths.max())
    ended = to_the_end <= episodes.lengths
    require(
        gamma < 1 or ended.all(),
        "With algo.gamma=1 an episode that never truly ends has no finite value. Add algo.gamma=0.99.",
    )
    chosen = actions_along(policy, episodes).to(device)
    fit = FQE(spec, measure_scales(episodes, spec), settings.model, gamma, _bounds(episodes, gamma), device)
    # The Bayesian bootstrap: each further output gives every episode a random weight.
    weights = torch.empty(1 + RESAMPLES, len(episodes.lengths), device=device).exponential_()
    weights[0] = 1
    usable = torch.as_tensor(np.flatnonzero(episodes.learnable_lengths), device=device)
    judged = usable[torch.randperm(len(usable), device=device)[:MAX_EPISODES]]

    def policy_actions(slices: Slices) -> Tensor:
        times = torch.minimum(slices.start + torch.arange(slices.seq_len + 1, device=device), slices.stop)
        return chosen[replay.episodes[slices.episode, 1:2] + times]

    @torch.no_grad()
    def values_at_the_start() -> Tensor:
        found = []
        for part in judged.split(AT_ONCE // 16):
            slices = Slices(part, torch.zeros_like(part)[:, None], torch.ones_like(part)[:, None], 1, 0)
            found.append(
                fit.values.q(fit.values.encoder.encode(replay.gather(slices))[:, 0], policy_actions(slices)[:, 0])
            )
        return (fit.in_user_units(torch.cat(found, 1)) * weights[:, judged]).sum(1) / weights[:, judged].sum(1)

    readings: list[np.ndarray] = []
    for step in trange(1, settings.updates + 1, desc="Fitting Q", unit="update", leave=False, disable=None):
        for group in fit.optimizer.param_groups:
            group["lr"] = RATE * min(1, (1 - (step - 1) / settings.updates) / DECAY_SHARE)
        slices = replay.draw(settings.rows)
        fit.update(replay.gather(slices), policy_actions(slices), weights[:, slices.episode])
        if step * FQE_READINGS // settings.updates > len(readings):
            readings.append(values_at_the_start().cpu().numpy())
    if not np.isfinite(readings).all():
        raise DivergedError("The fit of Q diverged. Try a lower algo.gamma.")

    with torch.no_grad():
        draws = [replay.draw(settings.rows) for _ in range(32)]
        unlike = float(
            torch.stack([fit.share_unlike_the_logs(replay.gather(it), policy_actions(it)) for it in draws]).mean()
        )
        beyond = _beyond_the_cut(fit, replay, judged[torch.as_tensor(~ended, device=device)[judged]], longest) / len(
            judged
        )
    logged, learned = (
        _discounted(episodes, np.minimum(it, to_the_end), gamma)
        for it in (episodes.lengths, episodes.learnable_lengths)
    )
    behavior = learned[usable.cpu().numpy()].mean() + beyond

    value, *resampled = readings[-1]
    earlier, late = (np.mean([it[0] for it in part]) for part in np.array_split(readings[FQE_READINGS * 2 // 5 :], 2))
    drift = abs(late - earlier)
    margin = math.hypot(TWO_SIDED_95 * math.sqrt(np.mean(np.square(np.array(resampled) - value))), drift)
    horizon = min(1 / max(1 - gamma, 1e-9), longest if ended.all() else math.inf)
    _warn_of(
        unlike, drift / max(abs(value - behavior), abs(value) / 2, logged.std(), 1e-30), horizon, settings, len(usable)
    )
    return {
        "value": float(value),
        "value_interval": [float(value - margin), float(value + margin)],
        "behavior_value": float(behavior),
        "logged_value": float(logged.mean()),
        "gamma": gamma,
        "unlike_data": unlike,
        "history": [float(reading[0]) for reading in readings],
    }


def _steps_to_a_true_end(episodes: Episodes) -> np.ndarray:
    """`[E]`, more than its length for an episode with none. Q counts nothing after the first, so no sum may."""
    ends = np.append(np.flatnonzero(episodes.terminated), len(episodes.terminated))
    return ends[np.searchsorted(ends, episodes.first_steps)] - episodes.first_steps + 1


def _bounds(episodes: Episodes, gamma: float) -> tuple[float, float]:
    steps = 1 / (1 - gamma) if gamma < 1 else len(episodes.rewards)
    low, high = steps * float(episodes.rewards.min()), steps * float(episodes.rewards.max())
    return (min(low, 0), max(high, 0)) if episodes.terminated.any() else (low, high)


def _discounted(episodes: Episodes, lengths: np.ndarray, gamma: float) -> np.ndarray:
    """`[E]`: the discounted sum of each episode's first `lengths` rewards."""
    sums, starts = np.zeros(len(lengths)), episodes.first_steps
    for rows in row_blocks(episodes.rewards):
        steps = np.arange(rows.start, rows.stop)
        owner = np.searchsorted(starts, steps, "right") - 1
        time = steps - starts[owner]
        sums += np.bincount(owner, episodes.rewards[rows] * gamma**time * (time < lengths[owner]), len(sums))
    return sums


def _beyond_the_cut(fit: FQE, replay: ReplayBuffer, cut: Tensor, longest: int) -> float:
    """What the logged behaviour would have earned after the `cut` episodes' time limits, discounted and summed."""
    total, reach = 0.0, replay.burn_in + (replay.seq_len or longest)
    for part in cut.split(max(1, AT_ONCE // reach)) if len(cut) else ():
        stop = replay.episodes[part, 2:]
        features = fit.values.encoder.encode(replay.gather(Slices(part, stop - 1, stop, 1, reach - 1)))[:, 1]
        total += float((fit.in_user_units(fit.values.behavior(features)) * fit.gamma ** stop[:, 0].double()).sum())
    return total


def _warn_of(unlike: float, drift: float, horizon: float, settings: FitSettings, episodes: int) -> None:
    if unlike > UNLIKE_SHARE:
        warn(
            f"The policy leaves the data: on {unlike:.0%} of the steps it takes an action that the logs hardly ever "
            "take there. Its value is then a guess, which the interval does not cover."
        )
    # A reward moves back one step each time that the target network catches up.
    if drift > UNSETTLED or settings.updates * TAU < 3 * horizon:
        enough = max(2 * settings.updates, math.ceil(5 * horizon / TAU))
        warn(f"The fit may not have settled. Try eval.updates={enough}, or a lower algo.gamma.")
    if episodes < FEW_EPISODES:
        warn(f"The value is that of {episodes} first steps, which is too few for the interval to mean much.")


@torch.no_grad()
def actions_along(policy: Policy, episodes: Episodes) -> Tensor:
    """`[S+E, *action]`, encoded. Its memory holds each episode's whole logged past, the logged actions included."""
    spec, network = policy.spec, policy.network()
    values = sum(map(math.prod, named_parts(spec.observation_shape).values()))
    rows = max(1, min(MAX_FRAMES, MAX_VALUES // values) // min(STEPS, int(episodes.lengths.max()) + 1))
    like = policy.initial_carry()["action"]
    actions = torch.empty(
        len(episodes.rewards) + len(episodes.lengths), *like.shape, dtype=torch.long if spec.discrete else torch.float32
    )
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
            chosen = deterministic_action(spec, output)
            actions[torch.as_tensor(frames[real])] = chosen[torch.as_tensor(real)]
    return actions
