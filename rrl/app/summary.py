"""What a person reads at the start and the end of a run."""

import math
from typing import Any

from rrl import ranks
from rrl.actions import DiscreteActions, MultiDiscreteActions
from rrl.app.auto import imitation_for
from rrl.app.schema import Config
from rrl.data.tables.columns import listing
from rrl.errors import pasteable, say, warn
from rrl.observations import each
from rrl.runtime.record import Task
from rrl.runtime.run_folder import RunFolder
from rrl.types import Spec

FAR_BELOW = 0.2  # of the size of the data's return


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"{name:<{width}}  {text}" for name, text in rows.items())


def announce(config: Config, task: Task, folder: RunFolder) -> None:
    data, spec, actions = task.dataset, task.spec, task.spec.actions
    rows = {}
    if data:
        counts = f"{data['episodes']:,} episodes, {data['steps']:,} steps"
        rewards = "no rewards" if data["return_mean"] is None else f"mean return {data['return_mean']:.2f}"
        rows["data"] = f"{data['id']}: {counts}, {rewards}"
        rows |= {f"  {role}": listing(names) for role, names in data.get("columns", {}).items() if names}
    if task.heldout:
        rows["held out"] = (
            f"about {config.eval.holdout:.0%} of the data, to show errors on; eval.holdout=0 learns from all"
        )
    if task.collector:
        steps = config.train.env_steps or config.online.env_steps_for(config.train.steps)
        rows["online"] = f"{steps:,} steps in {config.env.num_envs} of {config.env.id}"
    if config.train.init_from:
        rows["from"] = config.train.init_from
    rows["state_shape"] = str(each(list, spec.state_shape))
    if spec.observe and isinstance(spec.observation_shape, tuple):
        rows["state_shape"] += f", entries {list(spec.observe)} of {list(spec.observation_shape)}"
    if spec.images:
        rows["images"] = ", ".join(f"{name} with channels {layout}".strip() for name, layout in spec.images.items())
    if isinstance(actions, DiscreteActions):
        rows["actions"] = f"discrete, {actions.size} labels"
    elif isinstance(actions, MultiDiscreteActions):
        rows["actions"] = f"discrete, {list(actions.counts)} labels"
    else:
        bounds = f"within {min(actions.low):.4g} to {max(actions.high):.4g}"
        rows["actions"] = f"continuous, shape {list(actions.shape)}, {bounds}"
    rows["learner"] = f"{config.algo.name} with {config.model.name}, on {task.device}"
    rows["learner"] += f", in {ranks.count()} ranks" * (ranks.count() > 1)
    say(table(rows | {"run": str(folder.path)}))


def return_rows(result: dict[str, Any]) -> dict[str, str]:
    """The policy's return beside the data's, and the score with its scale."""
    rows = {"policy return": "not evaluated"}
    if rewarded(result):
        rows["data return"] = f"{result['dataset']['return_mean']:.2f}"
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
    if evaluated and rewarded(result) and far_below(result):
        warn(
            f"The policy's return, {result['return_mean']:.5g}, is far below the data's, "
            f"{result['dataset']['return_mean']:.5g}. Try:\n"
            + "\n".join(f"  - {remedy}" for remedy in _remedies(config, spec, result, folder))
        )
    rows = return_rows(result)
    if errors := result["heldout"]:
        kind = "the share that differs" if spec.discrete else "mean square, within ±1"
        if "heldout_td_loss" in errors:
            rows["held-out TD error"] = f"{errors['heldout_td_loss']:.4g}"
        rows["held-out action error"] = f"{errors['heldout_action_error']:.4g} from the logged action ({kind})"
    if value := result["fqe"]:
        rows["estimated value"] = f"{value['value']:.4g}, where the behaviour's is {value['behavior_value']:.4g}"
    rows |= {"policy": str(folder.policy), "curves": str(folder.curves)}
    if evaluated:
        rows["next"] = f"rrl eval {folder.argument} eval.episodes=100"
    elif rewarded(result) and not result["fqe"]:
        rows["next"] = f"rrl eval {folder.argument} eval.method=fqe"
    else:
        rows["next"] = f"rrl resume {folder.argument} train.steps={2 * result['steps']}"
    print(table(rows))


def rewarded(result: dict[str, Any]) -> bool:
    return bool(result["dataset"]) and result["dataset"]["return_mean"] is not None


def far_below(result: dict[str, Any]) -> bool:
    """By a fifth of the data's return, and by more than the luck of a few episodes explains."""
    data = result["dataset"]["return_mean"]
    noise = 2 * result["return_std"] / math.sqrt(result["episodes"])
    return bool(data - result["return_mean"] > max(FAR_BELOW * abs(data), noise))


def _remedies(config: Config, spec: Spec, result: dict[str, Any], folder: RunFolder) -> list[str]:
    remedies = ["memory, if part of the state is hidden: model=lstm"] if config.model.name == "mlp" else []
    closer = "algo=cql"
    if config.algo.name == "cql":
        closer = pasteable("algo.penalty_weight", f"{5 * config.algo.penalty_weight or 1:g}")
        closer += "" if spec.discrete else f" or algo.imitation={5 * config.algo.imitation or imitation_for(spec):g}"
    elif config.algo.name == "td3_bc":
        closer = f"algo.imitation={5 * config.algo.imitation or imitation_for(spec):g}" + " algo.alpha=null" * bool(
            config.algo.alpha
        )
    elif config.algo.name == "iql":
        closer = f"algo.beta={config.algo.beta / 3:g}"
    other = "learning from the rewards too" if config.algo.name == "bc" else "staying closer to the data"
    return [
        *remedies,
        f"more updates, if the return is still rising: rrl resume {folder.argument} train.steps={3 * result['steps']}",
        f"{other}: {closer}",
        "checking that env.id and env.kwargs give the system that the data came from",
    ]
