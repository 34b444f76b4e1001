"""`rrl compare` and `rrl.compare`: is each policy better than the logged controller?"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rrl.commands.job.comparing import (
    comparison_config,
    find_policies,
    has_objective_of,
    page_details,
    period_of,
    run_of,
)
from rrl.commands.job.stored_run import logs_of_run
from rrl.commands.report.decision import Details, render_decision
from rrl.commands.report.outdated import PREFIXES, is_rrls
from rrl.commands.report.text import printable
from rrl.config.arguments import Overrides, parse, pop_json, require_only, to_arguments
from rrl.core import UserError, aligned_rows, require, warn, write_text
from rrl.data.prepare.infer_spec import infer_spec
from rrl.deploy.policy import load_policy
from rrl.evaluation.compare.evaluator import Comparison
from rrl.registry import load_plugins
from rrl.runs import RunFolder
from rrl.runtime import compute_context, default_threads, pick_device
from rrl.training import Task
from rrl.training.world_fit import require_same_period

KEYS = ("runs", "env", "out", "json", "plugins", "seed", "device", "train.threads", "world.steps", "eval.updates")
FORMAT_VERSION, MAX_DRAWN = 2, 12


def compare(runs: str | os.PathLike[str] | Overrides, overrides: Overrides = ()) -> dict[str, Any]:
    """Do what `rrl compare` does, and return what `json=true` prints. `runs` may also stand among the settings."""
    if isinstance(runs, str | os.PathLike):
        return _compare(parse(to_arguments(overrides)) | {"runs": os.fspath(runs)})
    return _compare(parse([*to_arguments(runs), *to_arguments(overrides)]))


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    as_json = pop_json(values)
    report = _compare(values)
    print(json.dumps(report) if as_json else _text(report))


def _compare(values: dict[str, Any]) -> dict[str, Any]:
    require_only(values, KEYS, "compare")
    pop_json(values)
    require(values.get("runs"), "Name the policies: runs=FOLDER, which is a run, a folder of runs, or a policy file.")
    root = Path(values.pop("runs")).expanduser().absolute()
    require(paths := find_policies(root), f"There are no runs with a policy, and no policy files, in {root}.")
    out = RunFolder(values.pop("out", None) or (root if root.is_dir() else root.parent) / "compare")
    out.require_unused()
    page, result = (out.path / name for name in PREFIXES)
    for file in (page, result):
        require(not file.exists() or is_rrls(file), f"{file} exists, and is not rrl's. Choose another out.")
    load_plugins(values.get("plugins"))
    policies, skipped = {}, dict[str, str]()
    for path in paths:
        with _skipping(path, root, skipped):
            if (run := run_of(path)) and (status := run.read_result()["status"]) != "finished":
                warn(f"{run.path} is {status}, so its last saved policy is judged.")
            policies[path] = load_policy(path)
    require(paths := list(policies), f"No policy in {root} can be opened.")
    config = comparison_config(paths, values)
    device = pick_device(config.device)
    with redirect_stdout(sys.stderr):  # simulators print banners
        dataset, env = logs_of_run(config, values, "rrl compare", next(filter(None, map(run_of, paths)), None))
    task = Task(infer_spec(dataset, env, config.env), device, dataset, env).corrupted(config)

    entries, details = list[dict[str, Any]](), []
    with out.locked(), compute_context(device, config.train.threads or default_threads(task.spec.size), config.seed):
        comparison = Comparison(out.path, config, task)
        for path, policy in tqdm(policies.items(), desc="Comparing", unit="policy", leave=False, disable=None):
            with _skipping(path, root, skipped):
                require_same_period("The policy", policy.spec.table.period or period_of(path), dataset.table.period)
                judged = comparison.judge(policy)
                entries.append({"run": str(path)} | judged.entry)
                details.append(page_details(comparison.world, judged))
        require(paths := [Path(entry["run"]) for entry in entries], f"No policy in {root} fits the task.")
        world, better = comparison.world, [entry for entry in entries if entry["verdict"] == "better"]
        report = {
            "policies": entries,
            "recommended": max(better, key=lambda entry: entry["gain_interval"][0])["run"] if better else None,
            "skipped": skipped,
            "method": comparison.method,
            "why_no_world": comparison.why_no_world,
            "baseline_reward": world and world.arena.baseline_reward,
            "self_check": world and world.arena.self_check,
            "effects": world and world.world.report["effects"],
            "world": world and str(world.folder),
            "page": str(page),
        }
        drawn = sorted(entries, key=lambda entry: (entry["verdict"] != "better", -entry["gain_interval"][0]))[
            :MAX_DRAWN
        ]
        details = [it if entry in drawn else Details(it.terms) for entry, it in zip(entries, details, strict=True)]
        names = [path.name if path == root else path.relative_to(root).as_posix() for path in paths]
        write_text(page, render_decision(report, names, details, world.world.report if world else None))
        write_text(result, json.dumps(report | {"format_version": FORMAT_VERSION}, indent=2) + "\n")
    for path, entry in zip(paths, entries, strict=True):
        if (run := run_of(path)) and path in (run.path, run.policy) and has_objective_of(config, run):
            own = {key: value for key, value in entry.items() if key != "run"}
            run.add_to_result("comparison", own | {"method": comparison.method, "page": str(page)}, dataset.sha256)
    return report


@contextmanager
def _skipping(path: Path, root: Path, skipped: dict[str, str]) -> Iterator[None]:
    """One policy that cannot be judged does not stop the others."""
    try:
        yield
    except UserError as error:
        if path == root:
            raise
        skipped[str(path)] = str(error)
        warn(f"{path} is not judged. {error}")


def _text(report: dict[str, Any]) -> str:
    blocks = []
    for entry in report["policies"]:
        rows = {"policy": printable(entry["run"]), "verdict": entry["verdict"], "reason": entry["reason"]}
        rows["gain"] = "{:+.3g} a step, from {:+.3g} to {:+.3g}".format(entry["gain"], *entry["gain_interval"])
        for name, shares in entry["constraints"].items():
            ours = "an unknown share" if shares["broken"] is None else f"{shares['broken']:.1%}"
            theirs = "the controller in {broken_by_baseline:.1%} simulated, and {logged:.1%} logged".format(**shares)
            rows[f"  {name}"] = f"broken in {ours} of the simulated steps; by {theirs}"
        if ends := entry.get("ends"):
            rows["true ends"] = "in {policy:.0%} of the stretches, and the controller in {baseline:.0%}".format(**ends)
        blocks.append(aligned_rows(rows))
    method = (
        "a world, fitted on steps that no policy's own world saw"
        if report["method"] == "world"
        else "fitted Q evaluation"
    )
    last = {
        "judged by": method,
        "recommended": report["recommended"] or "none: keep the controller",
        "page": report["page"],
    }
    return "\n\n".join([*blocks, aligned_rows(last)])
