"""A fitted world, its folder, and `rrl.load_world`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from rrl.config import EnvConfig
from rrl.core import as_damaged, load_tensors, save_tensors, write_text
from rrl.data import Episodes, Spec
from rrl.nn.stored_weights import require_weights_fit
from rrl.world.diagnostics import expected
from rrl.world.layout import Layout
from rrl.world.log import Log
from rrl.world.model import WARM_UP, Architecture, Dynamics

FORMAT, FORMAT_VERSION = "rrl world", 1
WEIGHTS, REPORT = "world.pt", "fit.json"
KEPT_VALUES = 1 << 21  # of the log, from which `rrl:World-v0` takes its starts and its exogenous inputs


class World:
    def __init__(self, model: Dynamics, log: Log, report: dict[str, Any], reward: str | None, key: str) -> None:
        """`reward` is the formula that it was fitted with, and `key` identifies its data and settings."""
        self.model, self.log, self.report, self.reward, self.key = model, log, report, reward, key

    @property
    def task(self) -> EnvConfig:
        return EnvConfig(reward=self.reward)

    @torch.no_grad()
    def predict(self, observations: ArrayLike, actions: ArrayLike, exogenous: ArrayLike | None = None) -> np.ndarray:
        """The H expected observations `[H, D]`, after P+1 past `observations` `[P+1, D]`, all in the user's units.

        `actions` `[P+H, A]` are the P past ones and the H future ones, which are kept within `env.limits`. `exogenous`
        `[H, E]` is the future of `env.exogenous`, in its order; None holds the last values. An entry that the world
        leaves out, because it is hidden, is returned as the log's median.
        """
        layout, spec = self.model.layout, self.model.layout.spec
        past, planned = (
            _matrix("observations", observations, layout.names),
            _matrix("actions", actions, layout.action_names),
        )
        past = np.where(np.isin(np.arange(layout.size), list(layout.known)), past, 0)
        known, steps = len(past) - 1, len(planned) - len(past) + 1
        if known < 0 or steps < 1:
            raise ValueError(
                f"{len(past)} observations need {len(past)} or more actions, and there are {len(planned)}."
            )
        frames = np.concatenate([past, np.repeat(past[-1:], steps, 0)])
        if exogenous is not None:
            if len(future := _matrix("exogenous", exogenous, [layout.names[it] for it in layout.declared])) != steps:
                raise ValueError(f"exogenous needs a row for each of the {steps} future steps, and has {len(future)}.")
            frames[-steps:, list(layout.declared)] = future
        if not (np.isfinite(frames).all() and np.isfinite(planned).all()):
            raise ValueError("The observations, the actions and the exogenous inputs must be finite.")
        nothing = np.zeros(len(planned))
        log = Log.of(Episodes(frames, planned, nothing, nothing > 0, np.array([len(planned)]), np.array([True])), spec)
        if not spec.actuator:
            log.actions[0] = self.log.actions[0]  # as before each episode that the world was fitted on
        if spec.limits_rate:
            position = spec.actuator_position(log.observations[known], log.actions[known], torch.tensor(known > 0))
            for action in log.actions[known + 1 :]:
                position = action.clamp_(*spec.amounts.reach(*position)), None
        return expected(self.model, log, torch.tensor([known]), steps, warm_up=max(known, WARM_UP))[0].double().numpy()

    def save(self, folder: Path) -> None:
        layout = vars(self.model.layout)
        content = {name: layout[name] for name in Layout.__dataclass_fields__} | {"spec": layout["spec"].to_dict()}
        content = {
            "layout": content,
            "architecture": self.model.architecture._asdict(),
            "weights": self.model.state_dict(),
        }
        kept = self.log.head(KEPT_VALUES // (self.model.layout.size + self.model.row_size))
        content |= {"log": kept.to_dict(), "report": self.report, "reward": self.reward, "key": self.key}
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


def load_world(path: str | os.PathLike[str]) -> World:
    """Load the folder that `rrl fit` wrote, or the world of a run of `algo=model_based`."""
    given = Path(path).expanduser()
    file = next((it for it in (given, given / "world" / WEIGHTS) if it.is_file()), given / WEIGHTS)
    stored = load_tensors(file, FORMAT, FORMAT_VERSION)
    with as_damaged(file, FORMAT), torch.random.fork_rng(devices=[]):  # initialising weights draws random numbers
        layout = Layout(**stored["layout"] | {"spec": Spec.from_dict(stored["layout"]["spec"])})
        architecture, weights = Architecture(**stored["architecture"]), stored["weights"]
        require_weights_fit(lambda: Dynamics(layout, architecture), weights)
        model = Dynamics(layout, architecture).requires_grad_(False)
        model.load_state_dict(weights)
        return World(model, Log(**stored["log"]), stored["report"], stored["reward"], stored["key"])
