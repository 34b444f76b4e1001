"""Opens the data and the simulator that the `env.*` keys name."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import gymnasium as gym
import numpy as np
from packaging.requirements import InvalidRequirement, Requirement

from rrl.config import Config, EnvConfig
from rrl.core import UserError, format_names, normalize_name, print_note, require, shell_argument, warn
from rrl.core.observations import map_parts
from rrl.data import Dataset, Spec
from rrl.data.prepare import require_data_fits
from rrl.data.sources import HALFCHEETAH_LOCAL, absolute_name, ensure_dataset, load_dataset
from rrl.deploy.policy import Exploration, load_policy
from rrl.envs import SimulatorMissing, make_env, open_simulators, time_limit, try_one_step, zero_observation
from rrl.envs.make import EARLY_CONTACTS, simulator_kwargs
from rrl.evaluation import METHODS
from rrl.runs import RunFolder
from rrl.runtime import compute_context, pick_device
from rrl.training.play import record_episodes

# From scripts/halfcheetah_behavior.py.
BEHAVIOR_FILE = Path(__file__).parents[2] / "benchmarks" / "halfcheetah_medium.pt"
LOCAL_EPISODES, LOCAL_ENVS = 1_000, 50


def open_inputs(config: Config) -> tuple[Dataset | None, gym.Env | None]:
    """A run's data set and its simulator, either of which may be None. The simulator is already closed."""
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
        print_note(note)
    recorded = dataset.env_id if dataset else None
    if missing:
        # An id that the data itself records cannot be a typo, so training goes on without that simulator.
        if str(config.env.id).split(":")[-1] != recorded:
            raise UserError(str(missing)) from missing
        warn(f"Evaluation is off, because {missing}")
    elif env is None:
        hint = f" The data was recorded in {shell_argument('env.id', recorded)}." if recorded else ""
        print_note(f"Evaluation is off: there is no env.id.{hint}")
    elif not config.eval.episodes:
        print_note("Evaluation is off: eval.episodes=0.")
    elif dataset:
        is_public = str(config.env.dataset).startswith("mujoco/")
        _warn_of_other_versions(dataset.requirements, EARLY_CONTACTS in simulator_kwargs(config.env) or is_public)
    return dataset, env


def _warn_of_other_versions(requirements: tuple[str, ...], has_its_physics: bool) -> None:
    for text in requirements:
        with suppress(InvalidRequirement, PackageNotFoundError):
            wanted = Requirement(text)
            is_mujoco, installed = wanted.name == "mujoco", version(wanted.name)
            if not wanted.specifier.contains(installed, prereleases=True) and not (is_mujoco and has_its_physics):
                remedy = f" For data from before 3.5, add env.kwargs.{EARLY_CONTACTS}=true." * is_mujoco
                found = f"The data was recorded with {wanted}, and {installed} is installed"
                warn(f"{found}, so its simulator may differ.{remedy}")


def _needs_rewards(config: Config) -> str | None:
    """The setting that needs rewards, if any does."""
    if config.algo.needs_rewards:
        return f"algo={config.algo.name}"
    return f"eval.method={config.eval.method}" if METHODS[config.eval.method].uses_data else None


def optional_simulator(config: EnvConfig) -> gym.Env | None:
    """A closed simulator to read spaces and the time limit from, or None if it is not available."""
    if config.id is None:
        return None
    try:
        with make_env(config.id, config.kwargs) as env:
            return env
    except SimulatorMissing as error:
        warn(f"The simulator's spaces and time limit are not used, because {error}")
    return None


def open_data(config: EnvConfig, env: gym.Env | None, learner: str | None = None) -> Dataset:
    """`learner` names the setting that needs rewards, if any does. Data without rewards is then refused."""
    name = str(config.dataset)
    if absolute_name(name) == HALFCHEETAH_LOCAL:
        generate_halfcheetah()
    dataset = load_dataset(name, time_limit(env), config)
    if learner and not dataset.has_rewards:
        cloning = " Without rewards, algo=bc can still clone the behaviour, and online.data_share=0 lets a simulator"
        cloning += " fine-tune that clone."
        raise UserError(
            f"{learner} needs rewards, and {name} has no reward column. "
            "Name one, env.columns.reward=NAME, or give a formula, env.reward=FORMULA.\n"
            f"Its unused columns are: {format_names(dataset.columns.get('ignored', [])) or 'none'}."
            + cloning
            * (learner != "rrl compare")
        )
    if dataset.has_rewards and (fragments := dataset.episodes.fragments).any():
        lengths = dataset.episodes.lengths[fragments]
        found = f"{len(lengths):,} of the {len(fragments):,} episodes are cut off within {lengths.max():,} steps"
        dataset.notes.append(f"{found}. Training uses them, but the mean return leaves them out.")
    if env and not isinstance(env.observation_space, gym.spaces.Box):  # with a Box, a scalar keeps its shape [1]
        return dataset.shaped_as(map_parts(np.shape, zero_observation(env.observation_space)))
    return dataset


def fitted_to(dataset: Dataset, spec: Spec, trained: RunFolder) -> Dataset:
    """`dataset` in the shapes and category numbers of a run's `spec`. Raises if the run's weights cannot take it."""
    if len(dataset.table.observation) in (0, len(spec.table.observation)) or not spec.table.observation:
        require_same_columns(dataset, trained)  # otherwise the shapes differ, which is the plainer message
        dataset = dataset.with_categories_of(spec.table)
    dataset = dataset.shaped_as(spec.observation_shape)
    require_data_fits(spec, dataset)
    return dataset


def require_same_columns(dataset: Dataset, trained: RunFolder) -> None:
    """The same columns in another order would fit every shape, and be silently wrong."""
    for role in ("observation", "action"):
        current = [normalize_name(name) for name in dataset.columns.get(role, [])]
        stored = [normalize_name(name) for name in trained.data_columns().get(role, [])]
        if current and stored and current != stored:
            shown = f"The run's {role} columns were {format_names(stored)}, and these are {format_names(current)}."
            moved = any(a != b and a in stored for a, b in zip(current, stored, strict=False))
            require(not moved, f"{shown}\nThey are in another order: list the run's order in env.columns.{role}.")
            warn(f"{shown} They are matched in that order.")


def generate_halfcheetah() -> None:
    """D4RL's recipe for `medium`: a million steps of a half-trained SAC policy's sampled actions."""

    def write(folder: Path) -> None:
        with compute_context(pick_device("cpu"), 1, 0), open_simulators("HalfCheetah-v5", {}, LOCAL_ENVS) as envs:
            policy, seeds = load_policy(BEHAVIOR_FILE), range(LOCAL_EPISODES)
            record_episodes(folder, HALFCHEETAH_LOCAL, policy, envs, seeds, Exploration(sampled=True))

    ensure_dataset(HALFCHEETAH_LOCAL, write)
