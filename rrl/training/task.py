"""What a run learns from and is evaluated on."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from gymnasium import Env

from rrl.config import Config, ModelConfig, TaskInfo
from rrl.core.observations import Observation, map_parts
from rrl.data import Dataset, Episodes, ScoreScale, Spec, measure_scales
from rrl.data.corrupt import Corruption, clean_units
from rrl.data.prepare import simulator_reward
from rrl.data.replay import frame_bytes
from rrl.data.sources import d4rl
from rrl.deploy.policy import Exploration, Policy
from rrl.envs import simulators, time_limit, zero_observation
from rrl.nn import Actor
from rrl.runs import data_return
from rrl.runtime import seeded
from rrl.task.formulas import BoundFormula
from rrl.training.play import step_limit
from rrl.training.play.player import Player, to_logged_episodes

RANDOM_STEPS = 1_000
SAME_LIMIT = 0.02  # time limits within this share of each other count as the same


@dataclass(frozen=True)
class Task:
    spec: Spec
    device: torch.device
    dataset: Dataset | None = None
    env: Env | None = None  # closed: it only supplies the spaces and the time limit
    score_scale: ScoreScale | None = None
    data_summary: dict[str, Any] | None = None  # the `dataset` entry of result.json
    reward: BoundFormula | None = None  # replaces the simulator's
    corruption: Corruption | None = None  # of the simulator's observations. `dataset` has had it already

    def corrupted(self, config: Config) -> "Task":
        """With `env.corrupt` applied. Unless the spec has its units, the clean data or random play gives them."""
        if not config.env.corrupt.given:
            return self
        spec, data = self.spec, self.dataset
        if not spec.clean:
            episodes = data.shaped_as(spec.observation_shape).episodes if data else _random_play(config, spec)
            spec = replace(spec, clean=clean_units(spec, measure_scales(episodes, spec), has_data=bool(data)))
        corruption = Corruption(config.env.corrupt, spec)
        data = data and replace(data, episodes=corruption.of_episodes(data.episodes, config.seed))
        return replace(self, spec=spec, dataset=data, corruption=corruption)

    @staticmethod
    def for_training(config: Config, spec: Spec, device: torch.device, data: Dataset | None, env: Env | None) -> "Task":
        scale = d4rl.SCALES[config.env.d4rl_scale] if config.env.d4rl_scale else data.score_scale if data else None
        scale, reward = (
            None if config.env.reward else scale,
            simulator_reward(config.env, spec, config.is_online) if env else None,
        )
        if not data:
            return Task(spec, device, None, env, scale, reward=reward).corrupted(config)
        episodes, summary = data.episodes, dict[str, Any](id=config.env.dataset, sha256=data.sha256)
        summary |= {"episodes": len(episodes.lengths), "steps": len(episodes.rewards)}
        summary["return_mean"] = float(episodes.whole_returns.mean()) if data.has_rewards else None
        summary |= {} if data.success_rate is None else {"success_rate": data.success_rate}
        summary |= {"columns": data.columns} if "action" in data.columns else {}
        is_cut = ~episodes.ends_terminated & ~episodes.fragments
        is_cut[-1] &= len(is_cut) == 1  # the file's end may have cut the last episode
        cut_short = episodes.lengths[is_cut]
        summary["truncated_steps"] = float(cut_short.mean()) if len(cut_short) else None
        return Task(spec, device, data, env, scale, with_time_limits(summary, env), reward).corrupted(config)

    @property
    def data_return(self) -> float | None:
        return data_return({"dataset": self.data_summary})

    def info(self) -> TaskInfo:
        spec, env = self.spec, self.env
        return TaskInfo(
            size=spec.size,
            discrete=spec.discrete,
            action_size=spec.actions.size,
            state_shape=map_parts(list, spec.state_shape),
            longest_logged=int(self.dataset.episodes.lengths.max()) if self.dataset else 0,
            step_limit=step_limit(env) if env else 0,
            has_time_limit=bool(time_limit(env)),
            frame_bytes=frame_bytes(spec.tensors(example_observation(env, spec))) if env else 1,
            logged_steps=len(self.dataset.episodes.rewards) if self.dataset else 0,
            has_images=bool(spec.images),
            best_return=float(self.dataset.episodes.whole_returns.max()) if self.dataset else None,
        )


def _random_play(config: Config, spec: Spec) -> Episodes:
    """Seeded alike for every run, so that the seeds of a sweep get the same amount of noise."""
    plain = ModelConfig(name="mlp", hidden_size=2, head_sizes=[2], previous_action=False, incremental=False)
    with seeded(torch.device("cpu"), 0), simulators(config.env, 1, None) as envs:
        player, episodes = Player(Policy.of(Actor(spec, plain)), envs, count()), dict[int, Any]()
        for _ in range(RANDOM_STEPS):
            episodes |= {it.seed: it for it in player.step(Exploration(random_share=1.0)).values()}
    played = to_logged_episodes(list(episodes.values()))
    return Dataset(played, "").shaped_as(spec.observation_shape).episodes


def with_time_limits(summary: dict[str, Any], env: Env | None) -> dict[str, Any]:
    """The data's summary, with `time_limits` if its episodes are cut off at another length than the simulator's."""
    logged, limit = summary.get("truncated_steps"), env and time_limit(env)
    differ = logged and limit and abs(logged - limit) > max(1, SAME_LIMIT * limit)
    own = {key: value for key, value in summary.items() if key != "time_limits"}
    return own | ({"time_limits": {"data": logged, "simulator": limit}} if differ else {})


def example_observation(env: Env, spec: Spec) -> Observation:
    """Zeros in the simulator's types and the spec's shape. A table gives a single number an axis of its own."""
    return map_parts(np.reshape, zero_observation(env.observation_space), spec.observation_shape)
