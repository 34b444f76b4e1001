"""Migrates a world of format version 1. It predicts as it did, but its effects do not count as identified."""

from typing import Any

from torch import Tensor

from rrl.data import Carry, Spec
from rrl.sim.log import Log
from rrl.sim.model import SCALES
from rrl.task.roles import Roles, entry_names
from rrl.world.arx import ARX
from rrl.world.direct import Prediction
from rrl.world.recurrent import Recurrent

UNCHECKED = "An earlier release fitted this world, and did not check whether feedback biased it. Fit it again."


class ARXWithNetwork(ARX):
    """A network beside the linear model predicts the reward and true ends."""

    def __init__(self, spec: Spec, roles: Roles, lags: int, members: int, width: int) -> None:
        super().__init__(spec, roles, lags, members)
        self.side = Recurrent(spec, roles, width, members)

    def observe(self, log: Log, frames: Tensor, member: Tensor) -> Carry:
        return self.side.observe(log, frames, member) | super().observe(log, frames, member)

    def predict(self, state: Carry, action: Tensor) -> Prediction:
        return Prediction(*super().predict(state, action)[:2], *self.side.predict(state, action)[2:])

    def advance(self, state: Carry, row: Tensor) -> Carry:
        return self.side.advance(state, row)


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    roles, sizes, weights = (dict(stored[name]) for name in ("layout", "architecture", "weights"))
    spec, is_recurrent = roles.pop("spec"), sizes.pop("recurrent")
    network = {name: it for name, it in weights.items() if name in SCALES or name.startswith("network.")}
    linear = {name: weights[name] for name in (*SCALES, "weight")} | {"noise_std": weights["noise"]}
    if is_recurrent:
        kind, weights, sizes = "Recurrent", network, {name: sizes[name] for name in ("width", "members")}
    elif sizes["width"]:
        kind, weights = "ARXWithNetwork", linear | {f"side.{name}": it for name, it in network.items()}
    else:
        kind, weights, sizes = "ARX", linear, {name: sizes[name] for name in ("lags", "members")}
    resting = stored["log"]["actions"][0].tolist()
    actions = entry_names(Spec.from_dict(spec).table.action, "action", len(resting))
    effects = {"identified": (False,) * len(actions), "evidence": (UNCHECKED,) * len(actions), "answering": ()}
    report = stored["report"] | {"effects": {name: {"identified": False, "evidence": UNCHECKED} for name in actions}}
    model = {"kind": kind, "spec": spec, "roles": roles, "sizes": sizes, "weights": weights, "outcomes": None}
    return (
        stored
        | model
        | {"effects": effects, "report": report, "task": {"reward": stored["reward"]}, "resting": resting}
    )
