"""The files of a run. docs/runs.md describes each."""

import errno
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from rrl.core import UserError, load_tensors, require, require_version, save_tensors, shell_argument, write_text
from rrl.core.storage import PARTIAL, naming, open_to_append

MAX_RESULT_BYTES = 1 << 26
FOLDER_VERSION = 5  # of config.yaml, metrics.jsonl and result.json; it is stored in result.json
CHECKPOINT, CHECKPOINT_VERSION = "rrl checkpoint", 5
NOT_EVALUATED = {"episodes": 0} | dict.fromkeys(("return_mean", "return_std", "normalized_score", "heldout", "fqe"))


def data_return(result: dict[str, Any]) -> float | None:
    """None also if the logged episodes have another time limit than the simulator's, so that returns do not compare."""
    data = result.get("dataset") or {}
    return None if "time_limits" in data else data.get("return_mean")


def final_metrics(result: dict[str, Any]) -> dict[str, float]:
    """The metrics in a result.json that are measured once at the end, and so are not in metrics.jsonl."""
    fqe, comparison = result.get("fqe"), result.get("comparison")
    return ({"fqe_value": fqe["value"]} if fqe else {}) | ({"gain": comparison["gain"]} if comparison else {})


def upgraded_weights(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights, for a learner with these `own` ones.

    Version 4 renamed one buffer and added another, and version 5 dropped one.
    """
    old, new = "behavior_error", "behavior.error"
    added = {name: own[name] for name in own.keys() & {"entry_errors"}}
    kept = {name: value for name, value in stored.items() if name != "far_share" or name in own}
    return added | {new if name == old and new in own else name: value for name, value in kept.items()}


def _upgraded_result(result: dict[str, Any]) -> dict[str, Any]:
    """Before version 5, no verdict from a world was checked for the bias that feedback causes."""
    found = result.get("comparison")
    if isinstance(found, dict) and found.get("method") == "world" and "identified" not in found:
        reason = f"An earlier release called it {found.get('verdict')}, with no check for bias. Run rrl compare again."
        return result | {"comparison": found | {"verdict": "unknown", "reason": reason}}
    return result


@contextmanager
def _unless_read_only() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"
        self.policy = self.path / "policy.pt"
        self.best = self.path / "best.pt"
        self.checkpoint = self.path / "checkpoint.pt"
        self.curves = self.path / "curves.png"
        self.log = self.path / "output.log"  # the output of a sweep's job, when jobs run in parallel
        self.starting = self.path / ".starting"  # exists until the first save is complete
        self._lock: BaseFileLock | None = None

    @classmethod
    def fresh(cls, label: str) -> "RunFolder":
        return cls(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{secrets.token_hex(3)}"))

    @classmethod
    def existing(cls, path: str | None) -> "RunFolder":
        require(path, "Name the run: run=FOLDER.")
        folder = cls(str(path))
        if folder.config.is_file() and folder.checkpoint.is_file() and not folder.result.exists():
            return folder  # it was stopped during its first save
        require(
            not folder.never_saved, f"{folder.path} was stopped before its first save. Run its train command again."
        )
        problem = f"{folder.path} is not a run: it needs config.yaml and result.json."
        require(folder.config.is_file() and folder.result.is_file(), f"{problem} Name the folder that train printed.")
        result = folder.read_result()
        require("device" in result, f"{folder.path} is a job that failed before training: {result.get('error')}.")
        return folder

    @property
    def argument(self) -> str:
        """`run=...`, ready to paste into a shell."""
        return shell_argument("run", self.path)

    @property
    def never_saved(self) -> bool:
        return self.starting.exists() and not self.result.exists()

    def require_unused(self) -> None:
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        require(nearest.is_dir(), f"{nearest} is a file, so it cannot hold a run. Choose another out.")
        if self.never_saved:  # nothing was learned, so nothing is lost
            return
        advice = f"Choose another out, or continue it: rrl resume {self.argument}"
        require(not self.checkpoint.exists(), f"{self.path} already holds a run. {advice}")
        for file in (self.config, self.metrics, self.result, self.policy, self.best, self.curves):
            require(not file.exists(), f"{self.path} already holds a run's {file.name}. Choose another out.")

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Only one process may write a run. The operating system releases the lock if that process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = self._lock or FileLock(self.path / ".lock")  # one object, so that it can be nested
            held = self._lock.acquire(blocking=wait)
        except Timeout as error:
            raise UserError(f"{self.path} holds a run that is still training. Stop it, or wait.") from error
        with held:
            for leftover in self.path.glob(PARTIAL) if self._lock.lock_counter == 1 else ():  # of a killed process
                with suppress(OSError):
                    leftover.unlink()
            yield

    def write_result(self, result: dict[str, Any]) -> None:
        write_text(self.result, json.dumps(result | {"format_version": FOLDER_VERSION}, indent=2) + "\n")
        self.starting.unlink(missing_ok=True)

    def read_result(self) -> dict[str, Any]:
        require(
            self.result.is_file(), f"{self.path} has no result.json yet. Finish the run: rrl resume {self.argument}"
        )
        try:
            require(self.result.stat().st_size <= MAX_RESULT_BYTES, "too large")
            result = json.loads(self.result.read_bytes())
            version = int(result["format_version"])
            require(version > FOLDER_VERSION or isinstance(result["dataset"], dict | None), "not a result")
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise UserError(f"{self.result} is damaged, or is not rrl's. Copy the run again.") from error
        require_version(self.result, version, FOLDER_VERSION)
        return _upgraded_result(result)

    def add_to_result(self, key: str, value: Any, data_sha256: str | None = None) -> None:
        """Records a later evaluation of the last policy, unless the run is training or learned from other data."""
        with suppress(UserError), _unless_read_only(), self.locked():
            result = self.read_result()
            if data_sha256 in (None, (result.get("dataset") or {}).get("sha256", data_sha256)):
                write_text(self.result, json.dumps(result | {key: value}, indent=2) + "\n")

    def data_columns(self) -> dict[str, list[str]]:
        """The names of the data's columns by role, for a run on a table."""
        return (self.read_result()["dataset"] or {}).get("columns") or {}

    def status(self) -> str | None:
        """The status in result.json, or None if that file is missing or unreadable."""
        with suppress(OSError, UserError):
            return self.read_result().get("status")
        return None

    def mark_failed(self, cause: str, config: str) -> None:
        """Records the failure in result.json. It also works for a job that has written nothing yet."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.config.exists():
            write_text(self.config, config)
        unknown = dict.fromkeys(("return_mean", "return_std", "normalized_score", "dataset"))
        result = self.read_result() if self.status() else {"steps": 0, **unknown}
        self.write_result(result | {"status": "failed", "error": cause})

    def save_checkpoint(self, content: dict[str, Any]) -> None:
        save_tensors(self.checkpoint, CHECKPOINT, CHECKPOINT_VERSION, content)

    def load_checkpoint(self) -> dict[str, Any]:
        return load_tensors(self.checkpoint, CHECKPOINT, CHECKPOINT_VERSION)


class MetricsLog:
    """`metrics.jsonl`: one object for each logged step, and no step twice."""

    def __init__(self, path: Path, step: int) -> None:
        """Keep the rows up to `step`. Later rows, and a half-written last line, will be logged again."""
        self.path = path
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            self.rows = [row for row in map(json.loads, filter(bytes.strip, lines)) if row["step"] <= step]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path} has a damaged line. Remove the line, or the file, and run again.") from error
        self._rewrite()

    def add(self, row: dict[str, Any]) -> None:
        if self.rows and self.rows[-1]["step"] == row["step"]:  # a resumed run evaluates its last logged step
            self.rows[-1] |= row
            self._rewrite()
        else:
            self.rows.append(row)
            with naming(self.path), open_to_append(self.path) as file:
                file.write(json.dumps(row) + "\n")

    def _rewrite(self) -> None:
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))
