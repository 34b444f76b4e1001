"""The base class of the learners that train in a world."""

from typing import Any

from rrl.algos.common.learner import ConfigType, Learner
from rrl.config import EnvConfig
from rrl.sim.plant import Plant
from rrl.world.identify import Effects


class WorldLearner(Learner[ConfigType]):
    """The world is fitted after the learner is built, so whatever depends on it is not in `state_dict`."""

    clone_steps: int  # the first updates, which only clone

    def use_world(self, plant: Plant, effects: Effects, env: EnvConfig, traces: bool) -> None:
        """Called before the first update, and after a run is resumed. `traces` says whether updates may be `Traced`."""
        raise NotImplementedError

    def begin_update(self, step: int) -> None:
        """Called before update number `step`, counted from 1."""

    def review(self, step: int, is_last: bool) -> dict[str, Any]:
        """Called before each evaluation. It may read tensors' values, and returns the result's `improvement`."""
        raise NotImplementedError

    def withdraw(self) -> dict[str, Any] | None:
        """Called once the weights are no longer those that passed a review. It may return a new `improvement`."""
        return None

    def world_state(self) -> dict[str, Any]:
        """What a checkpoint must keep besides `state_dict`."""
        raise NotImplementedError

    def load_world_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError
