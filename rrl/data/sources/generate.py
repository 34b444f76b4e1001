"""The small data sets that rrl records on first use, as ordinary Minari sets."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from minari.data_collector import EpisodeBuffer
from tqdm import trange

from rrl.data.sources.minari_writer import write_set
from rrl.envs import make_env, tmaze


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pendulum: pump in the energy of the upright rest, then hold it there."""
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
    controller: Callable[[np.ndarray], Any]
    random_share: float  # of the actions are drawn uniformly instead
    episodes: int
    kwargs: Mapping[str, int] = {}


# Runs are resumed against these sets, so a changed recipe needs a new version in its id.
RECIPES = {
    "rrl/pendulum/mixed-v0": Recipe("Pendulum-v1", swing_up, random_share=0.6, episodes=200),
    "rrl/pendulum/random-v0": Recipe("Pendulum-v1", swing_up, random_share=1.0, episodes=200),
    "rrl/cartpole/mixed-v0": Recipe("CartPole-v1", balance, random_share=0.6, episodes=400),
}
HALFCHEETAH_LOCAL = "rrl/halfcheetah/medium-local-v0"  # played by a network, in rrl.runtime.recording
TMAZE = re.compile(r"rrl/tmaze/length-(?P<length>[0-9]{1,9})-distractors-(?P<distractors>[0-9]{1,9})-v0")


def recipe_for(dataset_id: str) -> Recipe | None:
    if not (match := TMAZE.fullmatch(dataset_id)):
        return RECIPES.get(dataset_id)
    kwargs = {key: int(text) for key, text in match.groupdict().items()}
    return Recipe("TMaze-v0", partial(tmaze.guess, rng=np.random.default_rng(1)), 0.0, 200, kwargs)


def local_offer(name: str) -> str:
    """One of the remedies for a failed download."""
    similar = name in ("mujoco/halfcheetah/medium-v0", "halfcheetah-medium-v2")
    return "use similar data with `rrl train algo=cql env=halfcheetah-medium-local`, " if similar else ""


def generate_dataset(dataset_id: str, folder: Path) -> None:
    """Write the set's `data` folder."""
    recipe = recipe_for(dataset_id)
    assert recipe
    description = f"A scripted controller whose action is random with probability {recipe.random_share}."
    with make_env(recipe.env_id, dict(recipe.kwargs)) as env:
        write_set(folder, dataset_id, env, _record(env, recipe, f"Generating {dataset_id}"), description)


def _record(env: gym.Env, recipe: Recipe, title: str) -> Iterator[EpisodeBuffer]:
    rng = np.random.default_rng(0)
    env.action_space.seed(1)
    for seed in trange(recipe.episodes, desc=title, unit="episode", leave=False, disable=None):
        observations, steps, done = [env.reset(seed=seed)[0]], [], False
        while not done:
            explore = rng.random() < recipe.random_share
            action = env.action_space.sample() if explore else recipe.controller(observations[-1])
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
            done = terminated or truncated
        actions, rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
        yield EpisodeBuffer(
            seed=seed,
            observations=np.array(observations),
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
        )
