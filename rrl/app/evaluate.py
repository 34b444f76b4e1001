"""`rrl eval`."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rrl.app import settings
from rrl.app.job import simulators
from rrl.app.schema import check
from rrl.app.summary import return_rows, table
from rrl.data.episodes import ScoreScale
from rrl.data.spec import require_actions_fit, require_observations_fit
from rrl.errors import require
from rrl.policy import load_policy
from rrl.runtime.device import compute, pick_device
from rrl.runtime.rollout import episode_seeds, rollout, summarise
from rrl.runtime.run_folder import RunFolder

KEYS = (
    "run",
    "json",
    "eval.episodes",
    "eval.num_envs",
    "eval.method",
    "seed",
    "env.id",
    "env.kwargs",
    "device",
)
EPISODES_IF_OFF = 20  # for a run that was trained with eval.episodes=0


def main(arguments: Sequence[str]) -> None:
    values = settings.parse(arguments)
    settings.require_only(values, KEYS, "eval")
    as_json = values.pop("json", False)
    require(isinstance(as_json, bool), f"json is true or false, not {as_json!r}.")
    with redirect_stdout(sys.stderr):  # simulators print banners
        result = _evaluate(values)
    print(json.dumps(result) if as_json else table(return_rows(result)))


def _evaluate(values: dict[str, Any]) -> dict[str, Any]:
    run = values.pop("run", None)
    file = Path(run).expanduser() if run and Path(run).expanduser().is_file() else None  # such as RUN/best.pt
    require(
        not file or RunFolder(file.parent).config.exists(),
        f"{file} is not in its run folder, whose config rrl eval needs. On its own, use it with rrl.load_policy.",
    )
    folder = RunFolder.existing(str(file.parent) if file else run)
    config, trained = check(settings.load(folder.config, values)), folder.read_result()
    require(config.env.id, "This run has no simulator to evaluate in. Add env.id=ID.")
    require(values.get("eval.episodes") != 0, "eval.episodes must be at least 1 here.")
    pick_device(values.get("device", "cpu"))  # policies act on the CPU, but an absent device is still an error
    episodes = config.eval.episodes or EPISODES_IF_OFF
    policy = load_policy(file or folder.policy)

    with (
        compute(pick_device("cpu"), 1, config.seed),
        simulators(config, min(config.eval.num_envs, episodes)) as envs,
    ):
        require_observations_fit(policy.spec.observation_shape, envs[0], "The policy")
        require_actions_fit(policy.spec.actions, envs[0])
        with tqdm(total=episodes, unit="episode", leave=False, disable=None) as bar:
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


def _task(env_id: str) -> str:
    return re.sub(r"^.*:|-v\d+$", "", env_id)
