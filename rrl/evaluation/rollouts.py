"""Evaluation by whole episodes in the simulator."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, ClassVar

import numpy as np
import torch
from tqdm import tqdm

from rrl.config import Config
from rrl.core import UserError
from rrl.data import Spec
from rrl.deploy.policy import Exploration, Policy
from rrl.envs import simulators
from rrl.runs import RunFolder, data_return
from rrl.runtime import check_stop, compute_context, ranks, seeded
from rrl.training import Method, Task
from rrl.training.play import episode_seeds
from rrl.training.play.player import Player, outcomes


class RolloutEvaluator(Method):
    key, title, uses_data, periodic = "returns", "Rollouts", False, True
    eval_keys: ClassVar[tuple[str, ...]] = (
        "video",
        "eval.episodes",
        "eval.num_envs",
        "env.vectorization",
        "env.reward",
    )
    eval_keys += ("eval.deterministic", "env.corrupt", "model.target_return")

    def __init__(self, config: Config, task: Task, stack: ExitStack) -> None:
        super().__init__(config, task, stack)
        count = min(config.eval.num_envs, config.eval.episodes) if task.env and ranks.is_leader() else 0
        self.envs, self.enabled = stack.enter_context(simulators(config.env, count, task.reward)), count > 0
        self.seeds = episode_seeds(config.seed, config.eval.episodes)
        self.by_step, self.steps = "time_limits" in (task.data_summary or {}), 0  # of the last evaluation
        self.success: dict[str, float] = {}  # likewise, if the simulator reports it

    def _play(self, policy: Policy, on_step: Callable[[int], object]) -> list[float]:
        player = Player(policy, self.envs, iter(self.seeds), False, self.task.corruption)
        played = outcomes(player, self.seeds, Exploration(sampled=not self.config.eval.deterministic), on_step)
        returns, lengths, successes = zip(*played, strict=True)
        self.steps, is_known = sum(lengths), any(it is not None for it in successes)
        self.success = {"success_rate": successes.count(True) / len(successes)} if is_known else {}
        return list(returns)

    def evaluate(self, policy: Policy) -> list[float]:
        with seeded(
            torch.device("cpu"), self.config.seed
        ):  # for sampled actions, and a simulator that draws from torch
            return self._play(policy, lambda _: check_stop())

    def metrics(self, outcome: list[float]) -> dict[str, float]:
        mean, scale = self.score(outcome), self.task.score_scale
        normalized = {"normalized_score": scale.score(mean)} if scale else {}
        return {"return_mean": mean, "return_std": float(np.std(outcome))} | normalized | self.success

    def progress_bar(self, outcome: list[float]) -> dict[str, float | None]:
        return {"return": self.score(outcome), "data": self.task.data_return}

    def result(self, outcome: list[float]) -> dict[str, Any]:
        found, data = (
            {"normalized_score": None, **self.metrics(outcome), "episodes": len(outcome)},
            self.task.data_summary,
        )
        if not (self.by_step and data and data["return_mean"] is not None):
            return found
        logged = data["return_mean"] * data["episodes"] / data["steps"]
        return found | {"step_reward": sum(outcome) / self.steps, "data_step_reward": logged}

    def score(self, outcome: list[float]) -> float:
        return float(np.mean(outcome))

    def is_current(self, outcome: list[float] | None) -> bool:
        return len(outcome or ()) == len(self.seeds) and not self.by_step and not self._reports_success()

    def _reports_success(self) -> bool:
        """A checkpoint holds the returns, and neither the lengths nor the successes."""
        folder = RunFolder(str(self.config.out))
        return bool(folder.status()) and "success_rate" in folder.read_result()

    def report(self, policy: Policy) -> dict[str, Any]:
        bar = tqdm(total=len(self.seeds), unit="episode", leave=False, disable=None)
        with compute_context(torch.device("cpu"), 1, self.config.seed), bar:
            returns = self._play(policy, bar.update)
        about = {"env_id": self.config.env.id, "dataset": self.task.data_summary, "returns": returns}
        return self.result(returns) | about | {"score_scale": self.task.score_scale and self.task.score_scale._asdict()}

    @staticmethod
    def describe(report: dict[str, Any]) -> dict[str, str]:
        rows = {"policy return": "not evaluated"}
        if (logged := data_return(report)) is not None:
            rows["data return"] = f"{logged:.2f}"
        if report["return_mean"] is not None:
            played = f"{report['episodes']} episodes of {report['env_id']}"
            rows["policy return"] = f"{report['return_mean']:.2f} ± {report['return_std']:.2f} over {played}"
        for title, source in (("success rate", report), ("data success rate", report.get("dataset") or {})):
            rows |= {title: f"{source['success_rate']:.1%}"} if "success_rate" in source else {}
        if "step_reward" in report:
            limits = "the logged episodes are cut off after {data:,.0f} steps, and the simulator's after {simulator:,}"
            rows["reward of a step"] = "{step_reward:.4g}, and {data_step_reward:.4g} in the data".format(**report)
            rows["data return"] = f"not comparable: {limits.format(**report['dataset']['time_limits'])}"
        if report["normalized_score"] is not None:
            scale = "{name} (0 is {low:g}, 100 is {high:g})".format(**report["score_scale"])
            rows["normalised score"] = f"{report['normalized_score']:.1f} on {scale}"
        return rows

    @staticmethod
    def summary(result: dict[str, Any], spec: Spec) -> dict[str, str]:
        return RolloutEvaluator.describe(result)

    @staticmethod
    def objective(result: dict[str, Any]) -> float | None:
        return result["return_mean"]

    @staticmethod
    def require_searchable(config: Config, swept: Collection[str]) -> None:
        if not (config.env.id and config.eval.episodes):
            raise UserError("A search needs a figure to maximise. Set env.id and eval.episodes, or eval.method=fqe.")
