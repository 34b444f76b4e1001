"""Opens the data and the simulator that the `env.*` keys name."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from rrl.config import Config, EnvConfig
from rrl.core import UserError, listing, require, say, shell_argument, warn
from rrl.core.observations import map_parts
from rrl.data import Dataset
from rrl.data.readers.tables.columns import normalize_name
from rrl.data.sources import HALFCHEETAH_LOCAL, absolute_name, ensure_dataset, load_dataset
from rrl.envs import SimulatorMissing, make_env, open_simulators, time_limit, try_one_step, zero_observation
from rrl.evaluation import METHODS
from rrl.play import record_episodes
from rrl.policy import Exploration, load_policy
from rrl.runs import RunFolder
from rrl.training import compute_context, pick_device

BEHAVIOR = Path(__file__).parents[1] / "play" / "halfcheetah_medium.pt"  # made by scripts/halfcheetah_behavior.py
LOCAL_EPISODES, LOCAL_ENVS = 1_000, 50


def open_inputs(config: Config) -> tuple[Dataset | None, gym.Env | None]:
    """The data and a closed simulator for a run, each if there is one."""
    env, missing = None, None
    if config.env.id is not None:
        try:
            with make_env(config.env.id, config.env.kwargs) as env:
                if config.eval.episodes or config.is_online:
                    try_one_step(env, config.env.id)
        except SimulatorMissing as error:
            if config.is_online:
                raise
            missing = error
    dataset = None if config.env.dataset is None else open_data(config.env, env, _needs_rewards(config))
    for note in dataset.notes if dataset else ():
        say(note)
    recorded = dataset.env_id if dataset else None
    if missing:
        # The id that the data itself records is no typing mistake.
        if str(config.env.id).split(":")[-1] != recorded:
            raise UserError(str(missing)) from missing
        warn(f"Evaluation is off, because {missing}")
    elif env is None:
        hint = f" The data was recorded in {shell_argument('env.id', recorded)}." if recorded else ""
        say(f"Evaluation is off: there is no env.id.{hint}")
    elif not config.eval.episodes:
        say("Evaluation is off: eval.episodes=0.")
    return dataset, env


def _needs_rewards(config: Config) -> str | None:
    """The setting that needs rewards, if any does."""
    if config.algo.needs_rewards:
        return f"algo={config.algo.name}"
    return f"eval.method={config.eval.method}" if METHODS[config.eval.method].uses_data else None


def optional_simulator(config: EnvConfig) -> gym.Env | None:
    """A closed simulator for its spaces and time limit, where one can be had."""
    if config.id is None:
        return None
    try:
        with make_env(config.id, config.kwargs) as env:
            return env
    except SimulatorMissing as error:
        warn(f"The simulator's spaces and time limit are not used, because {error}")
    return None


def open_data(config: EnvConfig, env: gym.Env | None, learner: str | None = None) -> Dataset:
    """A `learner`, if one is named, needs rewards."""
    name = str(config.dataset)
    if absolute_name(name) == HALFCHEETAH_LOCAL:
        generate_halfcheetah()
    dataset = load_dataset(name, time_limit(env), config.columns, config.ends)
    if learner:
        require(
            dataset.has_rewards,
            f"{learner} needs rewards, and {name} has no reward column. Add one, or name it: env.columns.reward=NAME.\n"
            f"Its unused columns are: {listing(dataset.columns.get('ignored', [])) or 'none'}. "
            "Without rewards, algo=bc can still copy the behaviour, and online.data_share=0 lets a simulator "
            "fine-tune that copy.",
        )
    if env and not isinstance(env.observation_space, gym.spaces.Box):  # a bare number keeps the table's axis
        return dataset.shaped_as(map_parts(np.shape, zero_observation(env.observation_space)))
    return dataset


def require_same_columns(dataset: Dataset, trained: RunFolder) -> None:
    """The same columns in another order would fit every shape, and be silently wrong."""
    before = trained.data_columns()
    for role in ("observation", "action"):
        ours, theirs = (
            [normalize_name(name) for name in columns.get(role, [])] for columns in (dataset.columns, before)
        )
        if ours and theirs and ours != theirs:
            shown = f"The run's {role} columns were {listing(theirs)}, and these are {listing(ours)}."
            moved = any(a != b and a in theirs for a, b in zip(ours, theirs, strict=False))
            require(not moved, f"{shown}\nThey are in another order: list them in the run's, in env.columns.{role}.")
            warn(f"{shown} They are matched in that order.")


def generate_halfcheetah() -> None:
    """D4RL's recipe for `medium`: a million steps of a half-trained SAC policy's sampled actions."""

    def write(folder: Path) -> None:
        with compute_context(pick_device("cpu"), 1, 0), open_simulators("HalfCheetah-v5", {}, LOCAL_ENVS) as envs:
            seeds = range(LOCAL_EPISODES)
            record_episodes(folder, HALFCHEETAH_LOCAL, load_policy(BEHAVIOR), envs, seeds, Exploration(sampled=True))

    ensure_dataset(HALFCHEETAH_LOCAL, write)
