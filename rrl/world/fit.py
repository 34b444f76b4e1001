"""Fits a world to a log. The simplest model that predicts held-out stretches about as well as any other is chosen."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rrl.config.sizes import count_by_size
from rrl.core import format_names
from rrl.runtime import check_stop
from rrl.world.diagnostics import (
    STEP_SHARE,
    Errors,
    Responses,
    held_out_errors,
    longest_horizon,
    rollout_steps,
    sensitivity,
    step_responses,
)
from rrl.world.layout import Layout
from rrl.world.linear import LeastSquares, candidate_lags
from rrl.world.log import Log, draw
from rrl.world.model import Architecture, Dynamics
from rrl.world.train_network import ROWS, STEPS, train_network

LINEAR_MEMBERS, NETWORK_MEMBERS = 8, 4
TEST_STARTS = 256
MORE_LAGS, DOUBLE_LAGS, NETWORK = 0.99, 0.9, 0.9  # a larger model must cut the held-out error to this share
EXACT = 0.01  # a linear model whose error is below this share of that of "no change" leaves nothing to a network
PREDICTABLE = 0.15  # an entry's error after one step, as a share of its usual change
LEADING_NETWORK = 1.5  # if the network's mean error is more than this many times the linear one's, it never leads
UNSTABLE, VARYING = 2.0, 0.2  # the `Sensitivity` from which a network is not trusted outside the log
MAX_EPOCHS = 100


class Fit(NamedTuple):
    model: Dynamics
    report: dict[str, Any]
    responses: Responses
    held_out: Tensor  # frames from which predictions were tested


def fit_world(layout: Layout, log: Log, updates: int | None, checkpoint: Path, key: str) -> Fit:
    """`updates` is the length of the network's fit. The caller seeds torch."""
    base, folds = Dynamics(layout, Architecture(1, 1)).to(log.first.device), log.folds(torch.initial_seed())
    base.measure(log)
    options = candidate_lags(base, log)
    squares = LeastSquares(base, log, folds, options[-1])
    starts = log.steps(min(options[-1] - 1, log.typical_length // 4), longest_horizon(log))
    tests = draw(starts, 2 * TEST_STARTS)
    lags, validated, errors = _choose_lags(squares, options, log, tests, folds)
    model = squares.ensemble(Architecture(lags, LINEAR_MEMBERS))
    delay = step_responses(model, log).delay
    reach, distrust, unstable = rollout_steps(delay), 0.0, False
    shares = {"linear": errors.relative_within(reach)}

    if errors.relative > EXACT or layout.learns_reward or layout.learns_ends:
        held_out = int(folds[tests[0]])
        own_tests = draw(starts[folds[starts] == held_out], TEST_STARTS)
        width = count_by_size(layout.spec.size, 64, 192, 192, step=32)
        most = count_by_size(layout.spec.size, 5_000, 10_000, 10_000, step=100)
        network = base.resized(Architecture(2, NETWORK_MEMBERS, width, recurrent=True))
        usual = min(most, max(200, MAX_EPOCHS * len(log.first) // (ROWS * STEPS)))
        train_network(network, log, folds != held_out, updates or usual, checkpoint, key)
        # Outside the log a network may promise anything for a noisy entry, so such an entry stays within its range.
        network.margin.mul_(held_out_errors(network, log, own_tests).model[0] < PREDICTABLE * errors.usual)
        ours, linear = (
            held_out_errors(network, log, own_tests),
            held_out_errors(validated, log, own_tests, folds[own_tests]),
        )
        shares = {"linear": linear.relative_within(reach), "recurrent": ours.relative_within(reach)}
        # A linear model may follow the controller's own rhythm for long, and still miss what an action does in a step.
        is_nonlinear = errors.relative > EXACT and bool(
            (ours.by_horizon(reach) < NETWORK * linear.by_horizon(reach)).any()
        )
        growth, variation = sensitivity(network, log, own_tests, reach)
        distrust, unstable = float(is_nonlinear), is_nonlinear and growth > UNSTABLE
        if is_nonlinear and shares["recurrent"] < LEADING_NETWORK * shares["linear"]:
            model, errors, tests = network, ours, own_tests
            distrust = 1.0 if unstable else min(1.0, variation / VARYING) ** 2
        elif layout.learns_reward or layout.learns_ends:
            model = squares.ensemble(network.architecture._replace(lags=lags, recurrent=False))
            model.network = network.network
    responses = step_responses(model.requires_grad_(False), log)
    about = {"delay": delay, "relative_errors": shares, "distrust": distrust, "unstable": unstable}
    return Fit(model, about | _report(model, errors, responses), responses, tests)


def _choose_lags(
    squares: LeastSquares, options: list[int], log: Log, tests: Tensor, folds: Tensor
) -> tuple[int, Dynamics, Errors]:
    best = None
    for lags in options:
        check_stop()
        model = squares.cross_validated(lags)
        errors = held_out_errors(model, log, tests, folds[tests])
        if not best or errors.relative < (DOUBLE_LAGS if lags > 48 else MORE_LAGS) * best[2].relative - EXACT / 100:
            best = lags, model, errors
    assert best
    return best


def _report(model: Dynamics, errors: Errors, responses: Responses) -> dict[str, Any]:
    layout, actions = model.layout, model.layout.spec.amounts
    columns, warnings = [layout.names[entry] for entry in layout.learned], []
    by_column = {
        name: {
            str(horizon): {"error": float(errors.model[at, column]), "no_change": float(errors.no_change[at, column])}
            for at, horizon in enumerate(errors.horizons)
        }
        for column, name in enumerate(columns)
    }
    by_action = {}
    for entry, action in enumerate(layout.action_names):
        found = {
            name: {"delay": int(responses.delays[entry, column]), "change": responses.mean[entry, :, column].tolist()}
            for column, name in enumerate(columns)
            if responses.clear[entry, column]
        }
        by_action[action] = {"step": STEP_SHARE * (actions.high[entry] - actions.low[entry]), "columns": found}
    if unclear := [action for action, found in by_action.items() if not found["columns"]]:
        problem = f"The log varies {format_names(unclear)} too little to show its effect, or it has none"
        warnings.append(f"{problem}. Log some steps in it, made by hand or by changing the set point.")
    if poor := [
        name
        for column, name in enumerate(columns)
        if (errors.model >= errors.no_change)[:, column].float().mean() > 0.5
    ]:
        warnings.append(
            f'The world predicts {format_names(poor)} no better than "no change". '
            "If no action affects it, add it to env.exogenous."
        )
    return {
        "kind": "recurrent" if model.architecture.recurrent else "linear",
        "lags": model.architecture.lags,
        "errors": by_column,
        "step_responses": by_action,
        "unclear_actions": unclear,
        "exogenous": [layout.names[entry] for entry in layout.exogenous],
        "reward": "learned" if layout.learns_reward else None,
        "warnings": warnings,
    }
