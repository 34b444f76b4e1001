"""From the values that a sweeper has picked to a job's ticket and folder."""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rrl.app import settings
from rrl.app.start import check_early
from rrl.app.sweep.arguments import PLACEMENT, key_of
from rrl.app.sweep.supervisor import Ticket
from rrl.data.sources import require_present
from rrl.errors import UserError, require
from rrl.runtime.run_folder import RunFolder, dotted
from rrl.storage import sha256

DIGITS, LONGEST_LABEL = 10, 100


class Plan:
    """A job's folder ends in a digest of its config, so only the same config ever finds it again."""

    def __init__(self, folder: Path, fixed: list[str], config_dir: str | None, searches: bool) -> None:
        self.folder, self.fixed, self.config_dir, self.searches = folder, fixed, config_dir, searches
        self.known = {path.name[-DIGITS:]: path for path in folder.glob("*_" + "[0-9a-f]" * DIGITS) if path.is_dir()}
        self._files: dict[Path, str] = {}
        self._composed: settings.Composed = {}

    def ticket(self, picked: Sequence[str]) -> tuple[Ticket, UserError | None]:
        """With the mistake, if one shows without any data."""
        picked = [re.sub("=None$", "=null", argument) for argument in picked]  # Optuna's spelling
        typed: dict[str, Any] = {}
        given: settings.Settings = {}
        mistake = None
        try:
            typed = settings.parse([*self.fixed, *picked])
            given = settings.compose(typed, self.config_dir, self._composed)
            self._check(given, typed)
        except UserError as error:
            mistake = error
        digest = self._identify(given or {"arguments": [*self.fixed, *picked]})
        path = self.known.setdefault(digest, self.folder / f"{_label(picked)}_{digest}")
        if not mistake and given["logger"]["name"] == "wandb":
            given["logger"] |= {"group": given["logger"]["group"] or self.folder.name, "id": secrets.token_hex(8)}
        return Ticket(str(path), given, typed, str(Path.cwd())), mistake

    def _check(self, given: settings.Settings, typed: dict[str, Any]) -> None:
        config = check_early(given, typed)[0]
        if config.env.dataset:
            require_present(config.env.dataset)
        require(config.logger.id is None, "logger.id would send all jobs to one wandb run. Leave it out.")
        require(
            not self.searches or config.eval.method == "fqe" or (config.env.id and config.eval.episodes),
            "A search needs a figure to maximise: a simulator's return (env.id, eval.episodes), or eval.method=fqe.",
        )

    def _identify(self, given: settings.Settings) -> str:
        """Where a job runs is no part of it. A data file that has changed since it trained makes it another job."""
        flat = dotted(given)
        for key in ("out", *PLACEMENT):
            flat.pop(key, None)
        if source := flat.get("train.init_from"):
            flat["weights"] = self._content(RunFolder(str(source)).policy)
        plain, content = _digest(flat), self._content(Path(str(flat.get("env.dataset"))))
        earlier = RunFolder(self.known.get(plain, self.folder))
        data = earlier.read_result().get("dataset") if earlier.status() else None
        return _digest([flat, content]) if data and content not in (None, data["sha256"]) else plain

    def _content(self, path: Path) -> str | None:
        with suppress(OSError):
            if path not in self._files and path.expanduser().is_file():
                self._files[path] = sha256([path.expanduser()])
        return self._files.get(path)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGITS]


def _label(picked: Sequence[str]) -> str:
    """Such as `model-lstm_seed-0`, in letters that need no quoting."""
    parts = []
    for argument in picked:
        key, text = key_of(argument), argument.partition("=")[2]
        text = Path(text.strip("'\"")).name if key in settings.PATH_KEYS else text
        if re.fullmatch(r"-?\d+\.\d{5,}(e-?\d+)?", text):
            text = f"{float(text):.3g}"
        parts.append(re.sub(r"[^A-Za-z0-9_.]+", "-", f"{key.split('.')[-1]}-{text}").strip("-"))
    return "_".join(parts)[:LONGEST_LABEL] or "job"
