"""Plans a sweep: which arguments vary, and each job's settings and folder."""

import hashlib
import itertools
import json
import math
import os
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException

from rrl.commands.job import check_settings
from rrl.commands.sweep.supervisor import JobSpec
from rrl.config import Config, Settings, dotted
from rrl.config.arguments import PATH_KEYS, parse, to_override
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.config.resolve import used_plugins
from rrl.config.schema import ADDED_DEFAULTS
from rrl.core import UserError, require, sha256
from rrl.data.readers.in_memory import SAVED_NAME
from rrl.data.sources import require_present
from rrl.evaluation import METHODS
from rrl.registry import ALGORITHMS, choices, load_plugins
from rrl.runs import RunFolder
from rrl.runs.code import code_digest

MAX_JOBS = 10_000
PLACEMENT_KEYS = ("device", "train.threads")  # a job may be resumed with other values of these
DIGITS, MAX_LABEL = 10, 100
# Keys that the first release lacked. Each counts in a job's digest only if it is set, so that old sweeps match.
ADDED_KEYS: tuple[str, ...] = (
    "plugins",
    "env.reward",
    "env.baseline",
    "env.exogenous",
    "env.actuator",
    "env.limits.",
    "env.missing.",
    "train.augment",
)
ADDED_KEYS += ("env.period", "env.time_format", "env.columns.mask", "env.columns.tag", "env.columns.value", "world.")
ADDED_KEYS += ("env.setpoints", "env.terminal_cost", "env.min_gain", "model.incremental", "env.action_shift")
ADDED_KEYS += ("model.target_return",)
# Run folders before version 4 had these, the last in two HalfCheetah presets only.
EARLIER_DEFAULTS = {"algo.gamma": 0.99, "algo.num_repeat_actions": 10, "env.light": True}


def key_of(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def is_hydra_argument(argument: str) -> bool:
    return key_of(argument).lstrip("~").startswith(("hydra.", "hydra/"))


def split_swept(arguments: Iterable[str], composer: Composer) -> tuple[list[str], list[Override]]:
    """The fixed arguments as typed, and the swept ones. If a key comes twice, the later argument wins."""
    fixed, swept = [], []
    by_key = {key_of(argument): argument.lstrip("+") for argument in arguments}
    load_plugins(parse([by_key["plugins"]])["plugins"] if "plugins" in by_key else None)  # a glob may match theirs
    for key, argument in by_key.items():
        override = _as_sweep(key, argument.partition("=")[2])
        if override and isinstance(pattern := override.value(), Glob):
            matches = pattern.filter(choices(key, composer.folders))
            require(matches, f"The sweep has no jobs: {argument} matches nothing.")
            override = _as_sweep(key, f"choice({','.join(matches)})")
        if override:
            require(key not in PLACEMENT_KEYS, f"{key} says where jobs run, and cannot be swept. Give it one value.")
            swept.append(override)
        else:
            fixed.append(argument)
    return fixed, swept


def require_grid(swept: list[Override]) -> None:
    for override in swept:
        if not override.is_discrete_sweep():
            raise UserError(f"{override.input_line} has no list of values. To search it, add hydra/sweeper=optuna.")
    jobs = math.prod(len(list(itertools.islice(override.sweep_iterator(), MAX_JOBS + 1))) for override in swept)
    require(jobs > 0, "The sweep has no jobs: one of its ranges is empty.")
    require(jobs <= MAX_JOBS, f"A sweep has at most {MAX_JOBS:,} jobs. Split this one.")


def _as_sweep(key: str, text: str) -> Override | None:
    # os.path, because pathlib raises where many paths together are too long for one file name.
    if key == "out" or (key in PATH_KEYS and os.path.exists(os.path.expanduser(text))):  # noqa: PTH110, PTH111
        return None
    quoted_paths = [",".join(map(to_override, text.split(",")))] * (key in PATH_KEYS)  # Hydra's grammar lacks é or =
    for attempt in [text, *quoted_paths]:
        with suppress(HydraException):  # `parse` explains the mistake later
            override = OverridesParser.create().parse_override(f"{key}={attempt}")
            return override if override.is_sweep_override() else None
    return None


class Planner:
    """A job's folder name ends in a digest of its config, so only the same config finds the folder again."""

    def __init__(self, folder: Path, fixed: list[str], composer: Composer, searched: Collection[str]) -> None:
        """`searched` are the keys that a search varies; there are none in a grid."""
        self.folder, self.fixed, self.composer, self.searched = folder, fixed, composer, searched
        self.known = {path.name[-DIGITS:]: path for path in folder.glob("*_" + "[0-9a-f]" * DIGITS) if path.is_dir()}
        self._file_digests: dict[Path, str] = {}

    def plan(self, picked: Sequence[str]) -> tuple[JobSpec, UserError | None]:
        """The job, and the mistake in its settings, if there is one that shows without opening the data."""
        picked = [re.sub("=None$", "=null", argument) for argument in picked]  # Optuna's spelling
        typed, given, mistake, code = dict[str, Any](), dict[str, Any](), None, None
        try:
            typed = parse([*self.fixed, *picked])
            given = self.composer.compose(typed)
            self._check(config := check_settings(given, typed))
            code = code_digest([*config.plugins, *used_plugins(config)])
        except UserError as error:
            mistake = error
        digest = self._identify(given or {"arguments": [*self.fixed, *picked]})
        if (earlier := RunFolder(self.known.get(digest, self.folder))).status() and code:
            is_edited = (earlier.read_result().get("code") or {}).get("plugins") not in (None, code)
            digest = _digest([digest, code]) if is_edited else digest  # an edited plug-in makes it another job
        path = self.known.setdefault(digest, self.folder / f"{_label(picked)}_{digest}")
        if not mistake and given["logger"]["name"] == "wandb":
            given["logger"] |= {"group": given["logger"]["group"] or self.folder.name, "id": secrets.token_hex(8)}
        return JobSpec(str(path), given, typed, str(Path.cwd())), mistake

    def require_comparable(self, swept: list[Override]) -> None:
        """An algorithm or a preset may set a key, such as algo.gamma, on which a search's objective depends."""
        for override in (it for it in swept if it.is_choice_sweep()):
            configs = []
            for value in override.sweep_string_iterator():
                with suppress(UserError):  # `plan` reports it
                    configs.append(
                        check(self.composer.compose(parse([*self.fixed, f"{override.key_or_group}={value}"])))
                    )
            if configs and (method := METHODS[configs[0].eval.method]).uses_data:
                first, *others = (dotted(asdict(config)) for config in configs)
                method.require_searchable(
                    configs[0], [key for key in first for it in others if it.get(key) != first[key]]
                )

    def _check(self, config: Config) -> None:
        if config.env.dataset:
            require_present(config.env.dataset)
        modules = used_plugins(config)
        require("__main__" not in modules, "Jobs cannot see a notebook's plug-in. Move it to a module, in plugins=.")
        require(config.logger.id is None, "logger.id would send all jobs to one wandb run. Leave it out.")
        if self.searched:
            METHODS[config.eval.method].require_searchable(config, self.searched)

    def _identify(self, given: Settings) -> str:
        """Where a job runs does not count. A data file that has changed since the job trained makes it another job."""
        flat = dotted(given)
        flat = {key: value for key, value in flat.items() if value not in (None, []) or not key.startswith(ADDED_KEYS)}
        unused = ["train.memory_steps"] * (flat.get("model.name") != "auto" or flat.get("train.memory_steps") is None)
        unused += [key for key, value in ADDED_DEFAULTS.items() if flat.get(key) == value]
        unused += _added_keys_at_their_defaults(flat)
        for key in ("out", "train.trace", *unused, *PLACEMENT_KEYS):  # none of these changes a result
            flat.pop(key, None)
        if (saved := Path(str(flat.get("env.dataset")))).parent == self.folder and SAVED_NAME.fullmatch(saved.name):
            flat["env.dataset"] = saved.name  # `rrl.train(data=)` wrote it, and it moves with the sweep's folder
        if source := flat.get("train.init_from"):
            flat["weights"] = self._file_digest(RunFolder(str(source)).policy)
        if world := flat.get("world.path"):
            flat["world"] = self._file_digest(Path(str(world), "world.pt"))
        digest, content = _digest(flat), self._file_digest(Path(str(flat.get("env.dataset"))))
        digest = self._digest_before_version_4(flat) or digest
        earlier = RunFolder(self.known.get(digest, self.folder))
        data = earlier.read_result().get("dataset") if earlier.status() else None
        return _digest([flat, content]) if data and content not in (None, data["sha256"]) else digest

    def _digest_before_version_4(self, flat: Settings) -> str | None:
        """That of the same job in a run folder of an earlier version, which had `EARLIER_DEFAULTS`."""
        unset = [key for key in EARLIER_DEFAULTS if key in flat and (flat[key] is None or flat[key] is False)]
        for keys in (keys for count in range(len(unset), 0, -1) for keys in itertools.combinations(unset, count)):
            digest = _digest(flat | {key: EARLIER_DEFAULTS[key] for key in keys})
            if digest in self.known and (folder := RunFolder(self.known[digest])).status():
                result = folder.read_result()
                is_earlier = result.get("first_version", result["format_version"]) < 4
                if is_earlier and not set(keys) & set(result.get("changed_keys", [])):
                    return digest
        return None

    def _file_digest(self, path: Path) -> str | None:
        with suppress(OSError):
            if path not in self._file_digests and path.expanduser().is_file():
                self._file_digests[path] = sha256([path.expanduser()])
        return self._file_digests.get(path)


def _added_keys_at_their_defaults(flat: Settings) -> list[str]:
    if flat.get("algo.name") not in ALGORITHMS.names():  # the job's settings have a mistake
        return []
    added = (key for key in fields(ALGORITHMS.get(flat["algo.name"]).config) if key.metadata.get("added"))
    return [f"algo.{key.name}" for key in added if flat.get(f"algo.{key.name}") == key.default]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGITS]


def _label(picked: Sequence[str]) -> str:
    """Such as `model-lstm_seed-0`, in characters that need no quoting."""
    parts = []
    for argument in picked:
        key, text = key_of(argument), argument.partition("=")[2]
        text = Path(text.strip("'\"")).name if key in PATH_KEYS else text
        if re.fullmatch(r"-?\d+\.\d{5,}(e-?\d+)?", text):
            text = f"{float(text):.3g}"
        parts.append(re.sub(r"[^A-Za-z0-9_.]+", "-", f"{key.split('.')[-1]}-{text}").strip("-"))
    return "_".join(parts)[:MAX_LABEL] or "job"
