"""`rrl collect`: records a trained policy's episodes as a Minari data set."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from rrl.commands.job import open_run
from rrl.commands.job.stored_run import corruption_for
from rrl.config.arguments import parse, require_only, to_override
from rrl.core import UserError, aligned_rows, require, shell_argument
from rrl.data import require_memory
from rrl.data.prepare import require_fit, simulator_reward
from rrl.data.sources import ensure_dataset
from rrl.deploy.policy import Exploration
from rrl.envs import simulators
from rrl.envs.make import EARLY_CONTACTS, simulator_kwargs
from rrl.runtime import compute_context
from rrl.training.play import episode_seeds, record_episodes

ENV_KEYS = ("env.id", "env.kwargs", "env.num_envs", "env.vectorization")
KEYS = ("run", "dataset", "episodes", "sampled", "noise", "seed", "plugins", *ENV_KEYS)
DEFAULT_EPISODES = 100
SEED_STREAM = 1  # so that the data does not hold the episodes that policies are evaluated on
MINARI_NAME = re.compile(r"([\w-]{2,}/|([\w-]+/){2,})?[\w-]+-v(0|[1-9]\d*)", re.ASCII)
RESERVED = ("rrl", "mujoco")  # the presets' namespaces; a user's data must not replace a preset's


def main(arguments: Sequence[str]) -> None:
    values = parse(arguments)
    require_only(values, KEYS, "collect")
    name, episodes = _new_name(values.pop("dataset", None)), values.pop("episodes", DEFAULT_EPISODES)
    sampled, noise = values.pop("sampled", None), values.pop("noise", 0)
    is_count = type(episodes) in (int, float) and 1 <= episodes < math.inf and episodes % 1 == 0
    require(is_count, f"episodes must be a whole number, 1 or more, not {episodes!r}.")
    require_memory(f"episodes={episodes:.0f}", 200 * episodes)
    require(sampled is None or isinstance(sampled, bool), f"sampled is true or false, not {sampled!r}.")
    require(type(noise) in (int, float) and 0 <= noise <= 1, f"noise must lie between 0 and 1, not {noise!r}.")

    folder, config, policy = open_run(values, "collect")
    if policy.spec.discrete:
        exploration = Exploration(sampled=bool(sampled), random_share=noise)
    else:
        exploration = Exploration(sampled=sampled is not False, noise=noise)
    seeds, returns = episode_seeds(config.seed, int(episodes), SEED_STREAM), list[float]()

    reward = simulator_reward(config.env, policy.spec, required=False)

    corruption = corruption_for(config, policy)

    def write(staged: Path) -> None:
        num_envs = min(config.env.num_envs, len(seeds))
        with compute_context(torch.device("cpu"), 1, config.seed), simulators(config.env, num_envs, reward) as envs:
            require_fit(policy.spec, envs[0], "The policy")
            returns.extend(record_episodes(staged, name, policy, envs, seeds, exploration, corruption))
        if simulator_kwargs(config.env).get(EARLY_CONTACTS):
            MinariStorage.read(staged).update_metadata({"requirements": ["mujoco<3.5"]})

    with redirect_stdout(sys.stderr):  # simulators print banners
        written = ensure_dataset(name, write)
    require(returns, f"Another process has just written {name}. Choose another name.")
    train_arguments = [shell_argument("env.id", config.env.id), shell_argument("env.dataset", name)]
    for key, value in (("env.kwargs", simulator_kwargs(config.env)), ("env.observe", list(policy.spec.observe or ()))):
        train_arguments += [shell_argument(key, to_override(value).replace("${", r"\${"))] if value else []
    data = f"{name}: {len(returns):,} episodes, return {np.mean(returns):.2f} ± {np.std(returns):.2f}"
    train = f"rrl train algo=cql {' '.join(train_arguments)}"
    print(aligned_rows({"data": data, "played by": str(folder.path), "folder": str(written.parent), "next": train}))


def _new_name(name: str | None) -> str:
    require(name and MINARI_NAME.fullmatch(name), "Name the new data set as Minari does: dataset=me/task/name-v0.")
    name = str(name)
    require(name.split("/")[0].lower() not in RESERVED, f"Names like {name} belong to the presets. Choose another.")
    if (get_dataset_path(name) / "data").exists():
        stem, version = name.rsplit("-v", 1)
        advice = f"Choose another name, such as dataset={stem}-v{int(version) + 1}, and another seed for new episodes."
        raise UserError(f"{name} exists already, and is kept. {advice}")
    return name
