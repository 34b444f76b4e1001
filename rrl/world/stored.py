"""A fitted world, its folder, and `rrl.load_world`."""

import copy
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from rrl.core import as_damaged, load_tensors, save_tensors, write_text
from rrl.data import Episodes, Spec
from rrl.nn.stored_weights import require_weights_fit
from rrl.sim.log import Log
from rrl.sim.model import WorldModel
from rrl.sim.outcomes import OutcomeModel
from rrl.task.roles import Roles
from rrl.world.arx import ARX
from rrl.world.diagnostics import expected
from rrl.world.identify import Effects
from rrl.world.recurrent import Recurrent
from rrl.world.transfer import Transfer
from rrl.world.version_1 import ARXWithNetwork, upgraded

FORMAT, FORMAT_VERSION = "rrl world", 2
WEIGHTS, REPORT = "world.pt", "fit.json"
KINDS: dict[str, type[WorldModel]] = {kind.__name__: kind for kind in (ARX, Recurrent, Transfer, ARXWithNetwork)}


@dataclass(frozen=True)
class World:
    model: WorldModel
    outcomes: OutcomeModel | None
    effects: Effects
    report: dict[str, Any]
    task: dict[str, Any]  # the `env` keys that it was fitted with, the data's `sha256` and the simulator's `time_limit`
    key: str  # identifies its data and settings
    resting: list[float]  # the action within ±1 that is taken to have come before a history
    log: Log | None = field(default=None, repr=False)  # only format version 1 holds a copy

    @torch.no_grad()
    def predict(self, observations: ArrayLike, actions: ArrayLike, exogenous: ArrayLike | None = None) -> np.ndarray:
        """The H expected observations `[H, D]`, after P+1 past `observations` `[P+1, D]`, all in the user's units.

        `actions` `[P+H, A]` are the P past ones and the H future ones, which are kept within `env.limits`. `exogenous`
        `[H, E]` is the future of `env.exogenous` and then of `env.setpoints`, in their order; None holds the last
        values. An entry that the world leaves out, because it is hidden, is returned as the log's median.
        """
        model, spec, declared = self.model, self.model.spec, list(self.model.roles.declared)
        past, planned = (
            _matrix("observations", observations, model.names),
            _matrix("actions", actions, model.action_names),
        )
        past = np.where(np.isin(np.arange(len(model.names)), list(model.known)), past, 0)
        known, steps = len(past) - 1, len(planned) - len(past) + 1
        if known < 0 or steps < 1:
            raise ValueError(
                f"{len(past)} observations need {len(past)} or more actions, and there are {len(planned)}."
            )
        frames = np.concatenate([past, np.repeat(past[-1:], steps, 0)])
        if exogenous is not None:
            if len(future := _matrix("exogenous", exogenous, [model.names[it] for it in declared])) != steps:
                raise ValueError(f"exogenous needs a row for each of the {steps} future steps, and has {len(future)}.")
            frames[-steps:, declared] = future
        if not (np.isfinite(frames).all() and np.isfinite(planned).all()):
            raise ValueError("The observations, the actions and the exogenous inputs must be finite.")
        nothing = np.zeros(len(planned))
        log = Log.of(Episodes(frames, planned, nothing, nothing > 0, np.array([len(planned)]), np.array([True])), spec)
        if not spec.actuator:
            log.actions[0] = torch.tensor(self.resting)
        if spec.limits_rate:
            position = spec.actuator_position(log.observations[known], log.actions[known], torch.tensor(known > 0))
            for action in log.actions[known + 1 :]:
                position = action.clamp_(*spec.amounts.reach(*position)), None
        if isinstance(model, Recurrent):  # it reads the whole history
            (model := copy.copy(model)).warm_up = max(known, model.warm_up)
        return expected(model, log, torch.tensor([known]), steps)[0].double().numpy()

    def save(self, folder: Path) -> None:
        model, outcomes = self.model, self.outcomes and self.outcomes.state_dict()
        content = {"kind": type(model).__name__, "spec": model.spec.to_dict(), "roles": asdict(model.roles)}
        content |= {"sizes": model.sizes, "weights": model.state_dict(), "outcomes": outcomes}  # type: ignore[dict-item]
        content |= {"effects": self.effects._asdict()} | {
            it: getattr(self, it) for it in ("report", "task", "key", "resting")
        }
        write_text(folder / REPORT, json.dumps(self.report | {"format_version": FORMAT_VERSION}, indent=2) + "\n")
        save_tensors(folder / WEIGHTS, FORMAT, FORMAT_VERSION, content)  # last, since it marks the folder as complete


def _matrix(name: str, values: Any, columns: Sequence[str]) -> np.ndarray:
    """A data frame that has these `columns` is read by name."""
    values = values[list(columns)] if set(columns) <= set(getattr(values, "columns", ())) and columns else values
    array, width = np.asarray(values).astype(np.float64), len(columns)
    array = array[:, None] if array.ndim == width == 1 else array
    if array.ndim != 2 or array.shape[1] != width:
        raise ValueError(f"{name} must have shape [steps, {width}], not {list(array.shape)}.")
    return array


def world_file(path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser()
    return next((it for it in (given, given / "world" / WEIGHTS) if it.is_file()), given / WEIGHTS)


def load_world(path: str | os.PathLike[str]) -> World:
    """Load the folder that `rrl fit` wrote, or the world of a run of `algo=model_based`."""
    stored = load_tensors(file := world_file(path), FORMAT, FORMAT_VERSION)
    with as_damaged(file, FORMAT), torch.random.fork_rng(devices=[]):  # initialising weights draws random numbers
        stored = upgraded(stored) if stored["format_version"] == 1 else stored
        kind, spec, roles, outcomes = (
            KINDS[stored["kind"]],
            Spec.from_dict(stored["spec"]),
            Roles(**stored["roles"]),
            None,
        )
        require_weights_fit(lambda: kind(spec, roles, **stored["sizes"]), stored["weights"])
        (model := kind(spec, roles, **stored["sizes"]).requires_grad_(False)).load_state_dict(stored["weights"])
        if stored["outcomes"]:
            (outcomes := OutcomeModel(model).requires_grad_(False)).load_state_dict(stored["outcomes"])
        others = {name: stored[name] for name in ("report", "task", "key", "resting")}
        log = Log(**stored["log"]) if "log" in stored else None
        return World(model, outcomes, Effects(**stored["effects"]), log=log, **others)
