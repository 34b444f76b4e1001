"""The summaries that are printed at the start and the end of a run."""

from typing import Any

from rrl.config import Config
from rrl.core import aligned_rows, format_names, print_note, shell_argument, warn
from rrl.core.observations import map_parts
from rrl.data import DiscreteActions, MultiDiscreteActions
from rrl.evaluation import METHODS
from rrl.evaluation.heldout import HeldOutEvaluator
from rrl.registry import ACTORS, ALGORITHMS, MEMORIES
from rrl.runs import RunFolder
from rrl.runtime import ranks
from rrl.training import Evaluator, Task

FAR_BELOW = 0.2  # as a fraction of the absolute value of the data's return
FIT_DISTANCE = 1.0  # two fits of the same logged actions differ by less than this
NO_LIMIT = 10  # a radius at which the constraint no longer binds


def print_start(config: Config, task: Task, holds_out: bool) -> None:
    data, spec, actions = task.data_summary, task.spec, task.spec.actions
    rows = {}
    if data:
        counts = f"{data['episodes']:,} episodes, {data['steps']:,} steps"
        rewards = "no rewards" if data["return_mean"] is None else f"mean return {data['return_mean']:.2f}"
        rows["data"] = f"{data['id']}: {counts}, {rewards}"
        rows |= {f"  {role}": format_names(names) for role, names in data.get("columns", {}).items() if names}
    if holds_out:
        rows["held out"] = f"about {config.eval.holdout:.0%} of the data, for validation; eval.holdout=0 trains on all"
    if config.is_online:
        steps = config.train.env_steps or config.online.env_steps_for(config.train.steps)
        rows["online"] = f"{steps:,} steps in {config.env.num_envs} of {config.env.id}"
    if config.train.init_from:
        rows["from"] = config.train.init_from
    rows["state_shape"] = str(map_parts(list, spec.state_shape))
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
    print_note(aligned_rows(rows | {"run": str(config.out)}))


def print_result(config: Config, task: Task, result: dict[str, Any]) -> None:
    folder, evaluated, steps = RunFolder(str(config.out)), result["return_mean"] is not None, result["steps"]
    if evaluated and task.data_return is not None and is_far_below_data(result):
        remedies = [
            *["memory, if part of the state is hidden: model=lstm"] * (not config.model.has_memory),
            f"more updates, if the return is still rising: rrl resume {folder.argument} train.steps={3 * steps}",
            config.algo.advice(task.info()),
            "checking that env.id and env.kwargs give the system that the data came from",
        ]
        returns = f"The policy's return, {result['return_mean']:.5g}, is far below the data's, {task.data_return:.5g}."
        warn("\n  - ".join([f"{returns} Try:", *remedies]))
    evaluators: list[type[Evaluator]] = [*METHODS.values(), HeldOutEvaluator]
    rows = {name: text for it in evaluators for name, text in it.summary(result, task.spec).items()}
    if found := result.get("trust_region"):
        rows["moved"] = describe_move(found)
    if found := result.get("improvement"):
        rows["improvement"] = _describe_improvement(found)
        if found.get("clone_is_worse"):
            rows["clone"] = _describe_poor_clone(found)
    rows |= {"policy": str(folder.policy), "curves": str(folder.curves)}
    if evaluated:
        rows["next"] = f"rrl eval {folder.argument} eval.episodes=100"
    elif task.dataset and task.dataset.has_rewards and not METHODS[config.eval.method].uses_data:
        rows["next"] = f"rrl compare {shell_argument('runs', folder.path)}"
    else:
        rows["next"] = f"rrl resume {folder.argument} train.steps={2 * steps}"
    if set(config.plugins) - {it for registry in (ALGORITHMS, MEMORIES, ACTORS) for it in registry.installed.values()}:
        rows["next"] += " " + shell_argument("plugins", f"[{','.join(config.plugins)}]")
    print(aligned_rows(rows))


def describe_move(found: dict[str, float]) -> str:
    moved = f"{found['distance']:.2f} standard deviations of the logged actions' noise"
    if found["radius"] < found["distance"] < FIT_DISTANCE:
        moved = "hardly at all from the data's clone"
    limit = f"the limit is {found['radius']:.2g}" if found["radius"] < NO_LIMIT else "there is no limit"
    gain = f"the log's best stretches gain {found['headroom']:.2f} standard deviations of the reward"
    noise = f"{found['unexplained']:.0%} of its actions' variance is noise"
    own = f", and algo.imitation multiplies the limit by {found['factor']:.2g}" * (found["factor"] != 1)
    return f"{moved}; {limit}, since {gain}, and {noise}{own}"


def _describe_improvement(found: dict[str, Any]) -> str:
    if found["kept_clone"]:
        return f"none, so the policy is the controller's clone. {found['reason']}"
    estimate = "{:.3g} a step over the controller's clone ({:.3g} to {:.3g})".format(
        found["gain"], *found["gain_interval"]
    )
    return f"{estimate}, in the world that trained it, which is optimistic. {found['reason'] or ''}".strip()


def _describe_poor_clone(found: dict[str, Any]) -> str:
    if "clone_gain" in found:
        return f"worse than the logged controller, by {-found['clone_gain']:.3g} a step in the world."
    share = min(found["clone_error"], 1)
    return f"may be worse than the logged controller, since it gets {share:.0%} of that one's movement wrong."


def is_far_below_data(result: dict[str, Any]) -> bool:
    """Whether the return is below the data's by more than `FAR_BELOW`, and by more than sampling error explains."""
    logged, two_standard_errors = result["dataset"]["return_mean"], 2 * result["return_std"] / result["episodes"] ** 0.5
    return bool(logged - result["return_mean"] > max(FAR_BELOW * abs(logged), two_standard_errors))
