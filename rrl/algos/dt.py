"""Decision Transformer (Chen et al. 2021): cloning, conditioned on the return to go. docs/bc.md gives the method."""

from dataclasses import dataclass
from typing import Any

from rrl.algos.bc import BC, BCConfig
from rrl.algos.common import register_algorithm
from rrl.config import Config, TaskInfo
from rrl.core import require

CONTEXT = 20  # steps, as in the paper


@dataclass(frozen=True, kw_only=True)
class DTConfig(BCConfig):
    needs_rewards, clones = True, False

    def auto(self, task: TaskInfo, config: Config) -> dict[str, Any]:
        require(not config.is_online, "algo=dt needs whole logged episodes, so it cannot learn online.")
        burn_in = max(CONTEXT - (config.train.slice_steps or CONTEXT), 0)
        return super().auto(task, config) | {"model.target_return": task.best_return, "train.burn_in": burn_in}

    def advice(self, task: TaskInfo) -> str:
        return "a return that more of the logged episodes reach: model.target_return"


class DT(BC):
    """The encoder reads the return to go and the time step, so the loss is that of cloning."""

    traceable = True


register_algorithm("dt", DTConfig, continuous=DT, discrete=DT)
