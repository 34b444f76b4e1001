"""FQE as an `eval.method`: the settings of the fit, and how its result is shown."""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from rrl.config import Config, ModelConfig
from rrl.config.sizes import count_by_size
from rrl.core import UserError, collect_warnings, warn
from rrl.core.observations import map_parts
from rrl.data import Spec
from rrl.data.prepare import infer_frames
from rrl.deploy.policy import Policy
from rrl.evaluation.fqe.estimate import FitSettings, fitted_value
from rrl.nn.memory.mingru import MinGRUConfig, episode_timescale
from rrl.runtime import compute_context, default_threads
from rrl.training import Method

UPDATES, UPDATES_ON_LONG_EPISODES = 10_000, 1_500
ROWS, ROWS_OF_LONG_EPISODES, SHORT_EPISODE, SLICE = 32, 8, 32, 8


class FQEEvaluator(Method):
    key, title, uses_data, periodic = "fqe", "Fitted Q evaluation", True, False
    eval_keys: ClassVar[tuple[str, ...]] = (
        "eval.updates",
        "algo.gamma",
        "train.threads",
        "env.dataset",
        "env.columns",
        "env.ends",
    )
    eval_keys += ("env.reward", "env.baseline", "env.constraints", "env.missing", "env.period", "env.time_format")

    def evaluate(self, policy: Policy) -> dict[str, Any]:
        return self.report(policy)

    def report(self, policy: Policy) -> dict[str, Any]:
        config, task, spec = self.config, self.task, policy.spec
        assert task.dataset
        episodes = task.dataset.shaped_as(spec.observation_shape).episodes
        if spec.observe:  # what the policy does not see may still have affected the behaviour and the rewards
            example = map_parts(lambda part: np.asarray(part[0]), episodes.observations)
            spec = infer_frames(example, (task.env or task.dataset).observation_space, None, spec.actions, spec.table)
        settings = _fit_settings(config, spec, int(episodes.lengths.max()))
        if config.eval.updates:
            settings = settings._replace(updates=config.eval.updates, doublings=0)
        threads = config.train.threads or default_threads(spec.size)
        with compute_context(task.device, threads, config.seed), collect_warnings() as warnings:
            result = fitted_value(policy, episodes, task.dataset.baseline, spec, settings, task.device)
        for warning in warnings:
            warn(warning)
        return result | {"episodes": len(episodes.lengths), "warnings": warnings}

    @staticmethod
    def describe(report: dict[str, Any]) -> dict[str, str]:
        (low, high), episodes = report["value_interval"], report["episodes"]
        spread = report.get("starts") == "spread"
        start, parts = (
            ("a step of the log", "stretches") if spread else ("an episode's start", f"{episodes:,} episodes")
        )
        logged = "from its mean reward" if spread else "up to the time limits"
        return {
            "policy's value": f"{report['value']:.4g}, discounted by {report['gamma']:g} from {start}",
            "interval": f"{low:.4g} to {high:.4g}, for sampling error over {parts} and the fit's drift",
            "not in the interval": "errors of the network, actions that the logs lack, causes that were not logged",
            "behaviour's value": f"{report['behavior_value']:.4g}, or {report['logged_value']:.4g} {logged}",
        }

    @staticmethod
    def summary(result: dict[str, Any], spec: Spec) -> dict[str, str]:
        text = "{value:.4g} ({value_interval[0]:.4g} to {value_interval[1]:.4g})"
        text += ", where the behaviour's is {behavior_value:.4g}"
        return {"estimated value": text.format(**result["fqe"])} if result["fqe"] else {}

    @staticmethod
    def objective(result: dict[str, Any]) -> float | None:
        return (result.get("fqe") or {}).get("value")

    @staticmethod
    def require_searchable(config: Config, swept: Collection[str]) -> None:
        if "algo.gamma" in swept:
            raise UserError("A search by FQE must fix algo.gamma: values under different discounts do not compare.")
        if "env.reward" in swept:
            raise UserError("A search by FQE must fix env.reward: values of different rewards do not compare.")


def _fit_settings(config: Config, spec: Spec, longest: int) -> FitSettings:
    """The critic always has a memory, which reaches at least as far back as the policy's was trained to."""
    train, gamma = config.train, config.algo.gamma
    shared: dict[str, Any] = {"head_sizes": [128, 128], "previous_action": True}
    lstm = ModelConfig(name="lstm", hidden_size=count_by_size(spec.size, 64, 128, 128, step=16), **shared)
    if longest <= SHORT_EPISODE:
        return FitSettings(lstm, ROWS, None, 0, gamma, UPDATES)
    if train.slice_steps:
        return FitSettings(lstm, ROWS, SLICE, max(SLICE, train.burn_in + train.slice_steps - SLICE), gamma, UPDATES)
    timescale = episode_timescale(longest)
    mingru = MinGRUConfig(name="mingru", hidden_size=config.model.hidden_size, timescale=timescale, **shared)
    return FitSettings(mingru, ROWS_OF_LONG_EPISODES, None, 0, gamma, UPDATES_ON_LONG_EPISODES)
