"""Opens the data and the simulator that the `env.*` keys name."""

from contextlib import AbstractContextManager

import gymnasium as gym
import numpy as np

from rrl.algos import ALGORITHMS
from rrl.app.online import is_online
from rrl.app.schema import Config, EnvConfig
from rrl.data.episodes import Dataset
from rrl.data.generate import HALFCHEETAH_LOCAL
from rrl.data.sources import absolute, load_dataset
from rrl.data.tables.columns import listing, plain
from rrl.envs.make import SimulatorMissing, make_env, time_limit, try_one_step
from rrl.envs.spaces import blank
from rrl.envs.workers import open_simulators
from rrl.errors import UserError, pasteable, require, say, warn
from rrl.observations import each
from rrl.runtime.recording import generate_halfcheetah
from rrl.runtime.run_folder import RunFolder


def open_task(config: Config) -> tuple[Dataset | None, gym.Env | None]:
    """The data and a closed simulator for a run, each if there is one."""
    env, missing = None, None
    if config.env.id is not None:
        try:
            with make_env(config.env.id, config.env.kwargs) as env:
                if config.eval.episodes or is_online(config):
                    try_one_step(env, config.env.id)
        except SimulatorMissing as error:
            if is_online(config):
                raise
            missing = error
    dataset = None if config.env.dataset is None else open_data(config.env, env, _wanting_rewards(config))
    for note in dataset.notes if dataset else ():
        say(note)
    recorded = dataset.env_id if dataset else None
    if missing:
        # The id that the data itself records is no typing mistake.
        if str(config.env.id).split(":")[-1] != recorded:
            raise UserError(str(missing)) from missing
        warn(f"Evaluation is off, because {missing}")
    elif env is None:
        hint = f" The data was recorded in {pasteable('env.id', recorded)}." if recorded else ""
        say(f"Evaluation is off: there is no env.id.{hint}")
    elif not config.eval.episodes:
        say("Evaluation is off: eval.episodes=0.")
    return dataset, env


def _wanting_rewards(config: Config) -> str | None:
    if ALGORITHMS[config.algo.name].needs_rewards:
        return f"algo={config.algo.name}"
    return "eval.method=fqe" if config.eval.method == "fqe" else None


def simulators(config: Config, count: int) -> AbstractContextManager[list[gym.Env]]:
    return open_simulators(str(config.env.id), config.env.kwargs, count, config.env.vectorization == "async")


def quiet_simulator(config: EnvConfig) -> gym.Env | None:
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
    if absolute(name) == HALFCHEETAH_LOCAL:
        generate_halfcheetah()
    dataset = load_dataset(name, time_limit(env), config.columns, config.ends)
    if learner:
        require(
            dataset.rewarded,
            f"{learner} needs rewards, and {name} has no reward column. Add one, or name it: env.columns.reward=NAME.\n"
            f"Its unused columns are: {listing(dataset.columns.get('ignored', [])) or 'none'}. "
            "Without rewards, algo=bc can still copy the behaviour, and online.data_share=0 lets a simulator "
            "fine-tune that copy.",
        )
    if env and not isinstance(env.observation_space, gym.spaces.Box):  # a bare number keeps the table's axis
        return dataset.shaped_as(each(np.shape, blank(env.observation_space)))
    return dataset


def require_same_columns(dataset: Dataset, trained: RunFolder) -> None:
    """The same columns in another order would fit every shape, and be silently wrong."""
    before = (trained.read_result()["dataset"] or {}).get("columns") or {}
    for role in ("observation", "action"):
        ours, theirs = ([plain(name) for name in columns.get(role, [])] for columns in (dataset.columns, before))
        if ours and theirs and ours != theirs:
            shown = f"The run's {role} columns were {listing(theirs)}, and these are {listing(ours)}."
            moved = any(a != b and a in theirs for a, b in zip(ours, theirs, strict=False))
            require(not moved, f"{shown}\nThey are in another order: list them in the run's, in env.columns.{role}.")
            warn(f"{shown} They are matched in that order.")
