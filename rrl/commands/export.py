"""`rrl export` and `rrl.export`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rrl.config.arguments import parse, require_only
from rrl.core import aligned_rows, atomic_write, install_line, require
from rrl.data import TableColumns
from rrl.deploy.policy import load_policy
from rrl.registry import load_plugins
from rrl.runs import RunFolder

KEYS = ("run", "out", "guard", "plugins")


def export(run: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, guard: bool | None = None) -> Path:
    """Write a run folder's policy, or a policy file, as an ONNX file, and return its path.

    By default a policy that learned from a table with no simulator is guarded.
    """
    return Path(_export(run, out, guard)["file"])


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    require_only(values, KEYS, "export")
    require(values.get("run"), "Name the run, or its policy file: run=FOLDER.")
    load_plugins(values.get("plugins"))
    print(aligned_rows(_export(values["run"], values.get("out"), values.get("guard"))))


def _export(run: str | os.PathLike[str], out: str | os.PathLike[str] | None, guard: bool | None) -> dict[str, str]:
    """Returns the rows that describe the new file."""
    require(isinstance(guard, bool | None), f"guard is true or false, not {guard!r}.")
    source = Path(run).expanduser().absolute()
    source = source / "policy.pt" if source.is_dir() else source
    path = Path(out or source.with_suffix(".onnx")).expanduser().absolute()
    require(path.suffix.lower() == ".onnx", f"out names the new file, so it must end in .onnx, unlike {path.name}.")
    policy, folder = load_policy(source), RunFolder(source.parent)
    installed = all(map(find_spec, ("onnx", "onnxruntime", "onnxscript")))
    require(installed, f"rrl export needs the onnx extra. Install it: {install_line('onnx')}")
    from rrl.deploy.onnx_file import check_against, is_guarded, to_onnx

    named = {role: list(dict.fromkeys(getattr(policy.spec.table, role))) for role in ("observation", "action", "mask")}
    by_role = {role: names for role, names in named.items() if names}
    by_role = by_role or (folder.data_columns() if folder.result.is_file() else {})  # older policies store no names
    columns = {f"{role}_columns": by_role[role] for role in named if role in by_role}
    if guard is None:
        has_simulator = folder.result.is_file() and folder.read_result().get("env_id")
        guard = "observation" in by_role and not has_simulator
        problem = f"{path} is guarded, and this export would not be"
        require(guard or not is_guarded(path), f"{problem}. Add guard=true, or guard=false to replace it all the same.")
    model = to_onnx(policy, columns | _about_table(policy.spec.table), guard)
    difference = check_against(policy, content := model.SerializeToString(), guard)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)

    rows = {"file": str(path)}
    for direction, ports in (("in", model.graph.input), ("out", model.graph.output)):
        for port in ports:
            axes = (str(axis.dim_value or "batch") for axis in port.type.tensor_type.shape.dim)
            is_wide = policy.spec.origin and port.name == "observation"
            rows[f"{direction} {port.name}"] = f"[{', '.join(axes)}]" + " in float64" * bool(is_wide)
    rows["guard"] = (
        "on: do not apply an action whose status is 2" if guard else "off: no input is checked. See guard=true"
    )
    rows |= {key.replace("_", " "): ", ".join(names) for key, names in columns.items()}
    for name, labels in _about_table(policy.spec.table).get("categories", {}).items():
        rows[f"categories of {name}"] = ", ".join(f"{code} is {label}" for code, label in enumerate(labels))
    return rows | {"checked": f"onnxruntime is within {difference:.1g} of the policy, on random episodes with resets"}


def _about_table(table: TableColumns) -> dict[str, Any]:
    """What a control loop must know to pass categories and missing readings."""
    categories = {table.observation[entry]: labels for entry, labels in table.categories.items()}
    categories |= {table.action[entry]: labels for entry, labels in table.action_categories.items()}
    about = {"categories": categories or None, "missing_hold": table.hold}
    return {key: value for key, value in about.items() if value is not None}
