"""What a person reads at the start and the end of a run."""

import math
from typing import Any

from rrl.app.schema import Config
from rrl.errors import pasteable, say, warn
from rrl.runtime.record import Task
from rrl.runtime.run_folder import RunFolder
from rrl.types import DiscreteActions, Spec

FAR_BELOW = 0.2  # of the size of the data's return


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {text}" for name, text in rows.items())


def announce(config: Config, task: Task, folder: RunFolder) -> None:
    data, spec, actions = task.dataset, task.spec, task.spec.actions
    hidden = f", entries {list(spec.observe)} of {list(spec.observation_shape)}" if spec.observe else ""
    if isinstance(actions, DiscreteActions):
        acting = f"discrete, {actions.size} labels"
    else:
        acting = f"continuous, shape {list(actions.shape)}, within {min(actions.low):.4g} to {max(actions.high):.4g}"
    counts = f"{data['episodes']:,} episodes, {data['steps']:,} steps, mean return {data['return_mean']:.2f}"
    rows = {
        "data": f"{data['id']}: {counts}",
        "state_shape": f"{list(spec.state_shape)}{hidden}",
        "actions": acting,
        "learner": f"{config.algo.name} with {config.model.name}, on {task.replay.frames.device}",
        "run": str(folder.path),
    }
    say(table(rows))


def return_rows(result: dict[str, Any]) -> dict[str, str]:
    """The policy's return beside the data's, and the score with its scale."""
    rows = {"policy return": "not evaluated", "data return": f"{result['dataset']['return_mean']:.2f}"}
    if result["return_mean"] is not None:
        played = f"{result['episodes']} episodes of {result['env_id']}"
        rows["policy return"] = f"{result['return_mean']:.2f} ± {result['return_std']:.2f} over {played}"
    if result["normalized_score"] is not None:
        scale = result["score_scale"]
        rows["normalised score"] = (
            f"{result['normalized_score']:.1f} on {scale['name']} (0 is {scale['low']:g}, 100 is {scale['high']:g})"
        )
    return rows


def conclude(config: Config, spec: Spec, result: dict[str, Any], folder: RunFolder) -> None:
    evaluated = result["return_mean"] is not None
    if evaluated and far_below(result):
        warn(
            f"The policy's return, {result['return_mean']:.5g}, is far below the data's, "
            f"{result['dataset']['return_mean']:.5g}. Try:\n"
            + "\n".join(f"  - {remedy}" for remedy in _remedies(config, spec, result, folder))
        )
    rows = return_rows(result) | {"policy": str(folder.policy), "curves": str(folder.curves)}
    if evaluated:
        rows["next"] = f"rrl eval {folder.argument} eval.episodes=100"
    else:
        rows["next"] = f"rrl resume {folder.argument} train.steps={2 * result['steps']}"
    print(table(rows))


def far_below(result: dict[str, Any]) -> bool:
    """By a fifth of the data's return, and by more than the luck of a few episodes explains."""
    data = result["dataset"]["return_mean"]
    noise = 2 * result["return_std"] / math.sqrt(result["episodes"])
    return bool(data - result["return_mean"] > max(FAR_BELOW * abs(data), noise))


def _remedies(config: Config, spec: Spec, result: dict[str, Any], folder: RunFolder) -> list[str]:
    remedies = ["memory, if part of the state is hidden: model=lstm"] if config.model.name == "mlp" else []
    closer = pasteable("algo.penalty_weight", f"{5 * config.algo.penalty_weight or 1:g}")
    if not spec.discrete:
        closer += f" or algo.imitation={5 * config.algo.imitation or 0.4:g}"
    return [
        *remedies,
        f"more updates, if the return is still rising: rrl resume {folder.argument} train.steps={3 * result['steps']}",
        f"staying closer to the data: {closer}",
        "checking that env.id and env.kwargs give the system that the data came from",
    ]
