"""`rrl inspect`: summarises a data set, warns of faults in it, and tests whether memory helps."""

import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from rrl.commands.job import open_data, optional_simulator
from rrl.commands.survey.columns import survey_columns
from rrl.commands.survey.draft import describe_table, draft_task
from rrl.commands.survey.effects import describe_effects, survey_effects
from rrl.commands.survey.memory_span import measure_memory
from rrl.commands.survey.survey import draw_data, survey
from rrl.commands.survey.task_figures import describe_task, task_figures
from rrl.commands.sweep.plan import key_of
from rrl.config import Config
from rrl.config.arguments import Overrides, parse, parse_flags, pop_json, require_only, to_arguments
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.core import aligned_rows, collect_warnings, format_names, require, warn
from rrl.core.observations import map_parts
from rrl.data.prepare.infer_spec import infer_spec
from rrl.data.readers.in_memory import saved_data
from rrl.data.readers.tables.columns import UnknownColumns
from rrl.data.sources import absolute_name
from rrl.runtime import compute_context, pick_device
from rrl.training import Task

KEYS = ("env", "seed", "out", "json", "plugins")
DETERMINISTIC_ERROR = 0.2  # about the unexplained share of the actions' variance if one action in ten is random
MAX_WARNINGS, MAX_RANGES = 12, 40

OnSurvey = Callable[[dict[str, Any]], None] | None


def inspect(overrides: Overrides = (), *, data: Any = None) -> dict[str, Any]:
    """Survey `env.dataset`, or `data` as `rrl.train` takes it, and return what `rrl inspect json=true` prints."""
    arguments = to_arguments(overrides)
    if data is None:
        return json.loads(json.dumps(_report(arguments)[0]))
    require("env.dataset" not in map(key_of, arguments), "data= and env.dataset both name the data. Give one of them.")
    with tempfile.TemporaryDirectory() as folder, saved_data(data, Path(folder)) as path:
        text = json.dumps(_report([*arguments, f"env.dataset={path}"])[0])
    return json.loads(text.replace(json.dumps(str(path))[1:-1], "data"))  # the temporary file is gone


def main(arguments: Sequence[str]) -> None:
    show = partial(print, file=sys.stdout, flush=True)
    report, as_json = _report(arguments, lambda found: show(_survey_text(found), end="\n\n"))
    show(json.dumps(report) if as_json else describe_table(report) if "draft_task" in report else _memory_text(report))
    for warning in report["warnings"]:
        warn(warning)


def _report(arguments: Sequence[str], on_survey: OnSurvey = None) -> tuple[dict[str, Any], bool]:
    """Also returns whether `json=true` is among the arguments. If it is not, `on_survey` is called before the probe."""
    flags = parse_flags(arguments)
    require(not flags.cfg, "--cfg is for rrl train.")
    values = parse(flags.overrides)
    require_only(values, KEYS, "inspect")
    as_json, picture = pop_json(values), Path(values.pop("out", None) or "inspect.png").expanduser().absolute()
    require(picture.suffix.lower() == ".png", f"out names the picture, so it must end in .png, not {picture.name}.")
    config = check(Composer(flags.config_dir).compose(values))
    require(
        config.env.dataset, "Name the data: env.dataset=FILE, env=TASK.yaml, or a preset such as env=pendulum-mixed."
    )
    with redirect_stdout(sys.stderr), collect_warnings() as noted:  # simulators print banners
        report = _inspect(config, picture, None if as_json else on_survey)
    warnings = list(dict.fromkeys(noted))
    if len(warnings) > MAX_WARNINGS:  # keep both ends, since the first warnings are about single cells
        half = MAX_WARNINGS // 2
        warnings[half:-half] = [f"{len(warnings) - MAX_WARNINGS:,} more warnings like those are left out."]
    return report | {"warnings": warnings}, as_json


def _inspect(config: Config, picture: Path, on_survey: OnSurvey) -> dict[str, Any]:
    env = optional_simulator(config.env)
    try:
        dataset = open_data(config.env, env)
    except UnknownColumns:
        path = absolute_name(str(config.env.dataset))
        table = survey_columns(Path(path), config.env)
        return {"dataset": config.env.dataset, **table, "draft_task": draft_task(path, table)}
    spec = infer_spec(dataset, env, config.env)
    dataset = Task(spec, pick_device("cpu"), dataset).corrupted(config).dataset or dataset
    episodes = dataset.episodes
    if not dataset.has_rewards:
        warn("There is no reward column, so only algo=bc can learn. Set env.columns.reward=NAME or env.reward=FORMULA.")
    report = {
        "dataset": config.env.dataset,
        "episodes": len(episodes.lengths),
        "steps": len(episodes.rewards),
        "return_mean": float(episodes.whole_returns.mean()) if dataset.has_rewards else None,
        "state_shape": map_parts(list, spec.state_shape),
        "action_type": "discrete" if spec.discrete else "continuous",
        **survey(dataset, spec),
        **task_figures(dataset, spec),
        **survey_effects(config, dataset, spec),
        "columns": dataset.columns,
        "notes": dataset.notes,
    }
    if on_survey:
        on_survey(report)
    with compute_context(pick_device("cpu"), 1, config.seed):
        memory, span = measure_memory(episodes, spec)
    if "action" in memory and (unexplained := min(memory["action"])) < DETERMINISTIC_ERROR:
        found = f"the history explains {1 - unexplained:.0%} of the actions' variance"
        advice = "The logs say little about other actions, so expect a model-free algorithm only to match it."
        if any(effect["identified"] for effect in report["effects"].values()):
            advice += " algo=model_based may beat it."
        warn(f"The behaviour is nearly deterministic: {found}. {advice}")
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw_data(picture, dataset, report, span)
    answer: dict[str, Any] = {"memory_helps": span and span.steps > 0, "memory_steps": span and span.steps}
    answer |= {"memory_note": span and span.note}
    by_target = {name: errors._asdict() for name, errors in memory.items()}
    return report | answer | {"memory": by_target, "picture": str(picture)}


def _survey_text(report: dict[str, Any]) -> str:
    def span(stats: dict[str, float]) -> str:
        return "{min:.6g} to {max:.6g}, mean {mean:.6g}".format(**stats)

    ends = "{terminated:,} terminated, {truncated:,} truncated; {with_final_observation:,} have a final observation"
    counts = [f"{label} ({count / report['steps']:.0%})" for label, count in (report["action_counts"] or {}).items()]
    stats = {
        "data": str(report["dataset"]),
        "episodes": f"{report['episodes']:,}",
        "steps": f"{report['steps']:,}",
        "lengths": span(report["lengths"]),
        "returns": span(report["returns"]) if report["returns"] else "none",
        "ends": ends.format(**report["ends"]),
        "state_shape": str(report["state_shape"]),
        "actions": report["action_type"] + (f": {format_names(counts)}" if counts else ""),
    }
    columns = {role: format_names(names) for role, names in report["columns"].items() if names}
    ranges = {name: span(stats) for name, stats in list(report["ranges"].items())[:MAX_RANGES]}
    ranges_title = f"Ranges, the first {MAX_RANGES}" if len(report["ranges"]) > MAX_RANGES else "Ranges"
    tables = {"Columns": columns, ranges_title: ranges, **describe_task(report), **describe_effects(report)}
    sections = [aligned_rows(stats), *(f"{title}\n{aligned_rows(rows)}" for title, rows in tables.items() if rows)]
    if report["notes"]:
        sections.append("\n".join(["How it was read", *report["notes"]]))
    return "\n\n".join(sections)


def _memory_text(report: dict[str, Any]) -> str:
    verdict = {True: "yes", False: "no", None: "the data is too small or too constant to tell"}[report["memory_helps"]]
    error = "{without_history:.1%} of its variance is unexplained by the frame, and {with_history:.1%} by the history"
    memory = {name.replace("_", " "): error.format(**errors) for name, errors in report["memory"].items()}
    if steps := report["memory_steps"]:
        verdict += f", for {steps:,} step{'s' * (steps > 1)} back. model=auto chooses a memory for that"
    lines = [f"Does memory help here? {verdict.capitalize()}.", aligned_rows(memory), report["memory_note"]]
    found = "\n".join(filter(None, lines))
    return f"{found}\n\n{aligned_rows({'picture': report['picture']})}"
