"""Marks the page of `rrl compare` when a policy on it has changed."""

import json
from contextlib import suppress
from pathlib import Path

from markupsafe import Markup

from rrl.core import UserError, write_text
from rrl.runs import RunFolder

# How each of the two files begins. One that begins differently is the user's own.
PREFIXES = {"comparison.html": '<!doctype html>\n<html lang="en"><head><meta', "comparison.json": '{\n  "policies"'}


def is_rrls(file: Path) -> bool:
    return file.read_bytes().startswith(PREFIXES[file.name].encode())


def mark_outdated(run: RunFolder) -> None:
    """Call before `run` trains on. It looks where the run's last verdict was written, and in the default places."""
    folders = {parent / "compare" for parent in (run.path, *run.path.parents[:2])}
    with suppress(UserError, TypeError, KeyError):
        folders.add(Path(run.read_result()["comparison"]["page"]).parent)
    for folder in folders:
        page, result = (folder / name for name in PREFIXES)
        with suppress(OSError, ValueError, LookupError, TypeError):
            report = json.loads(result.read_bytes())
            judged = {Path(entry["run"]) for entry in report["policies"]} - set(map(Path, report.get("outdated", ())))
            own = judged & {run.path, run.policy, run.best} or (judged if folder.parent == run.path else set())
            if own and is_rrls(page) and is_rrls(result):
                note = f"{run.path.name} was trained further after this page was made. Run rrl compare again."
                banner = Markup('<body>\n<div class="answer"><p><b>Outdated.</b> {}</p></div>').format(note)
                write_text(page, page.read_text(encoding="utf-8").replace("<body>", str(banner), 1))
                report["outdated"] = [*report.get("outdated", ()), *map(str, sorted(own))]
                report["recommended"] = None if report["recommended"] in report["outdated"] else report["recommended"]
                write_text(result, json.dumps(report, indent=2) + "\n")
