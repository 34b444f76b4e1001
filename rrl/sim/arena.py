"""The stretches on which policies are compared, with the logged controller's own play and a check of the model."""

import torch
from torch import Tensor

from rrl.sim.controller import Controller, warmed_up
from rrl.sim.gain import WARM_UP, Played, Stretches, choose_stretches, logged_rewards, paired_gain, play
from rrl.sim.log import Log
from rrl.sim.plant import Plant

MIN_GAIN, SELF_CHECK = 0.01, 0.5  # in standard deviations of the reward: the default `env.min_gain`; the largest miss


class Arena:
    """The logged controller is its `clone`, plus the logged actions' own differences from that clone.

    So a noisy controller stays noisy, and manual spells are left out. Only the steps of `part` of the log count.
    """

    def __init__(self, plant: Plant, part: Log, clone: Controller, min_gain: float | None) -> None:
        self.plant, self.clone, log, drawn = plant, clone, plant.log, plant.model.drawn
        self.stretches = cold, warm = choose_stretches(log, part)
        self.reward_std = float(
            log.rewards[log.settled & (log.frames < log.last)].double().std(correction=0).nan_to_num()
        )
        self.min_gain = MIN_GAIN * self.reward_std if min_gain is None else min_gain
        first, residuals = self._replay(cold, log.baseline)
        self.baselines = [first, first if warm.frames is cold.frames else self._replay(warm, log.baseline)[0]]
        self.baseline_reward = float(cold.mean(first.rewards[:drawn]).mean())
        self.clone_error = cold.mean((residuals / plant.move_size).square().mean(-1)).clamp(min=1e-12)
        # The check replays manual moves too, since the logged rewards include what followed them.
        as_logged = first if log.baseline[log.steps()].all() else self._replay(cold, torch.ones_like(log.baseline))[0]
        rewards = logged_rewards(plant, cold)
        bias, logged = paired_gain(as_logged.rewards, rewards, cold, plant.model), float(cold.mean(rewards))
        self.miss, simulated = max(abs(bias.value), logged - self.baseline_reward), logged + bias.value
        passed = self.miss <= SELF_CHECK * self.reward_std + bias.margin + 1e-6 * abs(logged)  # float32's rounding
        self.self_check = {"logged_reward": logged, "imagined_reward": simulated, "passed": passed}

    @torch.no_grad()
    def _replay(self, stretches: Stretches, kept: Tensor) -> tuple[Played, Tensor]:
        """The clone's play, and what the logged actions add to its commands `[S, T, A]` in the `kept` steps `[N]`."""
        log, starts = self.plant.log, stretches.frames
        now, later = (log.around(starts, at, at + stretches.steps) for at in (0, 1))
        is_end = log.terminated[now] & (now == starts[:, None] + torch.arange(stretches.steps, device=now.device))
        later = torch.where(is_end, now + 1, later)  # the action that ended an episode is logged, though no result is
        carry = warmed_up(self.clone, log, starts, torch.full_like(starts, WARM_UP), WARM_UP)
        commands = self.clone.act(log.observations[now], log.actions[now], carry)[0]
        residuals = (log.actions[later] - commands) * ((later > now) & kept[now])[..., None]
        return play(self.plant, self.clone, stretches._replace(warm_up=WARM_UP), residuals), residuals

    def play(self, controller: Controller) -> list[Played]:
        """From an empty memory, and warmed up."""
        return [play(self.plant, controller, stretches) for stretches in self.stretches]

    @torch.no_grad()
    def distance(self, played: Played) -> float:
        """The mean squared distance from the clone's commands, over that of the logged actions."""
        count, reached = played.rewards.shape[1], played.reached[0]
        seen, previous = (part[:count] for part in played.trajectory.inputs)
        offsets = (
            played.trajectory.commands[:count] - self.clone.act(seen, previous, self.clone.initial_carry(count))[0]
        )
        return float(
            ((offsets / self.plant.move_size).square().mean(-1) * reached).sum() / reached.sum() / self.clone_error
        )
