"""Reads what a report needs from each run folder. A damaged folder is listed as unreadable, and is not an error."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rrl.config import dotted
from rrl.config.schema import ADDED_DEFAULTS
from rrl.core import first_line, require
from rrl.runs import RunFolder, data_return, final_metrics

CURVES = {  # the page draws the first of these that the runs logged
    "return_mean": "Return over training",
    "heldout_td_loss": "TD error on held-out steps",
    "heldout_action_error": "Action error on held-out steps",
}
FINAL_METRICS: tuple[str, ...] = (
    "steps",
    "return_mean",
    "return_std",
    "normalized_score",
    "step_reward",
    "data_step_reward",
    "seconds",
)
FINAL_METRICS += ("success_rate",)
MAX_BYTES, MAX_DEPTH = 1 << 20, 50
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Run:
    name: str
    status: str  # as in result.json, or unreadable, or not started
    error: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    metrics: dict[str, float] = field(default_factory=dict)  # the final metrics that are present and finite
    scale: str | None = None  # of the normalised score
    curves: dict[str, dict[int, float]] = field(default_factory=dict)  # by metric, then by step
    trained: bool = False  # if not, the settings that are derived from the data are still null
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # of the metrics that are estimates
    warnings: list[str] = field(default_factory=list)  # of fitted Q evaluation
    verdict: str | None = None  # of `rrl compare`, with its reason
    reason: str | None = None
    changed: list[str] = field(default_factory=list)  # the keys that the user set, if the run recorded them
    rrl_code: str | None = None
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # of `rrl eval`

    @property
    def finished(self) -> bool:
        return self.status == "finished"


def find_runs(root: Path) -> list[Run]:
    """A run has a config.yaml beside its result.json, since other tools also write files called result.json."""
    folders = (path.parent for path in root.rglob("result.json"))
    runs = (read_run(folder, root) for folder in sorted(folders) if RunFolder(folder).config.is_file())
    return [it for run in runs for it in (run, *(_evaluated(run, one) for one in run.evaluations))]


def _evaluated(run: Run, evaluation: dict[str, Any]) -> Run:
    """A later evaluation stands beside the run's own, with its keys in place of the run's.

    Policies that were trained otherwise stay apart, and so do evaluations of one policy on other episodes.
    """
    keys = {"eval.seed" if key == "seed" else key: it for key, it in evaluation["keys"].items()}
    trained = {f"trained.{key}": run.settings.get(key) for key in keys if not key.startswith("eval.")}
    kept = {key: it for key, it in run.metrics.items() if key in ("steps", "data_return", "data_success_rate")}
    settings, metrics = run.settings | keys | trained | {"evaluation": "rrl eval"}, kept | evaluation["metrics"]
    changes = {"settings": settings, "metrics": metrics, "changed": [*run.changed, *keys]}
    about = {"scale": run.scale, "trained": True, "rrl_code": run.rrl_code}
    return Run(f"{run.name} (rrl eval)", run.status, **changes, **about)  # type: ignore[arg-type]


def read_run(path: Path, root: Path) -> Run:
    name, folder = path.name if path == root else path.relative_to(root).as_posix(), RunFolder(path)
    if not folder.result.exists():
        return Run(name, "not started")
    try:
        result = folder.read_result()
        settings, code = ADDED_DEFAULTS | dotted(_plain_yaml(folder.config) or {}), result.get("code") or {}
        settings |= {key: 0 for key in ADDED_DEFAULTS if key.startswith("env.corrupt.") and not settings[key]}
        settings |= {"code": code["plugins"]} if code.get("plugins") else {}
        if checksum := (result.get("dataset") or {}).get("sha256"):
            settings["dataset.sha256"] = str(checksum)[:12]
        metrics = {key: result.get(key) for key in FINAL_METRICS}
        metrics |= final_metrics(result) | {"data_return": data_return(result)}
        metrics["data_success_rate"] = (result.get("dataset") or {}).get("success_rate")
        finite = {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}
        status, cause = str(result["status"]), result.get("error") and str(result["error"])
        scale = (result.get("score_scale") or {}).get("name")
        run = Run(name, status, cause, settings, finite, scale, _curves(folder.metrics), trained="device" in result)
        run.rrl_code = code.get("rrl") and str(code["rrl"])
        for it in result.get("evaluations", ()):
            own = {key: float(it[key]) for key in FINAL_METRICS if it.get(key) is not None}
            run.evaluations.append({"keys": dotted(it["keys"]), "metrics": own})
        run.changed = [str(key) for key in result.get("changed_keys", ())]
        if fqe := result.get("fqe"):
            run.intervals["fqe_value"], run.warnings = _pair(fqe["value_interval"]), list(map(str, fqe["warnings"]))
        if found := result.get("comparison"):
            run.intervals["gain"] = _pair(found["gain_interval"])
            run.verdict, run.reason, run.metrics["gain_error"] = (
                str(found["verdict"]),
                str(found["reason"]),
                found["gain_error"],
            )
        return run
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, yaml.YAMLError) as error:
        return Run(name, "unreadable", first_line(error))


def _plain_yaml(path: Path) -> Any:
    """Quicker than reading it as a config. A run's file has no aliases, which can stand for billions of values."""
    require(path.is_file() and path.stat().st_size <= MAX_BYTES, f"{path.name} is not a run's config")
    text, depth = path.read_bytes(), 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        require(depth <= MAX_DEPTH and not isinstance(event, yaml.AliasEvent), f"{path.name} is not plain data")
    return yaml.load(text, _LOADER)


def _pair(interval: list[float]) -> tuple[float, float]:
    low, high = map(float, interval)
    return low, high


def _curves(path: Path) -> dict[str, dict[int, float]]:
    """Most rows hold only losses, and are not parsed. The last line may be half written."""
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []
    rows = [json.loads(line) for line in lines if any(name in line for name in CURVES)]
    finite = {name: [row for row in rows if math.isfinite(row.get(name, math.nan))] for name in CURVES}
    return {name: {int(row["step"]): row[name] for row in finite[name]} for name in CURVES}
