"""`rrl eval`."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rrl.app import fqe, settings
from rrl.app.schema import Config
from rrl.app.summary import return_rows, table
from rrl.app.trained import open_run, simulators_for
from rrl.data.episodes import ScoreScale
from rrl.envs.make import make_env
from rrl.errors import require, say
from rrl.policy import Policy
from rrl.runtime import video
from rrl.runtime.device import pick_device
from rrl.runtime.rollout import episode_seeds, rollout, summarise

KEYS = (
    "run",
    "json",
    "video",
    "eval.episodes",
    "eval.num_envs",
    "eval.method",
    "seed",
    "env.id",
    "env.kwargs",
    "env.vectorization",
    "device",
)
EPISODES_IF_OFF = 20  # for a run that was trained with eval.episodes=0


def main(arguments: Sequence[str]) -> None:
    values = settings.parse(arguments)
    offline = values.get("eval.method") == "fqe"
    settings.require_only(values, fqe.KEYS if offline else KEYS, "eval eval.method=fqe" if offline else "eval")
    as_json = settings.pop_json(values)
    with redirect_stdout(sys.stderr):  # simulators print banners
        result = fqe.evaluate(values) if offline else _evaluate(values)
    print(json.dumps(result) if as_json else table(fqe.rows(result) if offline else return_rows(result)))


def _evaluate(values: dict[str, Any]) -> dict[str, Any]:
    named = values.pop("video", None)
    if path := named and Path(named).expanduser().absolute():
        video.prepare(path)
    folder, config, policy = open_run(values, "eval")
    require(values.get("eval.episodes") != 0, "eval.episodes must be at least 1 here.")
    pick_device(values.get("device", "cpu"))  # policies act on the CPU, but an absent device is still an error
    episodes, trained = config.eval.episodes or EPISODES_IF_OFF, folder.read_result()
    if path:
        _film(policy, config, path)
    with (
        simulators_for(policy, config, min(config.eval.num_envs, episodes)) as envs,
        tqdm(total=episodes, unit="episode", leave=False, disable=None) as bar,
    ):
        returns = rollout(policy, envs, episode_seeds(config.seed, episodes), bar.update)
    # A scale belongs to its task, of which another version will do.
    same_task = trained["env_id"] is None or _task(trained["env_id"]) == _task(str(config.env.id))
    scale = trained["score_scale"] if same_task else None
    return {
        **summarise(returns, ScoreScale(**scale) if scale else None),
        "returns": returns,
        "episodes": episodes,
        "score_scale": scale,
        "env_id": config.env.id,
        "dataset": trained["dataset"],
    }


def _film(policy: Policy, config: Config, path: Path) -> None:
    """The evaluation's first episode, in a simulator of its own."""
    with make_env(str(config.env.id), config.env.kwargs) as env:
        require("rgb_array" in env.metadata.get("render_modes", ()), f"{config.env.id} draws no pictures to film.")
    drawn = replace(config.env, kwargs=config.env.kwargs | {"render_mode": "rgb_array"}, vectorization="sync")
    with simulators_for(policy, replace(config, env=drawn), 1) as (env,):
        video.film(policy, env, episode_seeds(config.seed, 1)[0], path)
    say(f"The first episode is in {path}")


def _task(env_id: str) -> str:
    return re.sub(r"^.*:|-v\d+$", "", env_id)
