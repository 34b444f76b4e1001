"""Comparing with the baseline as an `eval.method`, in a world or else by fitted Q evaluation."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rrl.config import Config
from rrl.core import UserError, collect_warnings, print_note
from rrl.data import Spec
from rrl.data.prepare import require_data_fits
from rrl.deploy.policy import Policy
from rrl.evaluation.compare.judge import Judged, WorldJudge
from rrl.evaluation.compare.verdict import ENOUGH_STEPS, judge, lower_bound, too_short
from rrl.evaluation.fqe.evaluator import FQEEvaluator
from rrl.runtime import compute_context, default_threads
from rrl.sim.arena import MIN_GAIN
from rrl.training import Method, Task
from rrl.training.world_fit import require_same_period
from rrl.world.roles import NoWorld, choose_roles

FQE_OPTIMISM = 0.25  # the share of a gain that FQE's network may have made up, which its own interval omits


class Comparison:
    """Judges policies on one task. `world` is None if none can be fitted, and `why_no_world` then says why."""

    def __init__(self, folder: Path, config: Config, task: Task) -> None:
        assert task.dataset
        self.config, self.task, self.why_no_world = config, task, None
        try:
            choose_roles(task.dataset, replace(task.spec, observe=None), config.env)
        except NoWorld as error:
            self.why_no_world = error.problem
            print_note(f"No world can be fitted, so fitted Q evaluation judges. {self.why_no_world}.")
        self.world = None if self.why_no_world else WorldJudge(folder, config, task)

    @property
    def method(self) -> str:
        return "world" if self.world else "fqe"

    def judge(self, policy: Policy) -> Judged:
        return self.world.judge(policy) if self.world else Judged(self._by_fqe(policy))

    def _by_fqe(self, policy: Policy) -> dict[str, Any]:
        dataset = self.task.dataset
        assert dataset
        dataset = dataset.shaped_as(policy.spec.observation_shape).with_categories_of(policy.spec.table)
        require_data_fits(policy.spec, dataset)
        require_same_period("The policy", policy.spec.table.period, dataset.table.period)
        with collect_warnings():  # they become the reason
            found = FQEEvaluator(
                self.config, replace(self.task, spec=policy.spec, dataset=dataset), ExitStack()
            ).report(policy)
        episodes, gamma = dataset.episodes, found["gamma"]
        length = float(episodes.lengths.mean()) if episodes.ends_terminated.all() else float("inf")
        steps = length if gamma == 1 else (1 - gamma**length) / (1 - gamma)  # that a value is summed over
        gain = (found["value"] - found["behavior_value"]) / steps
        margin = (found["value_interval"][1] - found["value"]) / steps
        doubt = None
        if len(episodes.rewards) < ENOUGH_STEPS:
            doubt = too_short(len(episodes.rewards))
        elif found["warnings"]:
            problem = found["warnings"][0].split(". ")[0].rstrip(".")
            doubt = f"{problem}; a longer log in which the actions vary more would settle it."
        elif dataset.broken:
            doubt = "Fitted Q evaluation cannot check constraints; a short trial under supervision would settle it."
        elif not (episodes.actions != episodes.actions[:1]).any():
            doubt = "The action never varies in the log, so its effect is unknown; log some other actions."
        logged = {name: float(it.mean()) for name, it in dataset.broken.items()}
        constraints = {name: {"broken": None, "broken_by_baseline": it, "logged": it} for name, it in logged.items()}
        reach, spread, least = (
            margin + FQE_OPTIMISM * abs(gain),
            float(episodes.rewards.std()),
            self.config.env.min_gain,
        )
        entry = {"gain": gain, "gain_interval": [gain - reach, gain + reach], "gain_error": margin / 2}
        entry |= judge(entry, MIN_GAIN * spread if least is None else least, spread, doubt) | {
            "constraints": constraints
        }
        return entry | {"reason": f"By fitted Q evaluation: {entry['reason'][0].lower()}{entry['reason'][1:]}"}


class CompareEvaluator(Method):
    key, title, uses_data, periodic = "comparison", "A comparison", True, False
    eval_keys = (*FQEEvaluator.eval_keys, "world.steps")

    def evaluate(self, policy: Policy) -> dict[str, Any]:
        config, task = self.config, self.task
        with compute_context(task.device, config.train.threads or default_threads(task.spec.size), 0):
            # Every job of a sweep gets the same judge, whatever its own seed.
            comparison = Comparison(Path(str(config.out), "compare"), config.with_values({"seed": 0}), task)
            return comparison.judge(policy).entry | {"method": comparison.method}

    def report(self, policy: Policy) -> dict[str, Any]:
        return self.evaluate(policy)

    @staticmethod
    def describe(report: dict[str, Any]) -> dict[str, str]:
        return {"verdict": f"{report['verdict']}. {report['reason']}"}

    @staticmethod
    def summary(result: dict[str, Any], spec: Spec) -> dict[str, str]:
        return CompareEvaluator.describe(result["comparison"]) if result.get("comparison") else {}

    @staticmethod
    def objective(result: dict[str, Any]) -> float | None:
        return lower_bound(result["comparison"]) if result.get("comparison") else None

    @staticmethod
    def require_searchable(config: Config, swept: Collection[str]) -> None:
        if changed := [key for key in swept if key.startswith(("env.reward", "env.baseline", "env.dataset"))]:
            raise UserError(f"A search by comparison must fix {changed[0]}: gains on different tasks do not compare.")
