"""Reads what a report needs of each run folder. A damaged one is reported as such, and stops nothing."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rrl.config import dotted
from rrl.core import first_line
from rrl.runs import RunFolder, data_return, final_figures

CURVES = {  # a page draws the first that its runs have
    "return_mean": "Return over training",
    "heldout_td_loss": "TD error on held-out steps",
    "heldout_action_error": "Action error on held-out steps",
}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class Run:
    name: str
    status: str  # as in result.json, or unreadable, or not started
    error: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    figures: dict[str, float] = field(default_factory=dict)  # those that are known
    scale: str | None = None  # of the normalised score
    curves: dict[str, dict[int, float]] = field(default_factory=dict)  # by figure and step
    trained: bool = False  # if not, the settings still have the nulls that the data would have filled

    @property
    def finished(self) -> bool:
        return self.status == "finished"


def find_runs(root: Path) -> list[Run]:
    """Folders of other tools may hold a result.json too, but not beside a config.yaml."""
    folders = (path.parent for path in root.rglob("result.json"))
    return [read_run(folder, root) for folder in sorted(folders) if RunFolder(folder).config.is_file()]


def read_run(path: Path, root: Path) -> Run:
    name, folder = path.name if path == root else path.relative_to(root).as_posix(), RunFolder(path)
    if not folder.result.exists():
        return Run(name, "not started")
    try:
        result = folder.read_result()
        settings = dotted(yaml.load(folder.config.read_bytes(), _LOADER) or {})
        data = result.get("dataset") or {}
        figures = {
            key: result.get(key) for key in ("steps", "return_mean", "return_std", "normalized_score", "seconds")
        }
        figures |= final_figures(result) | {"data_return": data_return(result)}
        return Run(
            name,
            str(result["status"]),
            result.get("error") and str(result["error"]),
            settings | ({"dataset.sha256": str(data["sha256"])[:12]} if data.get("sha256") else {}),
            {key: figure for key, figure in figures.items() if figure is not None and math.isfinite(figure)},
            (result.get("score_scale") or {}).get("name"),
            _curves(folder.metrics),
            trained="device" in result,
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        return Run(name, "unreadable", first_line(error))


def _curves(path: Path) -> dict[str, dict[int, float]]:
    """Most rows hold only losses, and are not parsed. The last line may be half written."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    rows = [json.loads(line) for line in lines if any(name in line for name in CURVES)]
    return {
        name: {int(row["step"]): row[name] for row in rows if math.isfinite(row.get(name, math.nan))} for name in CURVES
    }
