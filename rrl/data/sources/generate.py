"""Records Minari sets: writes episodes in that format, and generates rrl's small built-in sets on first use."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import minari
import numpy as np
from filelock import FileLock
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path
from tqdm import trange

from rrl.core import UserError, atomic_write
from rrl.core.observations import flatten
from rrl.core.storage import require_room
from rrl.envs import building, dmsd, industrial, make_env, tmaze
from rrl.envs.spaces import is_text_space, leaf_spaces, unflatten


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pendulum: add energy until it can just reach the top, then balance it there."""
    cos, sin, velocity = observation
    if cos > 0.9:
        torque = -10 * np.arctan2(sin, cos) - 2 * velocity
    else:
        missing_energy = 15 * (1 - cos) - velocity**2 / 2
        torque = missing_energy * (1 if velocity >= 0 else -1)
    return np.array([np.clip(torque, -2, 2)], dtype=np.float32)


def balance(observation: np.ndarray) -> np.ndarray:
    """CartPole: push the cart under the pole, and lean it towards the middle."""
    return np.array(int(observation @ np.array([0.1, 0.3, 3.0, 1.0]) > 0))


class Recipe(NamedTuple):
    env_id: str
    controller: Callable[..., Any] | None  # None where every action is random
    random_share: float  # the probability of a uniformly random action instead of the controller's
    episodes: int
    kwargs: Mapping[str, int] = {}
    stateful: bool = False  # if so, `controller` takes nothing, and makes a new controller for each episode


# Runs are resumed against these sets, so a changed recipe needs a new version in its id.
RECIPES = {
    "rrl/pendulum/mixed-v0": Recipe("Pendulum-v1", swing_up, random_share=0.6, episodes=200),
    "rrl/pendulum/random-v0": Recipe("Pendulum-v1", swing_up, random_share=1.0, episodes=200),
    "rrl/cartpole/mixed-v0": Recipe("CartPole-v1", balance, random_share=0.6, episodes=400),
    "rrl/dmsd/pid-v0": Recipe("rrl/DMSD-v0", dmsd.pid_controller, random_share=0.0, episodes=1000, stateful=True),
    "rrl/industrial/bad-v0": Recipe("rrl/Industrial-v0", partial(industrial.steer_towards, level=100), 0.2, 100),
    "rrl/industrial/mediocre-v0": Recipe("rrl/Industrial-v0", partial(industrial.steer_towards, level=25), 0.2, 100),
}
POPGYM = {  # the Easy level of each task, and its episodes
    "repeat-first": ("RepeatFirst", 1000),
    "repeat-previous": ("RepeatPrevious", 1000),
    "count-recall": ("CountRecall", 2000),
    "noisy-position-only-cartpole": ("NoisyPositionOnlyCartPole", 2000),
    "position-only-cartpole": ("PositionOnlyCartPole", 2000),
    "multiarmed-bandit": ("MultiarmedBandit", 1000),
}
RECIPES |= {
    f"rrl/popgym/{name}-random-v0": Recipe(f"popgym:popgym-{task}Easy-v0", None, 1.0, episodes)
    for name, (task, episodes) in POPGYM.items()
}
# Raw logs, by whether operators intervene in them.
BUILDING_LOGS = {"rrl/building/year-v0": True, "rrl/building/undisturbed-v0": False}
HALFCHEETAH_LOCAL = "rrl/halfcheetah/medium-local-v0"  # recorded with a policy network, in rrl.commands.job.inputs
HDF5_OVERHEAD, BATCH_BYTES = 1 << 15, 1 << 22  # the most that an array adds to its values; and what is written at once
LONGEST_TEXT = 1_000  # the most characters in a stored text observation
TMAZE = re.compile(r"rrl/tmaze/length-(?P<length>[0-9]{1,9})-distractors-(?P<distractors>[0-9]{1,9})-v0")


def recipe_for(dataset_id: str) -> Recipe | None:
    if not (match := TMAZE.fullmatch(dataset_id)):
        return RECIPES.get(dataset_id)
    kwargs = {key: int(text) for key, text in match.groupdict().items()}
    return Recipe("TMaze-v0", partial(tmaze.guess, rng=np.random.default_rng(1)), 0.0, 200, kwargs)


def local_alternative(name: str) -> str:
    """For a failed download's message: suggests a similar set that rrl can generate, if there is one."""
    similar = name in ("mujoco/halfcheetah/medium-v0", "halfcheetah-medium-v2")
    return "use similar data with `rrl train algo=cql env=halfcheetah-medium-local`, " if similar else ""


def generate_dataset(dataset_id: str, folder: Path) -> None:
    """Write the set's `data` folder."""
    recipe = recipe_for(dataset_id)
    assert recipe
    description = f"A scripted controller whose action is random with probability {recipe.random_share}."
    description = description if recipe.controller else "Uniformly random actions."
    with make_env(recipe.env_id, dict(recipe.kwargs)) as env:
        write_set(folder, dataset_id, env, _record(env, recipe, f"Generating {dataset_id}"), description)


def building_log(dataset_id: str) -> Path:
    """The CSV file, which lies among the Minari sets, and is written on first use."""
    path = get_dataset_path(dataset_id) / "historian.csv"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")), atomic_write(path) as file:
            rows = building.historian_rows(building.STEPS_IN_YEAR, 0, BUILDING_LOGS[dataset_id])
            file.write("".join(",".join(row) + "\n" for row in [building.HEADER, *rows]).encode())
    return path


def _record(env: gym.Env, recipe: Recipe, title: str) -> Iterator[EpisodeBuffer]:
    rng = np.random.default_rng(0)
    env.action_space.seed(1)
    for seed in trange(recipe.episodes, desc=title, unit="episode", leave=False, disable=None):
        observations, steps, done = [np.copy(env.reset(seed=seed)[0])], [], False
        controller = recipe.controller() if recipe.controller and recipe.stateful else recipe.controller
        while not done:
            explore = rng.random() < recipe.random_share
            action = env.action_space.sample() if explore or not controller else controller(observations[-1])
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(np.copy(observation))  # a simulator may reuse its array
            steps.append((action, reward, terminated, truncated))
            done = terminated or truncated
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        arrays = {name: np.array(column) for name, column in columns}
        yield EpisodeBuffer(seed=seed, observations=np.array(observations), **arrays)


def write_set(folder: Path, dataset_id: str, env: gym.Env, episodes: Iterable[EpisodeBuffer], description: str) -> None:
    """`folder` becomes the set's `data` folder. Episodes are written as they come, and images without loss."""
    folder.mkdir(parents=True)
    observation_space, spec = _storable_space(env.observation_space), _storable_spec(env.spec)
    require_room(file := folder / "main_data.hdf5", HDF5_OVERHEAD)
    storage = MinariStorage.new(folder, observation_space, env.action_space, spec, jpeg_encoding=False)
    for batch, size in _batches(episodes):
        require_room(file, 2 * size)
        storage.update_episodes(batch)
    metadata = {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
    storage.update_metadata(metadata)


def _batches(episodes: Iterable[EpisodeBuffer]) -> Iterator[tuple[list[EpisodeBuffer], int]]:
    """A few episodes at a time, with about the bytes that they take in the file."""
    batch, size = [], 0
    for episode in episodes:
        parts = [*flatten(episode.observations).values(), episode.actions, episode.rewards]
        batch.append(episode)
        if (size := size + sum(np.asarray(part).nbytes + HDF5_OVERHEAD for part in parts)) > BATCH_BYTES:
            yield batch, size
            batch, size = [], 0
    yield batch, size


def _storable_space(space: gym.Space) -> gym.Space:
    """Replace every text space with Gymnasium's `Text`, the only kind that Minari can store."""
    text = gym.spaces.Text(LONGEST_TEXT, min_length=0, charset="".join(map(chr, range(32, 127))))
    parts = {name: text if is_text_space(part) else part for name, part in leaf_spaces(space).items()}
    return unflatten(space, parts, _dict_space, gym.spaces.Tuple)


def _dict_space(parts: list[tuple[str, gym.Space]]) -> gym.spaces.Dict:
    for key, _ in parts:
        if not isinstance(key, str) or "/" in key:
            raise UserError(f"Minari cannot store the observation's key {key!r}. Rename it to text with no slash.")
    return gym.spaces.Dict(parts)


def _storable_spec(spec: EnvSpec | None) -> EnvSpec | None:
    """A simulator that was registered by a function, or with objects for arguments, is recorded by its id alone."""
    try:
        spec and spec.to_json()
    except (TypeError, ValueError):
        return spec and replace(EnvSpec(spec.id), max_episode_steps=spec.max_episode_steps)
    return spec
