"""`train.init_from`: a new run that starts from another run's weights, and so inherits what they depend on."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from rrl.commands.job.inputs import fitted_to
from rrl.commands.job.stored_run import announce_import, corruption_for, stored_config
from rrl.config import Config, Settings, dotted
from rrl.config.compose import Composer
from rrl.core import require
from rrl.data import Dataset, Scalars, Scales, Spec, measure_scales
from rrl.data.prepare import require_fit, simulator_reward
from rrl.deploy.policy import Exploration, load_policy
from rrl.envs import simulators
from rrl.envs.make import simulator_kwargs
from rrl.registry import ALGORITHMS, MEMORIES
from rrl.runs import RunFolder
from rrl.runs.folder import upgraded_weights
from rrl.runtime import ranks
from rrl.training.play import Player, episode_seeds, play

MAX_INHERITED_UPDATES = 1_000  # with a larger count, the averaged weights would hardly follow the new run
SCALE_EPISODES = 4


def with_inherited(given: Settings, typed: Mapping[str, Any]) -> Settings:
    """`given` with the source run's settings, if there is a source run."""
    if not (path := dotted(given).get("train.init_from")):
        return given
    for name in ("algo", "model", "env", "online"):
        require(isinstance(given[name], dict), f"{name} is a group of keys. Set one: {name}.KEY=VALUE.")
    for key in ("kwargs", "observe_sets"):
        require(isinstance(given["env"][key], dict), f"env.{key} must be a mapping, such as {{name: value}}.")
    folder = RunFolder.existing(str(path))
    source = stored_config(folder, {}, to_train=True)
    if not given["env"]["id"]:
        announce_import(source, typed)
    return inherit(given, typed, source, folder.path)


def inherit(given: Settings, typed: Mapping[str, Any], source: Config, source_folder: Path) -> Settings:
    """For `train.init_from`: `given`, with the source run's values wherever the user chose none."""
    stored, merged = asdict(source), copy.deepcopy(given)
    stored["env"]["observe"] = source.env.observed
    defaults = Composer().compose({})
    defaults["model"] |= MEMORIES.get(given["model"]["name"]).config.defaults()
    merged["train"]["init_from"] = str(source_folder)

    def chosen(section: str, key: str) -> bool:
        was_typed = f"{section}.{key}" in typed or (key == "name" and section in typed)
        default = ALGORITHMS.get(given["algo"]["name"]).config.defaults() if section == "algo" else defaults[section]
        return was_typed or given[section].get(key) != default.get(key)

    # The weights mean nothing with another network, other inputs or rewards in other units.
    reward_keys = sorted(
        {"standardize_rewards", "reward_scale", "return_range"} & given["algo"].keys() & stored["algo"].keys()
    )
    for section, keys in {
        "model": stored["model"],
        "env": ["observe", "privileged", "limits", "actuator"],
        "algo": reward_keys,
    }.items():
        for key in keys:
            ours, theirs = given[section].get(key), stored[section][key]
            ours = given["env"]["observe_sets"].get(ours, ours) if key == "observe" and isinstance(ours, str) else ours
            problem = f"{section}.{key} is {ours}, but the weights of {source_folder} were made for {theirs}"
            require(ours == theirs or not chosen(section, key), f"{problem}. Leave it out.")
            merged[section][key] = theirs

    optional = {
        "env": [
            "dataset",
            "reward",
            "baseline",
            "constraints",
            "exogenous",
            "setpoints",
            "terminal_cost",
            "min_gain",
            "corrupt",
        ],
        "algo": ["gamma", *({"num_critics"} & given["algo"].keys() & stored["algo"].keys())],
        "train": ["seq_len", "burn_in"],
    }
    if not chosen("env", "dataset"):
        optional["env"] += ["columns", "ends", "missing", "period", "time_format", "action_shift"]
    if given["env"]["id"] in (None, source.env.id):
        optional["env"] += ["id", "d4rl_scale"]
        if typed.get("env.kwargs") != {}:
            merged["env"]["kwargs"] = simulator_kwargs(source.env) | given["env"]["kwargs"]
    for section, keys in optional.items():
        merged[section] |= {key: stored[section][key] for key in keys if not chosen(section, key)}
    if given["env"]["dataset"] is None and given["online"].get("enabled") is None:
        merged["online"]["enabled"] = True  # the source's data is mixed into the online batches
    if given["online"].get("data_share") == 0 and not chosen("env", "dataset"):
        merged["env"]["dataset"] = None
    return merged


def open_source_run(
    config: Config, dataset: Dataset | None, env: gym.Env | None
) -> tuple[Spec, Scales, Scalars, Dataset | None]:
    """The source run's spec, scales and weights, and the new data once it and the simulator are known to fit them."""
    folder = RunFolder(str(config.train.init_from))
    checkpoint = folder.load_checkpoint()
    spec, scales, weights = Spec.from_dict(checkpoint["spec"]), Scales(**checkpoint["scales"]), checkpoint["learner"]
    if env:
        require_fit(spec, env, "The run in train.init_from")
    dataset = dataset and fitted_to(dataset, spec, folder)
    if dataset and dataset.table.hold is not None and spec.table.observation:  # the policy treats gaps as this run does
        new, typical = dataset.table, spec.table.typical or dataset.table.typical
        spec = replace(spec, table=replace(spec.table, hold=new.hold, markers=new.markers, typical=typical))
    has_critic = any(name.startswith("critic.") for name in weights)
    if dataset:
        # How far the policy may move follows the new log. A run with no critic may also have seen no rewards.
        measured, names = measure_scales(dataset.episodes, spec), ["reward_headroom", "action_variance"]
        names += [] if has_critic else ["reward_shift", "reward_std", "return_range"]
        scales = replace(scales, **{name: getattr(measured, name) for name in names})
    if dataset or has_critic:
        return spec, scales, weights, dataset
    # With no log either, the rewards' scale is measured on the policy's own play.
    with simulators(config.env, 1, simulator_reward(config.env, spec, required=True)) as envs:
        seeds = iter(episode_seeds(config.seed, SCALE_EPISODES))
        player = Player(policy := load_policy(folder.policy), envs, seeds, False, corruption_for(config, policy))
        rewards = np.concatenate([episode.rewards for episode in play(player, Exploration(), lambda _: None)])
    root_mean_square = ranks.gather(float(np.sqrt(np.square(rewards).mean())))[0]
    return spec, replace(scales, reward_shift=0.0, reward_std=root_mean_square or 1.0), weights, None


def inherited_weights(own: Mapping[str, Tensor], source: Mapping[str, Tensor], spec: Spec) -> dict[str, Tensor]:
    """A new learner's `own` weights, replaced by the source's wherever both have the same module.

    The learner then acts as the source's policy did, whichever of the source's networks that was.
    """
    source = upgraded_weights(source, own)
    acting = "average" if any(name.startswith("average.") for name in source) else "actor"
    actors = ("actor", "average", "target_actor", *(("critic", "target") if spec.discrete else ()))
    averages = any(name.startswith("average.") for name in own)
    if spec.discrete and "actor.encoder.frame_mean" in source.keys() - own.keys():
        averages = False  # this learner acts by its critic, and the source's critic did not act

    def pick(name: str) -> Tensor:
        module, _, rest = name.partition(".")
        if name == "updates" and name in source:
            return source[name].clamp(max=MAX_INHERITED_UPDATES)
        found = source.get(f"{acting}.{rest}" if module in actors and not (averages and name in source) else name)
        fits = found is None or found.shape == own[name].shape
        require(fits or module != "actor", "The config.yaml of the run in train.init_from does not fit its weights.")
        # A plug-in may use the same name for a module of another shape.
        return found if found is not None and fits else own[name]

    return {name: pick(name) for name in own}
