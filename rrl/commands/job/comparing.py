"""Finds the policies that `rrl compare` judges and their task, and gathers what its page shows."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rrl.commands.job.stored_run import stored_config
from rrl.commands.report.decision import Details, Stretch
from rrl.config import Config, dotted
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.core import UserError, require
from rrl.evaluation.compare.judge import Judged, WorldJudge
from rrl.runs import RunFolder

MAX_POLICIES, MAX_PANELS = 1_000, 3
NOT_POLICIES = ("checkpoint.pt", "world.pt", "fit_checkpoint.pt")
# Runs that differ only in these have the same task.
OWN_KEYS: tuple[str, ...] = ("observe", "id", "kwargs", "num_envs", "vectorization", "light", "d4rl_scale")
OWN_KEYS += ("limits", "actuator", "exogenous")


def find_policies(root: Path) -> list[Path]:
    """The run folders and policy files at or below `root`. Of a run, only its last policy counts."""
    require(root.exists(), f"{root} does not exist. runs takes a run folder, a policy file, or a folder of either.")
    if root.is_file() or all((root / name).is_file() for name in ("policy.pt", "config.yaml")):
        return [root]
    found: list[Path] = []
    for path in sorted(root.iterdir()):
        if (
            path.is_dir()
            and not (path.is_symlink() and not (path / "policy.pt").is_file())
            and not (path / "world.pt").exists()
        ):
            found += find_policies(path) if not path.name.startswith(".") else []
        elif path.suffix == ".pt" and path.name not in NOT_POLICIES and not path.name.startswith("."):
            found.append(path)
        require(
            len(found) <= MAX_POLICIES, f"{root} holds more than {MAX_POLICIES:,} policies. Compare fewer at a time."
        )
    return found


def run_of(policy: Path) -> RunFolder | None:
    folder = RunFolder(policy if policy.is_dir() else policy.parent)
    return folder if folder.config.is_file() and folder.result.is_file() else None


def has_objective_of(config: Config, run: RunFolder) -> bool:
    """A verdict under another reward, baseline or constraints is not the run's own."""
    with suppress(UserError):
        own = stored_config(run, {}).env
        return all(getattr(own, key) == getattr(config.env, key) for key in ("reward", "baseline", "constraints"))
    return False


def comparison_config(policies: list[Path], values: dict[str, Any]) -> Config:
    """The task is `env=` if that is given, and else the runs' own, with any `env.*` keys set in it."""
    runs = [run for run in map(run_of, policies) if run]
    settings = {"seed": 0, "device": "auto", "world.steps": None, "eval.updates": None} | values
    if "env" in values or not runs:
        config = check(Composer().compose(settings))
        require(config.env.dataset, "These policies come with no task. Name it: env=TASK.yaml or env.dataset=FILE.")
        return config.with_values({"train.burn_in": 8, "model.hidden_size": 64}, only_nulls=True)
    configs = [stored_config(run, settings) for run in runs]
    tasks = [
        {key: it for key, it in dotted(asdict(config.env)).items() if not key.startswith(OWN_KEYS)}
        for config in configs
    ]
    for run, task in zip(runs, tasks, strict=True):
        if "env.dataset" not in values:  # copies of one log may have different paths
            task["dataset"] = (run.read_result().get("dataset") or {}).get("sha256")
        if differing := [key for key in tasks[0].keys() | task.keys() if task.get(key) != tasks[0].get(key)]:
            problem = f"{runs[0].path} and {run.path} differ in env.{min(differing)}"
            raise UserError(f"{problem}. Name the task to judge them on: env=TASK.yaml.")
    require(
        configs[0].env.dataset, "These runs have no log to be judged on. Name one: env=TASK.yaml or env.dataset=FILE."
    )
    return max(configs, key=lambda it: (it.env.limits.given, bool(it.env.actuator), bool(it.env.exogenous)))


def page_details(judge: WorldJudge | None, judged: Judged) -> Details:
    if not (judge and judged.played and judged.baseline):
        return Details()
    pair, layout, steps = (judged.played, judged.baseline), judge.world.model.layout, judged.played.reached.shape[-1]
    by_term = [judge.objective.reward_terms(it.observations.flatten(0, 1), it.actions.flatten(0, 1)) for it in pair]
    means = [
        {text: float((term * it.reached.flatten(0, 1)).mean()) for text, term in own.items()}
        for own, it in zip(by_term, pair, strict=True)
    ]
    formula = judge.objective.reward_formula
    read = [it.entry.position for it in (formula.reads if formula else ()) if it.entry.array == "observation"]
    shown = sorted(layout.learned, key=lambda entry: entry not in read)[:MAX_PANELS]
    shown += [entry for entry in dict.fromkeys(read) if entry in layout.exogenous][:1]
    gains = (pair[0].rewards - pair[1].rewards).mean((0, 2))
    order, stretches = gains.argsort().tolist(), []
    for title, at in (("A typical stretch", order[len(order) // 2]), ("Its worst stretch", order[0])):
        seen, applied = (
            [getattr(it, part)[0, at, -steps:].cpu().numpy() for it in pair] for part in ("observations", "actions")
        )
        series = {layout.names[entry]: (seen[0][:, entry], seen[1][:, entry]) for entry in shown}
        series |= {
            name: (applied[0][:, entry], applied[1][:, entry])
            for entry, name in enumerate(layout.action_names[:MAX_PANELS])
        }
        stretches.append(Stretch(title, float(gains[at]), series))
    return Details([(text, means[0][text], means[1][text]) for text in means[0]], stretches)
