"""Whether a log shows each action's effect, and which of its columns look like set points."""

import re
from typing import Any

import numpy as np
import torch

from rrl.commands.survey.draft import SETPOINT_WORDS
from rrl.config import Config
from rrl.core import format_names, normalize_name
from rrl.data import Dataset, Spec
from rrl.runtime import compute_context
from rrl.sim.log import Log, spread
from rrl.sim.model import WorldModel
from rrl.sim.plant import objective_for
from rrl.training import Task
from rrl.training.world_fit import logged, measured
from rrl.world.fit import quick_effects, report_effects
from rrl.world.roles import NoWorld

MAX_ENTRIES, SAMPLE = 300, 20_000  # with more entries, only `rrl fit` looks
MOSTLY_CONSTANT, FOLLOWS = 0.1, 0.5  # a set point changes in at most this share of the steps


def survey_effects(config: Config, dataset: Dataset, spec: Spec) -> dict[str, Any]:
    """Both entries are empty for data that no world can be fitted to."""
    task = Task(spec, torch.device("cpu"), dataset)
    try:
        if spec.size <= MAX_ENTRIES and not spec.discrete and not isinstance(spec.observation_shape, dict):
            with compute_context(task.device, 1, config.seed):
                model = measured(config, task, log := logged(task))
                needed = objective_for(config.env, spec, model.known).entries
                effects = report_effects(model, quick_effects(model, log, needed))
            return {"effects": effects, "suggested_setpoints": _likely_setpoints(model, log)}
    except NoWorld:
        pass
    return {"effects": {}, "suggested_setpoints": []}


def _likely_setpoints(model: WorldModel, log: Log) -> list[str]:
    """Those that are named like one, or that are mostly constant while a reading follows them in the same units."""
    steps, found = spread(log.steps(), SAMPLE), []
    now, later = (log.observations[it].double().numpy() for it in (steps, steps + 1))
    readings = now[:, list(model.roles.learned)]
    for entry in model.roles.exogenous:
        is_followed = np.square(readings - now[:, [entry]]).mean(0) < (1 + FOLLOWS) * readings.var(0)
        is_held = (now[:, entry] != later[:, entry]).mean() < MOSTLY_CONSTANT
        if (is_held and is_followed.any()) or re.search(SETPOINT_WORDS, normalize_name(model.names[entry])):
            found.append(model.names[entry])
    return found


def effect_rows(effects: dict[str, Any]) -> dict[str, str]:
    return {name: f"{'' if it['identified'] else 'not '}identified. {it['evidence']}" for name, it in effects.items()}


def describe_effects(report: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Tables of text, by title."""
    advice = "If they do not act on the plant, list them under env.setpoints, so that their changes show the effects."
    names = report["suggested_setpoints"]
    suggested = {format_names(names): advice} if names else {}
    return {"Each action's effect": effect_rows(report["effects"]), "Columns that look like set points": suggested}
