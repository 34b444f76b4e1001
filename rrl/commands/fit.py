"""`rrl fit` and `rrl.fit`: learns a world from a log, and shows whether to believe it."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rrl.commands.job import open_data, optional_simulator
from rrl.commands.survey.effects import effect_rows
from rrl.commands.sweep.plan import key_of
from rrl.config.arguments import Overrides, parse, parse_flags, pop_json, require_only, to_arguments, to_override
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.core import Interrupted, aligned_rows, print_note, require, shell_argument
from rrl.data.prepare.infer_spec import infer_spec
from rrl.data.readers.in_memory import saved_data
from rrl.runs import RunFolder
from rrl.runtime import Signals, compute_context, default_threads, pick_device
from rrl.runtime.signals import StopRequested
from rrl.training import Task
from rrl.training.world_fit import fit_in, fit_key, has_world, logged, require_nothing_lost
from rrl.world.roles import choose_roles
from rrl.world.stored import load_world

KEYS = ("env", "seed", "out", "json", "plugins", "device", "train.threads", "world.steps")
WORLDS = Path("worlds")
METHODS = {"instruments": "by instrumental variables", "direct": "directly"}
MAX_ROWS = 40  # in a table of the text


def fit(overrides: Overrides = (), *, data: Any = None) -> Path:
    """Do what `rrl fit` does, and return the world's folder. `data` is as for `rrl.train`."""
    arguments = to_arguments(overrides)
    if data is None:
        return Path(_fit(arguments)[0]["world"])
    require("env.dataset" not in map(key_of, arguments), "data= and env.dataset both name the data. Give one of them.")
    # A world holds no copy of its log, and `World-v0` needs one, so the data is saved beside the world's folder.
    out = parse(parse_flags(arguments).overrides).get("out")
    with saved_data(data, Path(out).expanduser().absolute().parent if out else WORLDS.absolute()) as path:
        return fit([*arguments, f"env.dataset={to_override(str(path))}"])


def main(arguments: Sequence[str]) -> None:
    report, as_json = _fit(arguments)
    print(json.dumps(report) if as_json else _text(report))


def _fit(arguments: Sequence[str]) -> tuple[dict[str, Any], bool]:
    flags = parse_flags(arguments)
    require(not (flags.cfg or flags.multirun), "--cfg and -m are for rrl train.")
    values = parse(flags.overrides)
    require_only(values, KEYS, "fit")
    as_json, config = pop_json(values), check(Composer(flags.config_dir).compose(values))
    require(config.env.dataset, "Name the data: env=TASK.yaml, env.dataset=FILE, or a preset such as env=building.")
    folder = RunFolder(config.out or WORLDS / RunFolder.fresh("world").path.name)
    folder.require_unused()
    require_nothing_lost(folder.path)
    device = pick_device(config.device)
    with redirect_stdout(sys.stderr):  # simulators print banners
        dataset = open_data(config.env, env := optional_simulator(config.env))
    for note in dataset.notes:
        print_note(note)
    spec = infer_spec(dataset, env, config.env)
    choose_roles(dataset, spec, config.env)
    task, threads = (
        Task(spec, device, dataset, env).corrupted(config),
        config.train.threads or default_threads(spec.size),
    )
    with folder.locked(), compute_context(device, threads, config.seed), Signals() as signals:
        if has_world(folder.path):
            world = load_world(folder.path)
            require(
                world.key == fit_key(config, task, judged=False),
                f"{folder.path} holds another world. Choose another out.",
            )
        else:
            try:
                world = fit_in(folder.path, config, task, logged(task))
            except StopRequested as stop:
                again = f"run the same command with {shell_argument('out', folder.path)}"
                raise Interrupted(f"Stopped. To go on from the last checkpoint, {again}", signals.received) from stop
    return world.report | {"world": str(folder.path)}, as_json


def _text(report: dict[str, Any]) -> str:
    shares = ", ".join(f"{kind} {share:.1%}" for kind, share in report["relative_errors"].items())
    about = {
        "world": report["world"],
        "model": f"{report['kind']}, fitted {METHODS[report['method']]}",
        "error": f'{shares} within 16 steps, where predicting "no change" is 100%',
        "delay": f"{report['delay']} steps",
        "reward": report["reward"] or "none",
        "replayed": ", ".join(report["exogenous"]) or "nothing",
        "pictures": "predictions.png and step_responses.png, in the world's folder",
    }
    errors = {}
    for name, by_horizon in list(report["errors"].items())[:MAX_ROWS]:
        shown = list(by_horizon.items())
        shown = shown[:-1:2] + shown[-1:]
        errors[""] = "".join(f"{f'after {horizon}':<22}" for horizon, _ in shown).rstrip()
        errors[name] = "".join(f"{'{error:.3g} ({no_change:.3g})'.format(**it):<22}" for _, it in shown).rstrip()
    responses = {
        f"{action} + {found['step']:.3g}": "; ".join(
            f"{name} {it['change'][-1]:+.3g} after {len(it['change'])} steps"
            for name, it in list(found["columns"].items())[:3]
        )
        or "no clear effect"
        for action, found in list(report["step_responses"].items())[:MAX_ROWS]
    }
    titles = 'Root mean square error on held-out stretches, by steps ahead (and that of "no change")', "Step responses"
    tables = zip(("Each action's effect", *titles), (effect_rows(report["effects"]), errors, responses), strict=True)
    return "\n\n".join([aligned_rows(about), *(f"{title}\n{aligned_rows(rows)}" for title, rows in tables)])
