"""`train.init_from`: a new run that starts from another's weights, and so takes over what they depend on."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from rrl import ranks
from rrl.app import settings
from rrl.app.opening import simulators
from rrl.app.schema import Config, Settings, check
from rrl.data.episodes import Dataset
from rrl.data.scales import measure_scales
from rrl.errors import require
from rrl.policy import Exploration, load_policy
from rrl.runtime.player import Player
from rrl.runtime.rollout import episode_seeds, play
from rrl.runtime.run_folder import RunFolder
from rrl.types import Scales, Spec

MOST_UPDATES = 1_000  # are counted from the source, or the average of the weights would hardly follow the new run
SCALE_EPISODES = 4


def inherit(given: Settings, typed: Mapping[str, Any]) -> tuple[Settings, dict[str, Any] | None]:
    """`given` with the source run's values wherever the user chose none, and the source's checkpoint, if any."""
    if not (isinstance(given.get("train"), dict) and given["train"].get("init_from")):
        return given, None
    for section in ("algo", "model", "env", "online"):
        require(
            isinstance(given[section], dict), f"{section} is a group of keys. Set one of them: {section}.KEY=VALUE."
        )
    for key in ("kwargs", "observe_sets"):
        require(isinstance(given["env"][key], dict), f"env.{key} must be a mapping, such as {{name: value}}.")
    folder = RunFolder.existing(str(given["train"]["init_from"]))
    stored = check(settings.load(folder.config, {}))
    source, merged = asdict(stored), copy.deepcopy(given)
    source["env"]["observe"] = stored.env.observed
    defaults = settings.compose({"model": given["model"]["name"]})
    defaults["model"]["name"] = settings.compose({})["model"]["name"]
    merged["train"]["init_from"] = str(folder.path)

    def chosen(section: str, key: str) -> bool:
        named = f"{section}.{key}" in typed or (key == "name" and section in typed)
        return named or given[section].get(key) != defaults[section].get(key)

    # The weights mean nothing with another network, other inputs or rewards in other units.
    fixed = {"model": source["model"], "env": ["observe"], "algo": ["standardize_rewards", "reward_scale"]}
    for section, keys in fixed.items():
        for key in (key for key in keys if key in given[section] and key in source[section]):  # bc has no rewards
            ours, theirs = given[section].get(key), source[section][key]
            ours = given["env"]["observe_sets"].get(ours, ours) if key == "observe" and isinstance(ours, str) else ours
            require(
                ours == theirs or not chosen(section, key),
                f"{section}.{key} is {ours}, but the weights of {folder.path} were made for {theirs}. Leave it out.",
            )
            merged[section][key] = theirs

    free = {"env": ["dataset"], "algo": ["gamma"], "train": ["seq_len", "burn_in"]}
    if not chosen("env", "dataset"):
        free["env"] += ["columns", "ends"]
    if given["env"]["id"] in (None, source["env"]["id"]):
        free["env"] += ["id", "d4rl_scale"]
        if typed.get("env.kwargs") != {}:
            merged["env"]["kwargs"] = source["env"]["kwargs"] | given["env"]["kwargs"]
    for section, keys in free.items():
        merged[section] |= {key: source[section][key] for key in keys if not chosen(section, key)}
    if given["env"]["dataset"] is None and given["online"].get("enabled") is None:
        merged["online"]["enabled"] = True  # the source's data is there to be mixed in
    if given["online"].get("data_share") == 0 and not chosen("env", "dataset"):
        merged["env"]["dataset"] = None
    return merged, folder.load_checkpoint()


def inherited_scales(source: dict[str, Any], config: Config, dataset: Dataset | None) -> Scales:
    """A clone has no critic, and may have seen no rewards: their scale is measured on the data, or on its own play."""
    scales = Scales(**source["scales"])
    if any(name.startswith("critic.") for name in source["learner"]):
        return scales
    if dataset:
        measured = measure_scales(dataset.episodes, Spec.from_dict(source["spec"]))
        return replace(scales, reward_shift=measured.reward_shift, reward_std=measured.reward_std)
    policy = load_policy(RunFolder(str(config.train.init_from)).policy)
    seeds = episode_seeds(config.seed, SCALE_EPISODES)
    with simulators(config, 1) as envs:
        games = play(Player(policy, envs, iter(seeds), keep=False), Exploration(), lambda _: None)
        size = float(np.sqrt(np.square(np.concatenate([game.rewards for game in games])).mean()))
    return replace(scales, reward_shift=0.0, reward_std=ranks.gathered(size)[0] or 1.0)


def taken_over(own: Mapping[str, Tensor], source: Mapping[str, Tensor], spec: Spec) -> dict[str, Tensor]:
    """A new learner's `own` weights, with the source's where it has the same part.

    It acts as the source's policy did, whichever network that was. What only it has starts afresh.
    """
    acting = "average" if any(name.startswith("average.") for name in source) else "actor"
    actors = ("actor", "average", *(("critic", "target") if spec.discrete else ()))
    averages = any(name.startswith("average.") for name in own)

    def pick(name: str) -> Tensor:
        part, _, rest = name.partition(".")
        if name == "updates" and name in source:
            return source[name].clamp(max=MOST_UPDATES)
        if part in actors and not (averages and name in source):
            return source[f"{acting}.{rest}"]
        return source.get(name, own[name])

    return {name: pick(name) for name in own}
