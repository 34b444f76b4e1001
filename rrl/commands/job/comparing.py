"""Finds the policies that `rrl compare` judges and their task, and gathers what its page shows."""

from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from rrl.commands.job.stored_run import stored_config
from rrl.commands.report.decision import Details, Stretch
from rrl.config import Config, dotted
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.config.env import LimitsConfig
from rrl.config.fields import as_list
from rrl.core import UserError, require
from rrl.evaluation.compare.judge import Judged, WorldJudge
from rrl.runs import RunFolder

MAX_POLICIES, MAX_PANELS = 1_000, 3
NOT_POLICIES = ("checkpoint.pt", "world.pt", "fit_checkpoint.pt")
# Runs that differ only in these have the same task.
OWN_KEYS: tuple[str, ...] = ("observe", "id", "kwargs", "num_envs", "vectorization", "light", "d4rl_scale")
OWN_KEYS += ("limits", "actuator", "exogenous", "setpoints")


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
        keys = "reward", "baseline", "constraints", "terminal_cost", "min_gain", "period_seconds"
        return all(getattr(own, key) == getattr(config.env, key) for key in keys)
    return False


def period_of(policy: Path) -> float | None:
    """For a policy from before format version 4, which does not store it."""
    with suppress(UserError):
        return stored_config(run, {}).env.period_seconds if (run := run_of(policy)) else None
    return None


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
    # The runs' names must not matter, so the task is the one that declares the most, with limits that allow them all.
    roles = [[as_list(getattr(it.env, key)) for key in ("actuator", "setpoints", "exogenous")] for it in configs]
    fullest = max(zip(roles, configs, strict=True), key=lambda it: ([*map(len, it[0])], repr(it[1].env)))[1]
    return fullest.with_values({"env.limits": _widest([config.env.limits for config in configs])})


def _widest(limits: list[LimitsConfig]) -> LimitsConfig:
    """A bound that a run leaves to the data narrows nothing. A rate that it leaves out is no limit."""
    found = {}
    for key, widest in (("low", np.fmin), ("high", np.fmax), ("rate", np.maximum)):
        value = reduce(widest, (np.array(getattr(it, key), float) for it in limits))
        found[key] = np.where(np.isnan(value), None, value).tolist()  # type: ignore[call-overload]
    return LimitsConfig(**found)


def page_details(judge: WorldJudge | None, judged: Judged) -> Details:
    if not (judge and (found := judged.assessment)):
        return Details()
    plant, pair, drawn = judge.arena.plant, found.match[:2], judge.arena.plant.model.drawn
    model, means = plant.model, []
    for played in pair:
        frames, actions = played.trajectory.observations, plant.in_user_units(played.trajectory.actions)
        terms = plant.objective.reward_terms(frames, actions, found.match.stretches.steps).items()
        means.append(
            {
                text: float(found.match.stretches.mean(played.by_member(it) * played.reached)[:drawn].mean())
                for text, it in terms
            }
        )
    read = plant.objective.entries
    shown = sorted(model.roles.learned, key=lambda entry: entry not in read)[:MAX_PANELS]
    shown += [entry for entry in read if entry in model.roles.replayed][:1]
    gains = (pair[0].rewards - pair[1].rewards)[:drawn].mean((0, 2))
    order, stretches = gains.argsort().tolist(), []
    for title, at in (("A typical stretch", order[len(order) // 2]), ("Its worst stretch", order[0])):
        seen = [it.by_member(it.trajectory.observations)[0, :, at].cpu().numpy() for it in pair]
        applied = [it.by_member(plant.in_user_units(it.trajectory.actions))[0, :, at].cpu().numpy() for it in pair]
        series = {model.names[entry]: (seen[0][entry], seen[1][entry]) for entry in shown}
        series |= {
            it: (applied[0][entry], applied[1][entry]) for entry, it in enumerate(model.action_names[:MAX_PANELS])
        }
        stretches.append(Stretch(title, float(gains[at]), series))
    return Details([(text, means[0][text], means[1][text]) for text in means[0]], stretches)
