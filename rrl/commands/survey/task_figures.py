"""What a log says about its task: the baseline's reward, the constraints, and how much each action was varied."""

from typing import Any

import numpy as np

from rrl.data import Dataset, Spec

MAX_ACTIONS = 40


def task_figures(dataset: Dataset, spec: Spec) -> dict[str, Any]:
    episodes = dataset.episodes
    baseline = np.ones(len(episodes.rewards), dtype=bool) if dataset.baseline is None else dataset.baseline

    def mean_reward(steps: Any) -> float | None:
        return float(episodes.rewards[steps].mean(dtype=np.float64)) if dataset.has_rewards else None

    broken = dataset.broken.items()
    return {
        "reward_mean": mean_reward(slice(None)),
        "baseline": {"share": float(baseline.mean()), "reward_mean": mean_reward(baseline)},
        "constraints": {
            name: {"broken": float(it.mean()), "broken_by_baseline": float(it[baseline].mean())} for name, it in broken
        },
        "action_variation": {} if spec.discrete else _action_variation(dataset, spec),
        "missing": dataset.missing,
    }


def _action_variation(dataset: Dataset, spec: Spec) -> dict[str, dict[str, float]]:
    """For each amount: its standard deviation, its mean change in a step, and how often it moves or is at a bound."""
    episodes, actions, found = dataset.episodes, spec.amounts, {}
    inner = np.ones(len(episodes.actions), dtype=bool)
    inner[episodes.first_steps] = False
    names = dataset.table.action
    for entry, values in enumerate(episodes.actions.reshape(len(inner), -1).T[:MAX_ACTIONS]):
        name = names[entry] if names and names.count(names[entry]) == 1 else f"action[{entry}]"
        changes = np.abs(np.diff(values.astype(float), prepend=0))[inner] if inner.any() else np.zeros(1)
        found[name] = {
            "std": float(values.std(dtype=np.float64)),
            "mean_change": float(changes.mean()),
            "changed": float(np.mean(changes > 0)),
            "at_bounds": float(np.mean((values <= actions.low[entry]) | (values >= actions.high[entry]))),
        }
    return found


def describe_task(report: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Tables of text, by title."""
    rows, baseline = {}, report["baseline"]
    if report["reward_mean"] is not None:
        rows["mean reward"] = f"{report['reward_mean']:.4g} a step"
        if baseline["share"] < 1:
            rows["baseline"] = (
                f"{baseline['reward_mean']:.4g} a step, in charge of {baseline['share']:.1%} of the steps"
            )
    broken = "broken in {broken_by_baseline:.1%} of the baseline's steps, and in {broken:.1%} of all"
    varied = "standard deviation {std:.4g}, mean change {mean_change:.3g}; "
    varied += "changes in {changed:.0%} of the steps, and is at a bound in {at_bounds:.0%}"
    return {
        "Reward": rows,
        "Constraints": {name: broken.format(**shares) for name, shares in report["constraints"].items()},
        "How much each action was varied": {
            name: varied.format(**it) for name, it in report["action_variation"].items()
        },
        "Missing cells": {name: f"{count:,}" for name, count in report["missing"].items()},
    }
