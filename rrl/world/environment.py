"""A world as a Gymnasium environment: `gymnasium.make("rrl:World-v0", path="worlds/plant")`."""

import os
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rrl.core import require
from rrl.world.objective import Objective
from rrl.world.stored import load_world

MAX_STEPS = 1_000


class WorldEnv(gym.Env):
    """An episode starts from a logged history, keeps one member of the ensemble, and replays the exogenous inputs."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        world = load_world(path)
        self.model, self.log, layout = world.model, world.log, world.model.layout
        self.objective, self.actions = Objective(world.task, layout.spec, layout.known), layout.spec.amounts
        has_reward = self.objective.reward_formula or layout.learns_reward
        require(has_reward, f"The world in {path} has no reward. Fit it again with env.reward=FORMULA.")
        self.length = min(MAX_STEPS, self.log.typical_length)
        self.starts = self.log.steps(after=self.length)
        low, high = (
            np.array(bound, np.float32).reshape(self.actions.shape or 1)
            for bound in (self.actions.low, self.actions.high)
        )
        self.action_space = gym.spaces.Box(low, high)
        self.observation_space = gym.spaces.Box(*self._bounds())

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        model, count = self.model, self.model.outputs
        bounds = torch.stack([*self.log.observations.aminmax(dim=0), model.typical])
        learned = torch.stack([model.low, model.high, model.high]) * model.std[:count] + model.mean[:count]
        bounds[:, list(model.layout.learned)] = learned
        for entry, least, most in zip(self.actions.actuator, self.actions.low, self.actions.high, strict=False):
            bounds[:2, entry] = torch.stack([bounds[0, entry].clamp(max=least), bounds[1, entry].clamp(min=most)])
        low, high = bounds.aminmax(dim=0)
        margin = 1.01 * (high - low) + 1e-3 * (1 + high.abs())
        return (low - margin).numpy(), (high + margin).numpy()

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        log, self.steps = self.log, 0
        self.frame = self.starts[[self.np_random.integers(len(self.starts))]]
        self.member = int(self.np_random.integers(self.model.architecture.members))
        recent = log.around(self.frame, -self.objective.lookback, 1)
        self.state, self.applied = self.model.start(log, self.frame), log.actions[recent]
        is_known = torch.tensor([entry in self.model.layout.known for entry in range(self.model.layout.size)])
        self.seen = torch.where(is_known, log.observations[recent], self.model.typical)
        return self.seen[0, -1].numpy().copy(), {}

    @torch.no_grad()
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        model, spec = self.model, self.model.layout.spec
        if np.size(action) != self.actions.size or not np.isfinite(action).all():
            raise ValueError(f"The action must be {self.actions.size} finite numbers, not {action}.")
        unit = self.actions.to_unit(torch.tensor(np.asarray(action, np.float32)).reshape(1, -1))
        if spec.limits_rate:
            position = spec.actuator_position(self.seen[:, -1], self.applied[:, -1], torch.tensor([self.steps > 0]))
            unit = unit.clamp(*self.actions.reach(*position))
        change, noise, learned, end = (
            it[self.member] for it in model.predict(self.state["window"], self.state.get("belief"), unit)
        )
        change = change + noise * torch.as_tensor(self.np_random.standard_normal(model.outputs, np.float32))
        self.frame, self.steps = self.log.around(self.frame, 1, 2)[:, 0], self.steps + 1
        self.state, observation = model.advance(self.state, change, unit, self.log.observations[self.frame])
        seen, applied = torch.cat([self.seen, observation[:, None]], 1), torch.cat([self.applied, unit[:, None]], 1)
        reward = self.objective.rewards(seen, self.actions.to_user_units(applied).reshape(applied.shape), learned)
        self.seen, self.applied = seen[:, 1:], applied[:, 1:]
        terminated = bool(self.np_random.random() < end)
        return observation[0].numpy().copy(), float(reward), terminated, self.steps >= self.length, {}
