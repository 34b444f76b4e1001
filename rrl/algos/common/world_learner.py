"""The base class of the learners that train in a world."""

from typing import Any

from rrl.algos.common.learner import ConfigType, Learner
from rrl.world.imagine import Imagination


class WorldLearner(Learner[ConfigType]):
    """The world is fitted after the learner is built, so whatever depends on it is not in `state_dict`."""

    def use_world(self, imagination: Imagination, report: dict[str, Any], traces: bool) -> None:
        """Called before the first update, and after a run is resumed. `report` is what `rrl fit` prints.

        `traces` says whether the updates may be `Traced`.
        """
        raise NotImplementedError

    def begin_update(self, step: int) -> None:
        """Called before update number `step`, counted from 1."""

    def review(self) -> dict[str, Any]:
        """Called before each evaluation. It may read tensors' values, and returns the result's `improvement`."""
        raise NotImplementedError

    def world_state(self) -> dict[str, Any]:
        """What a checkpoint must keep besides `state_dict`."""
        raise NotImplementedError

    def load_world_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError
