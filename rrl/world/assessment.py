"""Sets a policy against the logged controller in a world, and looks for all that a wrong model would hide.

A run's last check and `rrl compare` both use this, each in its own world. docs/compare.md gives the rules.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rrl.core import format_names
from rrl.losses import imitation_weight
from rrl.sim.controller import Controller, warmed_up
from rrl.sim.gain import WARM_UP, Played, Stretches, choose_stretches, is_episodic, logged_rewards, paired_gain, play
from rrl.sim.log import Log
from rrl.sim.plant import Plant
from rrl.task.margins import MARGINS
from rrl.world.diagnostics import MIN_EFFECT
from rrl.world.identify import STEP_TEST, Effects

MIN_GAIN, SELF_CHECK = 0.01, 0.5  # in standard deviations of the reward: the default `env.min_gain`; the largest miss
MORE_POINTS, MORE_OFTEN = 0.01, 0.25  # a constraint is broken clearly more often beyond both of these
OUTSIDE_SHARE, OUTSIDE_MARGIN = 0.25, 0.1  # of the steps that may lie outside the log, by this share of its range
MAX_DISTANCE, MAX_EXTRAPOLATION = 2.0, 3.0
MAX_SWING = 2.0  # the most that a margin may multiply the commands' movement by
TRIAL = "a short trial of this policy under supervision, added to the log, would settle it"


class Assessment(NamedTuple):
    figures: dict[str, Any]  # for comparison.json
    unidentified: str | None  # why the world cannot judge this policy at all
    doubt: str | None  # why a gain that it finds cannot be trusted
    broken: str | None  # how the policy breaks a constraint, or ends episodes, clearly more often
    played: Played
    reference: Played
    stretches: Stretches


def is_clearly_more(ours: float, theirs: float, factor: float = 1) -> bool:
    return ours - theirs > factor * max(MORE_POINTS, MORE_OFTEN * theirs)


def why_not_identified(plant: Plant, effects: Effects) -> str | None:
    """Why no policy can be judged: no action's effect is known, or none on a column that a formula reads."""
    model = plant.model
    if not any(effects.identified):
        return effects.evidence[0]
    explained = {*model.roles.declared, *model.spec.actuator, *effects.answering}
    if names := [model.names[entry] for entry in plant.objective.entries if entry not in explained]:
        problem = f"The log does not show how the actions affect {format_names(names)}, which a formula reads"
        return f"{problem}. If no action does, add it to env.setpoints or env.exogenous. Else log it more often and more finely. {STEP_TEST}."
    return None


class Arena:
    """The logged controller is its `clone`, plus the logged actions' own differences from that clone.

    So a noisy controller stays noisy, and manual spells are left out. Only the steps of `part` of the log count.
    """

    def __init__(self, plant: Plant, part: Log, effects: Effects, clone: Controller, min_gain: float | None) -> None:
        self.plant, self.effects, self.clone, log = plant, effects, clone, plant.log
        self.stretches = cold, warm = choose_stretches(log, part)
        self.drawn = plant.model.members - plant.model.margin_members
        self.reward_std = float(log.rewards[log.steps()][log.baseline[log.steps()]].double().std().nan_to_num())
        self.min_gain = MIN_GAIN * self.reward_std if min_gain is None else min_gain
        self.unit = torch.tensor(plant.spec.amounts.unit_rate, device=log.first.device).clamp(max=1)
        residuals, in_charge = self._residuals(cold), log.baseline[log.around(cold.frames, 0, cold.steps)][..., None]
        first = play(plant, clone, cold._replace(warm_up=WARM_UP), residuals * in_charge)
        self.baselines = [first, first]
        if warm.frames is not cold.frames:
            own = self._residuals(warm) * log.baseline[log.around(warm.frames, 0, warm.steps)][..., None]
            self.baselines[1] = play(plant, clone, warm, own)
        # The check replays manual moves too, since the logged rewards include what followed them.
        as_logged = first if in_charge.all() else play(plant, clone, cold._replace(warm_up=WARM_UP), residuals)
        logged, simulated = (
            float(cold.mean(it).mean()) for it in (logged_rewards(plant, cold), as_logged.rewards[: self.drawn])
        )
        self.baseline_reward = float(cold.mean(first.rewards[: self.drawn]).mean())
        self.miss = max(abs(simulated - logged), logged - self.baseline_reward)
        passed = self.miss <= SELF_CHECK * self.reward_std + 1e-6 * abs(logged)
        self.self_check = {"logged_reward": logged, "imagined_reward": simulated, "passed": passed}
        self.clone_error = cold.mean((residuals / self.unit).square().mean(-1)).clamp(min=1e-12)
        self.variance = float((log.actions[log.steps() + 1] / self.unit).var(0).mean())

    @torch.no_grad()
    def _residuals(self, stretches: Stretches) -> Tensor:
        """`[S, T, A]`: what the logged actions add to the clone's commands, such as noise and manual moves."""
        log, starts = self.plant.log, stretches.frames
        frames = log.around(starts, 0, stretches.steps + 1)
        carry = warmed_up(self.clone, log, starts, torch.full_like(starts, WARM_UP), WARM_UP)
        commands = self.clone.act(log.observations[frames[:, :-1]], log.actions[frames[:, :-1]], carry)[0]
        return (log.actions[frames[:, 1:]] - commands) * (frames[:, 1:] > frames[:, :-1])[..., None]

    def play(self, controller: Controller) -> list[Played]:
        return [play(self.plant, controller, stretches) for stretches in self.stretches]

    @torch.no_grad()
    def assess(self, played: list[Played], references: list[Played]) -> Assessment:
        """Both are from `play`, or the `references` are the `baselines`."""
        model, triples = self.plant.model, list(zip(played, references, self.stretches, strict=True))
        gains = [paired_gain(ours.rewards, theirs.rewards, own, model) for ours, theirs, own in triples]
        main = 0 if is_episodic(self.plant.log) or gains[0].value <= gains[1].value else 1
        (ours, theirs, stretches), gain, distance = triples[main], gains[main], self._distance(played[main])
        # A network that misjudges the controller misjudges a policy by more, the further that is from the log.
        reach = 1 if model.is_linear else min(max(distance**0.5, 1), MAX_EXTRAPOLATION)
        margin = gain.margin + reach * self.miss
        constraints, broken = self._constraints(triples)
        outside = self._outside_shares(ours)
        figures = {"gain": gain.value, "gain_interval": [gain.value - margin, gain.value + margin]}
        figures |= {"gain_error": gain.error, "gain_cold": gains[0].value, "gain_warm": gains[1].value}
        figures |= {"constraints": constraints, "outside_data": outside, "distance": distance}  # type: ignore[dict-item]
        if model.roles.learns_ends:
            ends = [1 - float(it.reached[: self.drawn, :, -1].mean()) for it in (ours, theirs)]
            figures["ends"] = {"policy": ends[0], "baseline": ends[1]}  # type: ignore[assignment]
            if self.plant.ends_are_failures and self.plant.after_end and is_clearly_more(*ends):
                broken = f"It ends {ends[0]:.0%} of the episodes early, and the controller {ends[1]:.0%}."
        if gains[1].value + gains[1].margin < 0 < gain.value - margin:
            broken = broken or "It gains from an episode's start, but loses if it takes over from the controller."
        unidentified = why_not_identified(self.plant, self.effects) or self._moves_unidentified(ours, theirs)
        doubt = self._leaves_data(outside, distance) or self._fails_a_margin(triples)
        return Assessment(figures, unidentified, doubt, broken, ours, theirs, stretches)

    def _distance(self, played: Played) -> float:
        """The mean squared distance from the clone's commands, over that of the logged actions."""
        count = played.rewards.shape[1]
        seen, previous = (part[:count] for part in played.trajectory.inputs)
        cloned = self.clone.act(seen, previous, self.clone.initial_carry(count))[0]
        squares = ((played.trajectory.commands[:count] - cloned) / self.unit).square().mean(-1)
        return float((squares * played.reached[0]).sum() / played.reached[0].sum() / self.clone_error)

    def _constraints(self, triples: list[tuple[Played, Played, Stretches]]) -> tuple[dict[str, Any], str | None]:
        def shares(played: Played, stretches: Stretches) -> Tensor:
            """`[E, constraints]`."""
            is_broken, reached = played.by_member(played.trajectory.slack) < 0, played.reached[:, None]
            return stretches.mean(is_broken * reached) / stretches.mean(reached)

        found, reason = {}, None
        pairs = [torch.stack([shares(ours, own), shares(theirs, own)], -1) for ours, theirs, own in triples]
        for at, name in enumerate(self.plant.objective.constraints):
            for members, factor in ((slice(self.drawn, None), 2), (slice(self.drawn), 1)):
                ours, theirs = max((it[members, at].mean(0).tolist() for it in pairs), key=lambda it: it[0] - it[1])
                if is_clearly_more(ours, theirs, factor):
                    where = ", if the plant's gain or delay is larger than it seems" * (factor > 1)
                    reason = (
                        f"It breaks {name} in {ours:.1%} of the steps, against the controller's {theirs:.1%}{where}."
                    )
            found[name] = {"broken": ours, "broken_by_baseline": theirs}
        return found, reason

    def _outside_shares(self, played: Played) -> dict[str, float]:
        """For each learned entry and each action, the share of the steps in which it is unlike any in the log."""
        model, trajectory = self.plant.model, played.trajectory
        readings, slack = (
            model.standardize(trajectory.observations)[..., : model.outputs],
            OUTSIDE_MARGIN * (model.high - model.low),
        )
        outside = (readings < model.low - slack) | (readings > model.high + slack)
        outside = played.by_member(torch.cat([outside, self.plant.spec.is_unseen(trajectory.actions)], -1))
        reached = played.reached[: self.drawn, None]
        shares = (outside[: self.drawn] * reached).sum((0, 2, 3)) / reached.sum()
        return dict(
            zip([*(model.names[it] for it in model.roles.learned), *model.action_names], shares.tolist(), strict=True)
        )

    def _moves_unidentified(self, ours: Played, theirs: Played) -> str | None:
        own, other = (
            it.by_member(it.trajectory.actions)[: self.drawn].transpose(0, 1).flatten(1) for it in (ours, theirs)
        )
        is_moved = (own - other).abs().mean(1) > other.std(1) / 2 + 2 * MIN_EFFECT
        moved = zip(is_moved.tolist(), self.effects.identified, self.effects.evidence, strict=True)
        return next((evidence for differs, identified, evidence in moved if differs and not identified), None)

    def _leaves_data(self, outside: dict[str, float], distance: float) -> str | None:
        model = self.plant.model
        if not self.self_check["passed"]:
            found = "The world gives the controller {imagined_reward:.3g} a step, but it earned {logged_reward:.3g}"
            return f"{found.format(**self.self_check)}; a longer log, or further readings of what drives the plant, would settle it."
        weight = float(imitation_weight(self.clone_error, self.variance) * self.clone_error)
        if not model.is_linear and weight * distance > MAX_DISTANCE:
            return f"Its actions are far from the controller's, where a network cannot be trusted; {TRIAL}."
        checked = outside if model.is_linear else model.action_names  # a network's members part ways by themselves
        if beyond := [name for name in checked if outside[name] > OUTSIDE_SHARE]:
            return f"It takes {format_names(beyond)} to values that the log does not show; {TRIAL}."
        if ignored := self.plant.objective.ignored:
            return f"The world cannot compute {format_names(ignored)}; make the columns that it reads observations."
        return None

    def _fails_a_margin(self, triples: list[tuple[Played, Played, Stretches]]) -> str | None:
        """A loss in any member, an oscillation, or a drift to a limit. The last two show late in a stretch."""
        model = self.plant.model
        for ours, theirs, stretches in triples if model.replays_disturbances else ():
            gains = paired_gain(ours.rewards, theirs.rewards, stretches, model).by_member
            late, usual = (it.by_member(it.trajectory.actions)[..., stretches.steps // 2 :] for it in (ours, theirs))
            swings = late.diff(dim=-1).square().mean((2, 3)).sqrt()
            swings = swings / swings[: self.drawn].median(0).values.maximum(
                usual.diff(dim=-1).square().mean((0, 2, 3)).sqrt() + 1e-6
            )
            stuck, usually_stuck = ((it.mean(-1).abs() > 0.99).float().mean(-1) for it in (late, usual))
            faults = {
                "it would oscillate": swings.amax(1) > MAX_SWING,
                "it would drift to a limit": (stuck - usually_stuck).amax(1) > OUTSIDE_SHARE,
                "it would earn less than the controller": gains < -self.min_gain,
            }
            for fault, members in faults.items():
                if members.any():
                    plant = "In one of the plants that fit the log"
                    if (at := int(members.int().argmax()) - self.drawn) >= 0:
                        plant = "With {:g} times the fitted gain and {} more steps of delay".format(*MARGINS[at])
                    return f"{plant}, {fault}; {TRIAL}."
        return None
