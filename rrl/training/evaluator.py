"""`Evaluator`, which is all that the loop knows of how a policy is evaluated. `rrl.evaluation` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

from rrl.config import Config
from rrl.data import Spec
from rrl.deploy.policy import Policy
from rrl.training.task import Task


class Evaluator(ABC):
    key: ClassVar[str]  # the name under which a checkpoint keeps the last outcome
    enabled = True

    @abstractmethod
    def evaluate(self, policy: Policy) -> Any:
        """The outcome, as plain Python values. It must not change training's random numbers."""

    def metrics(self, outcome: Any) -> dict[str, float]:
        """What an outcome adds to a row of metrics.jsonl."""
        return {}

    def progress_bar(self, outcome: Any) -> Mapping[str, float | None]:
        return self.metrics(outcome)

    def result(self, outcome: Any) -> dict[str, Any]:
        """What an outcome adds to result.json."""
        return {self.key: outcome}

    def score(self, outcome: Any) -> float | None:
        """The figure by which best.pt is chosen, if this evaluator has one."""
        return None

    def is_current(self, outcome: Any) -> bool:
        """False if an outcome from a checkpoint was made with settings that have since changed."""
        return True

    @staticmethod
    def summary(result: dict[str, Any], spec: Spec) -> dict[str, str]:
        """Rows for the text that ends a run, from its result.json."""
        return {}


class Method(Evaluator):
    """Besides what the loop needs, it serves `rrl eval` and gives a search its objective."""

    title: ClassVar[str]
    eval_keys: ClassVar[tuple[str, ...]]  # the keys that `rrl eval` takes with this method
    uses_data: ClassVar[bool]  # whether it evaluates on logged data, which needs rewards, or in a simulator
    periodic: ClassVar[bool]  # whether it is cheap enough to run during training, or runs once at the end

    def __init__(self, config: Config, task: Task, stack: ExitStack) -> None:
        """Whatever must be closed afterwards goes on `stack`."""
        self.config, self.task = config, task

    @abstractmethod
    def report(self, policy: Policy) -> dict[str, Any]:
        """What `rrl eval json=true` prints."""

    @staticmethod
    @abstractmethod
    def describe(report: dict[str, Any]) -> dict[str, str]:
        """The same report as rows of text."""

    @staticmethod
    @abstractmethod
    def objective(result: dict[str, Any]) -> float | None:
        """What a search maximises, from a run's result.json."""

    @staticmethod
    @abstractmethod
    def require_searchable(config: Config, swept: Collection[str]) -> None:
        """Raise `UserError` if the objective is missing, or cannot be compared across values of the `swept` keys."""
