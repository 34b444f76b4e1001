"""A world as a Gymnasium environment: `gymnasium.make("rrl:World-v0", path="worlds/plant")`."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rrl.config import EnvConfig
from rrl.config.check import build_section
from rrl.core import format_names, require, warn
from rrl.data.prepare import require_data_fits
from rrl.data.sources import absolute_name, load_dataset
from rrl.runtime import seeded
from rrl.sim.controller import Controller
from rrl.sim.gain import EPISODE_STEPS
from rrl.sim.log import Log
from rrl.sim.plant import Plant
from rrl.sim.simulate import Scenarios, simulate
from rrl.world.stored import World, load_world, world_file


class WorldEnv(gym.Env):
    """An episode starts from a logged history, keeps one member of the ensemble, and replays the log's other inputs.

    The log is read from where it lay when the world was fitted, or from `dataset`.
    """

    def __init__(self, path: str | os.PathLike[str], dataset: str | os.PathLike[str] | None = None) -> None:
        world = load_world(path)
        env = build_section(EnvConfig, {key: it for key, it in world.task.items() if key in EnvConfig.defaults()})
        log = world.log if world.log and not dataset else read_log(world, env, dataset, world_file(path))
        self.plant, model = Plant(world.model, log, env, world.outcomes), world.model
        has_reward = self.plant.objective.reward_formula or model.roles.learns_reward
        require(has_reward, f"The world in {path} has no reward. Fit it again with env.reward=FORMULA.")
        if unclear := [name for name, it in zip(model.action_names, world.effects.identified, strict=True) if not it]:
            warn(f"The effect of {format_names(unclear)} is not identified, so do not trust a policy from this world.")
        self.length = min(EPISODE_STEPS, log.typical_length)
        self.starts, limits = log.steps(after=self.length), model.spec.amounts
        low, high = (np.array(bound, np.float32).reshape(limits.shape or 1) for bound in (limits.low, limits.high))
        self.action_space, self.observation_space = (
            gym.spaces.Box(low, high),
            gym.spaces.Box(*self._bounds(), dtype=log.observations.numpy().dtype),
        )

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        plant, model = self.plant, self.plant.model
        logged = torch.stack([*plant.log.observations.aminmax(dim=0)])
        actions = torch.tensor([[-1.0], [1.0]]).expand(-1, plant.spec.actions.size)
        simulated = plant.observation(torch.stack([model.low, model.high]), actions, logged)
        low, high = torch.cat([logged, simulated]).aminmax(dim=0)
        margin = 1.01 * (high - low) + 1e-3 * (1 + high.abs())
        return (low - margin).numpy(), (high + margin).numpy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        plant, model, rng, self.steps = self.plant, self.plant.model, self.np_random, 0
        frame, member = self.starts[[rng.integers(len(self.starts))]], torch.tensor([rng.integers(model.members)])
        self.scenario = Scenarios.at(plant, frame, member)
        with seeded(frame.device, int(rng.integers(2**62))):
            self.noise = model.noise(plant.log, frame, self.length, expected=False)
        is_known = torch.tensor([entry in model.known for entry in range(len(model.names))])
        return torch.where(is_known, self.scenario.observations[0, -1], model.typical).numpy(), {}

    @torch.no_grad()
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        limits, at = self.plant.spec.amounts, min(self.steps, self.length - 1)
        if np.size(action) != limits.size or not np.isfinite(action).all():
            raise ValueError(f"The action must be {limits.size} finite numbers, not {action}.")
        command = limits.to_unit(torch.tensor(np.asarray(action, np.float32)).reshape(1, 1, -1))
        played = simulate(self.plant, Controller(), self.scenario, 1, command, self.noise[:, at:])
        self.scenario, self.steps, end = played.after, self.steps + 1, float(played.ends)
        terminated = bool(self.np_random.random() < end)
        reward = float(played.rewards) + self.plant.end_cost * (end - terminated)  # the cost, and not its expectation
        return played.observations[0, -1].numpy().copy(), reward, terminated, self.steps >= self.length, {}


def read_log(world: World, env: EnvConfig, given: str | os.PathLike[str] | None, file: Path) -> Log:
    name, spec = os.fspath(given or str(env.dataset)), world.model.spec
    if not given and (path := Path(absolute_name(name))).is_absolute() and not path.parent.joinpath(path.name).exists():
        beside = file.absolute().parent.parent / path.name  # where `data=` was saved, if the folder has moved
        name = str(beside) if beside.exists() else name
        problem = f"A world holds no copy of its log, and {path} is gone"
        require(beside.exists() or "*" in name, f"{problem}. Name the log: env.kwargs.dataset=FILE.")
    dataset = load_dataset(name, world.task.get("time_limit"), env).shaped_as(spec.observation_shape)
    require_data_fits(spec, dataset := dataset.with_categories_of(spec.table))
    return Log.of(dataset, spec)
