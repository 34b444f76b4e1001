"""Sets a policy against a reference in a world, and looks for all that a wrong model would hide.

A run's last check and `rrl compare` both use this, each in its own world. docs/compare.md gives the rules.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rrl.core import format_names
from rrl.losses import imitation_weight
from rrl.sim.arena import Arena
from rrl.sim.gain import Played, Stretches, is_episodic, paired_gain
from rrl.sim.plant import Plant
from rrl.task.margins import MARGINS
from rrl.world.diagnostics import MIN_EFFECT
from rrl.world.identify import STEP_TEST, Effects

MORE_POINTS, MORE_OFTEN = 0.01, 0.25  # a constraint is broken clearly more often beyond both of these
OUTSIDE_SHARE, OUTSIDE_MARGIN = 0.25, 0.1  # of the steps may lie outside the log's range by this share of it
MAX_DISTANCE = 2.0  # for the imitation weight times the squared distance from the clone, in a network
MAX_FACTOR = 3.0  # by which a margin may multiply the commands' movement, and distance a network's error
TRIAL = "a short trial of this policy under supervision, added to the log, would settle it"


class Match(NamedTuple):
    ours: Played
    theirs: Played
    stretches: Stretches


class Assessment(NamedTuple):
    figures: dict[str, Any]  # for comparison.json
    match: Match  # that `gain` describes
    unidentified: str | None  # why the world cannot judge this policy at all
    doubt: str | None  # why a gain that it finds cannot be trusted
    broken: str | None  # how the policy breaks a constraint, or ends episodes, clearly more often


def why_not_identified(plant: Plant, effects: Effects) -> str | None:
    """Why no policy can be judged: no action's effect is known, or none on a column that the reward depends on."""
    if not any(effects.identified):
        return effects.evidence[0]
    explained = {*plant.model.roles.declared, *plant.spec.actuator, *effects.answering}
    if names := [plant.model.names[it] for it in {*plant.objective.entries, *effects.read} - explained]:
        reader = "the reward or an end depends on" if effects.read else "a formula reads"
        problem = f"The log does not show how the actions affect {format_names(sorted(names))}, which {reader}"
        remedy = "If no action does, add it to env.setpoints or env.exogenous. Otherwise log it often and finely"
        return f"{problem}. {remedy}. {STEP_TEST}."
    return None


@torch.no_grad()
def assess(arena: Arena, effects: Effects, played: list[Played], references: list[Played]) -> Assessment:
    """Both are from `Arena.play`, or the `references` are its `baselines`."""
    plant, model = arena.plant, arena.plant.model
    matches = [Match(*it) for it in zip(played, references, arena.stretches, strict=True)]
    cold, warm = (paired_gain(it.ours.rewards, it.theirs.rewards, it.stretches, model) for it in matches)
    match, gain = (matches[0], cold) if is_episodic(plant.log) or cold.value <= warm.value else (matches[1], warm)
    distance, outside = arena.distance(match.ours), _outside_shares(plant, match.ours)
    # A network that misjudges the controller misjudges a policy by more, the further that is from the log.
    margin = gain.margin + arena.miss * (1 if model.is_linear else min(max(distance**0.5, 1), MAX_FACTOR))
    constraints, broken = _constraints(arena, played, slice(model.drawn), 1)
    fragile = model.margins and _constraints(arena, played, slice(model.drawn, None), 2)[1]
    low = gain.value - margin - max(_saving_by_unidentified(plant, effects, match), 0)
    figures: dict[str, Any] = {"gain": gain.value, "gain_interval": [low, gain.value + margin]}
    figures |= {"gain_error": gain.error, "gain_cold": cold.value, "gain_warm": warm.value}
    figures |= {"constraints": constraints, "outside_data": outside, "distance": distance}
    if model.roles.learns_ends:
        ours, theirs = (1 - float(it.reached[: model.drawn, :, -1].mean()) for it in match[:2])
        figures["ends"] = {"policy": ours, "baseline": theirs}
        if plant.ends_are_trips and _is_clearly_more(ours, theirs):
            broken = f"It ends {ours:.0%} of the episodes early, and the controller {theirs:.0%}."
    if warm.value + warm.margin < 0 < gain.value - margin:
        broken = broken or "It gains from an episode's start, but loses if it takes over from the controller."
    unidentified = why_not_identified(plant, effects) or _moves_unidentified(effects, match)
    doubt = _leaves_data(arena, outside, distance)
    if fragile and not doubt:
        doubt = f"If the plant's gain or delay is larger than it seems, i{fragile[1:-1]}; {TRIAL}."
    for it in matches if model.replays_disturbances else ():
        doubt = doubt or _fails_a_margin(arena, it)
    return Assessment(figures, match, unidentified, doubt, broken)


def _is_clearly_more(ours: float, theirs: float, factor: float = 1) -> bool:
    return ours - theirs > factor * max(MORE_POINTS, MORE_OFTEN * theirs)


def _constraints(arena: Arena, played: list[Played], members: slice, factor: int) -> tuple[dict[str, Any], str | None]:
    """Against the logged controller, in these `members`. `factor` multiplies the tolerance."""

    def shares(played: Played, stretches: Stretches) -> Tensor:
        is_broken, reached = played.by_member(played.trajectory.slack) < 0, played.reached[:, None]
        return (stretches.mean(is_broken * reached) / stretches.mean(reached))[members].mean(0)

    matches, found, reason = zip(played, arena.baselines, arena.stretches, strict=True), {}, None
    pairs = torch.stack([torch.stack([shares(one, it), shares(other, it)], -1) for one, other, it in matches], 1)
    for name, by_start in zip(arena.plant.objective.constraints, pairs.tolist(), strict=True):
        ours, theirs = max(by_start, key=lambda it: it[0] - it[1])
        if _is_clearly_more(ours, theirs, factor):
            reason = f"It breaks {name} in {ours:.1%} of the steps, against the controller's {theirs:.1%}."
        found[name] = {"broken": ours, "broken_by_baseline": theirs}
    return found, reason


def _outside_shares(plant: Plant, played: Played) -> dict[str, float]:
    """For each learned entry and each action, the share of the steps in which it is unlike any in the log."""
    model, slack = plant.model, OUTSIDE_MARGIN * (plant.model.high - plant.model.low)
    readings = model.standardize(played.trajectory.observations)[..., : model.outputs]
    parts = (
        (readings < model.low - slack) | (readings > model.high + slack),
        plant.spec.is_unseen(played.trajectory.actions),
    )
    outside, reached = played.by_member(torch.cat(parts, -1))[: model.drawn], played.reached[: model.drawn, None]
    names = [*(model.names[entry] for entry in model.roles.learned), *model.action_names]
    return dict(zip(names, ((outside * reached).sum((0, 2, 3)) / reached.sum()).tolist(), strict=True))


def _saving_by_unidentified(plant: Plant, effects: Effects, match: Match) -> float:
    """What the reward gains directly from actions whose effect is unknown. The world omits what that costs later."""
    ours, theirs, steps = match.ours.trajectory, match.theirs.trajectory, match.stretches.steps
    if all(effects.identified):
        return 0.0
    restored = ours.actions.where(torch.tensor(effects.identified, device=ours.actions.device), theirs.actions)
    moved, kept = (plant.score(ours.observations, it, steps, None, None)[0] for it in (ours.actions, restored))
    return float(match.stretches.mean(match.ours.by_member(moved - kept) * match.ours.reached).mean())


def _moves_unidentified(effects: Effects, match: Match) -> str | None:
    ours, theirs = (it.by_member(it.trajectory.actions)[0].flatten(1) for it in match[:2])
    is_moved = (ours - theirs).abs().mean(1) > theirs.std(1) / 2 + 2 * MIN_EFFECT
    rows = zip(is_moved.tolist(), effects.identified, effects.evidence, strict=True)
    return next((evidence for moved, identified, evidence in rows if moved and not identified), None)


def _leaves_data(arena: Arena, outside: dict[str, float], distance: float) -> str | None:
    plant, model = arena.plant, arena.plant.model
    if not arena.self_check["passed"]:
        found = "The world gives the controller {imagined_reward:.3g} a step, but it earned {logged_reward:.3g}"
        remedy = "a longer log, or further readings of what drives the plant, would settle it"
        return f"{found.format(**arena.self_check)}; {remedy}."
    weight = imitation_weight(arena.clone_error, float((plant.log.actions / plant.move_size).var(0).mean()))
    if not model.is_linear and weight * arena.clone_error * distance > MAX_DISTANCE:
        return f"Its actions are far from the controller's, where a network cannot be trusted; {TRIAL}."
    checked = outside if model.is_linear else model.action_names  # a network's members part ways by themselves
    if beyond := [name for name in checked if outside[name] > OUTSIDE_SHARE]:
        return f"It takes {format_names(beyond)} to values that the log does not show; {TRIAL}."
    if ignored := plant.objective.ignored:
        return f"The world cannot compute {format_names(ignored)}; make the columns that it reads observations."
    return None


def _fails_a_margin(arena: Arena, match: Match) -> str | None:
    """An oscillation or a drift to a limit, which show late in a stretch, or a loss, in any member."""
    model, late = arena.plant.model, match.stretches.steps // 2
    ours, theirs = (it.by_member(it.trajectory.actions)[..., late:] for it in match[:2])  # [E, A, S, T]
    swings, usual = (it.diff(dim=-1).square().mean((2, 3)).sqrt() for it in (ours, theirs))
    stuck, usually_stuck = ((it.mean(-1).abs() > 0.99).float().mean(-1) for it in (ours, theirs))
    gains = paired_gain(match.ours.rewards, match.theirs.rewards, match.stretches, model).by_member
    faults = {
        "oscillate": (swings > MAX_FACTOR * swings[: model.drawn].median(0).values.maximum(usual) + 1e-6).any(1),
        "drift to a limit": (stuck - usually_stuck > OUTSIDE_SHARE).any(1),
        "earn less than the controller": gains < -arena.min_gain,
    }
    for fault, members in faults.items():
        if members.any():
            where = "In one of the plants that fit the log"
            if (at := int(members.int().argmax()) - model.drawn) >= 0:
                where = "With {:g} times the fitted gain and a delay that is {} longer".format(*MARGINS[at])
            return f"{where}, it would {fault}; {TRIAL}."
    return None
