"""Fits a world to one part of a log, and tests it on the other. The log's excitation decides which kinds compete."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rrl.core import format_names
from rrl.sim.log import Log
from rrl.sim.model import WorldModel
from rrl.sim.outcomes import OutcomeModel
from rrl.sim.plant import Plant
from rrl.world.arx import fit_arx
from rrl.world.diagnostics import Errors, Responses, held_out_errors, outcome_inputs, step_responses
from rrl.world.identify import Effects, Identification
from rrl.world.recurrent import default_updates, fit_recurrent

EXACT = 0.05  # of the error of "no change": a linear model that is this good leaves nothing to hide
NETWORK_GAIN, REPORTED_STEPS = 0.1, 16  # a network must cut the linear model's error by this share
PREDICTABLE = 0.15  # an entry's error after one step, in standard deviations of a step


class Fit(NamedTuple):
    model: WorldModel
    outcomes: OutcomeModel | None
    effects: Effects
    responses: Responses
    report: dict[str, Any]


def fit_world(
    scales: WorldModel, log: Log, held_out: Log, needed: list[int], updates: int | None, checkpoint: Path, key: str
) -> Fit:
    """`needed` are the entries that the formulas read, and `updates` the length of a network's fit."""
    found, updates = Identification(scales, log), updates or default_updates(scales.spec, log)
    model, significant, errors, responses = _simplest_model(found, held_out, needed)
    if not model.replays_disturbances and not _is_exact(model, errors["linear"], needed):
        network = fit_recurrent(scales, log, updates, checkpoint, key)
        # Outside the log a network may promise anything for a noisy entry, so such an entry stays within its range.
        one_step = held_out_errors(network, held_out, 1).model[:, 0].mean(0).sqrt()
        network.margin.mul_(one_step < PREDICTABLE * errors["linear"].usual)
        errors["recurrent"] = held_out_errors(network, held_out)
        # Later errors alone would favour a model that reads the disturbances from the logged actions.
        if all(_is_clearly_better(errors["recurrent"], errors["linear"], steps) for steps in (1, 4)):
            # A network's response begins vaguely, so the delays stay the linear model's.
            model, responses = network, step_responses(network, log)._replace(delays=responses.delays)
            significant = _clear_effects(found, responses)
        else:
            model, significant = found.fit_transfer(needed)
            errors["linear"], responses = held_out_errors(model, held_out), step_responses(model, log)
    responses = responses._replace(clear=torch.as_tensor(significant, device=log.first.device))
    effects, outcomes = found.effects(significant)._replace(delay=responses.delay), None
    if model.is_linear and (scales.roles.learns_reward or scales.roles.learns_ends):
        (outcomes := OutcomeModel(model).to(log.first.device)).learn(model, log, max(1, updates // 2))
        outcomes.requires_grad_(False)
    if scales.roles.learns_reward or scales.roles.learns_ends:
        effects = effects._replace(
            read=outcome_inputs(Plant(model, log, None, outcomes), _guessed(found, model, effects))
        )
    return Fit(model, outcomes, effects, responses, _report(model, effects, errors, responses, found.wrapped))


def _guessed(found: Identification, model: WorldModel, effects: Effects) -> list[int]:
    """The undeclared entries that change within an episode, and whose answer to the actions the `model` lacks."""
    roles, frames, steps = model.roles, found.log.observations, found.log.steps()
    lacking = {*roles.exogenous, *(roles.learned if model.replays_disturbances else found.wrapped)}
    return [
        it
        for it in sorted(lacking - {*roles.declared, *effects.answering})
        if (frames[steps, it] != frames[steps + 1, it]).any()
    ]


def quick_effects(scales: WorldModel, log: Log, needed: list[int]) -> Effects:
    """With no network, so in seconds."""
    found = Identification(scales, log.part(judged=False))
    significant = _simplest_model(found, log.part(judged=True), needed)[1]
    return found.effects(significant)


def _simplest_model(
    found: Identification, held_out: Log, needed: list[int]
) -> tuple[WorldModel, np.ndarray, dict[str, Errors], Responses]:
    """A linear model, and `[A, Y]` its significant effects. If it is direct and inexact, a network may replace it."""
    if found.excitation.explored:
        errors = held_out_errors(direct := fit_arx(found.scales, found.log), held_out)
        # Under a PI controller, or where set points or manual moves serve, nothing but an exact fit is trusted.
        is_loop = found.excitation.feedback.integrates or found.excitation.instruments.size
        is_useless = errors.relative(1).mean() > 1 - NETWORK_GAIN
        if _is_exact(direct, errors, needed) or found.has_many_actions or not (is_loop or is_useless):
            responses = step_responses(direct, found.log)
            return direct, _clear_effects(found, responses), {"linear": errors}, responses
    model, significant = found.fit_transfer(needed)
    return model, significant, {"linear": held_out_errors(model, held_out)}, step_responses(model, found.log)


def _is_exact(model: WorldModel, errors: Errors, needed: list[int]) -> bool:
    """On the learned entries that the formulas read, or on all if the reward is learned."""
    columns = [at for at, entry in enumerate(model.roles.learned) if entry in needed and not model.roles.learns_reward]
    return bool(errors.relative(columns=columns).mean() < EXACT)


def _clear_effects(found: Identification, responses: Responses) -> np.ndarray:
    clear, standardized = responses.clear.cpu().numpy(), responses.mean / found.scales.std[: found.scales.outputs]
    if found.excitation.feedback.integrates:  # a gait's feedback has no sign to go by
        return found.plausible(clear, standardized.cpu().numpy())
    return clear & found.excitation.moved[:, None]


def _is_clearly_better(network: Errors, linear: Errors, within: int) -> bool:
    """By `NETWORK_GAIN`, and by two standard errors over the parts of the log."""
    gains = (theirs := linear.relative(within)) - network.relative(within)
    return bool(gains.mean() > max(NETWORK_GAIN * theirs.mean(), 2 * gains.std() / len(gains) ** 0.5))


def report_effects(model: WorldModel, effects: Effects) -> dict[str, Any]:
    rows = zip(model.action_names, effects.identified, effects.evidence, strict=True)
    return {name: {"identified": identified, "evidence": evidence} for name, identified, evidence in rows}


def _report(
    model: WorldModel, effects: Effects, errors: dict[str, Errors], responses: Responses, wrapped: list[int]
) -> dict[str, Any]:
    kind, roles, limits = "linear" if model.is_linear else "recurrent", model.roles, model.spec.amounts
    columns, own = [model.names[entry] for entry in roles.learned], errors[kind]
    error, no_change = own.model.mean(0).sqrt(), own.no_change.mean(0).sqrt()
    uncertainty = (own.model.std(0).nan_to_num() / len(own.model) ** 0.5) / (2 * error).clamp(min=1e-30)
    table = torch.stack([error, uncertainty, no_change], -1).transpose(0, 1).tolist()
    by_column = {
        name: {str(steps): dict(zip(("error", "standard_error", "no_change"), it, strict=True)) for steps, it in pairs}
        for name, pairs in zip(columns, (zip(own.horizons, rows, strict=True) for rows in table), strict=True)
    }
    by_action = {}
    for entry, action in enumerate(model.action_names):
        answers = {
            name: {"delay": int(responses.delays[entry, at]), "change": responses.mean[entry, :, at].tolist()}
            for at, name in enumerate(columns)
            if responses.clear[entry, at]
        }
        size = float(responses.size[entry]) * (limits.high[entry] - limits.low[entry]) / 2
        by_action[action] = {"step": float(f"{size:.6g}"), "columns": answers}
    warnings = [text for text, identified in zip(effects.evidence, effects.identified, strict=True) if not identified]
    if wrapped:
        problem = f"{format_names([model.names[entry] for entry in wrapped])} wraps around, as an angle does"
        warnings.append(f"{problem}, and the world does not. Log its sine and cosine instead.")
    if held := [model.names[entry] for entry in roles.exogenous if entry not in roles.declared]:
        problem = f"The world replays {format_names(held)}, since each is a category or rarely changes"
        warnings.append(f"{problem}. If no action affects it, add it to env.setpoints or env.exogenous.")
    return {
        "kind": kind,
        "method": "instruments" if model.replays_disturbances else "direct",
        "lags": model.lags,
        "delay": effects.delay,
        "effects": report_effects(model, effects),
        "unclear_actions": [name for name, it in zip(model.action_names, effects.identified, strict=True) if not it],
        "relative_errors": {name: float(it.relative(REPORTED_STEPS).mean()) for name, it in errors.items()},
        "errors": by_column,
        "step_responses": by_action,
        "exogenous": [model.names[entry] for entry in roles.replayed],
        "reward": "learned" if roles.learns_reward else None,
        "warnings": warnings,
    }
