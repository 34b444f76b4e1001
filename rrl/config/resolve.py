"""Chooses the values that the user left null, once the data is open. docs/configuration.md has the table."""

import os
import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from rrl.config import Config, OnlineConfig, TaskInfo
from rrl.config.arguments import to_override
from rrl.core import UserError, require
from rrl.registry import ACTORS, ALGORITHMS, MEMORIES

MAX_BATCH_STEPS = 1_000_000
HOLDOUT = 0.1
FEWEST_UPDATES = 10_000
IMAGES_PER_UPDATE, FEWEST_IMAGE_UPDATES = 4, 1_000


def resolve(config: Config, task: TaskInfo, typed: Collection[str] = ()) -> Config:
    """The final config. `typed` are the keys that the user gave a value on the command line."""
    if config.model.state_shape not in (None, task.state_shape):
        problem = f"model.state_shape is {config.model.state_shape}, but ONE frame has shape {task.state_shape}"
        remedy = f"Use model.state_shape={to_override(task.state_shape)}, or leave it out."
        raise UserError(f"{problem}; the sequence length is no part of it. {remedy}")
    require(config.env.dataset or not config.eval.holdout, "eval.holdout is a share of env.dataset, and there is none.")
    if not task.discrete:
        config = config.with_values({"algo.memory_lr_scale": config.model.continuous_lr_scale}, only_nulls=True)
    values = _shared_choices(config, task) | config.algo.auto(task, config)
    if task.has_images and not config.is_online:  # in time a network learns even shifted images by heart
        most = max(round(task.logged_steps // IMAGES_PER_UPDATE, -2), FEWEST_IMAGE_UPDATES)
        values["train.steps"] = min(values["train.steps"], most)
        values |= {"eval.every": 1_000} if (config.train.steps or most) <= 10_000 else {}
    config = config.with_values(values, only_nulls=True)
    _require_model_fits(config, task)
    config = resolve_online(config, task, typed)
    config = config.with_values(config.model.auto(task, config), only_nulls=True)
    for key in config.unresolved_keys():
        raise UserError(f"{key} has no value. Give it one, or return it from auto(), along with super().auto()'s keys.")
    if not config.train.slice_steps and config.train.batch_size * task.longest_logged > MAX_BATCH_STEPS:
        problem = f"{config.train.batch_size} whole episodes of up to {task.longest_logged:,} steps exceed"
        raise UserError(f"{problem} a batch's limit of {MAX_BATCH_STEPS:,}. Lower train.batch_size or train.seq_len.")
    return config.with_values({"plugins": list(dict.fromkeys([*config.plugins, *used_plugins(config)]))})


def used_plugins(config: Config) -> list[str]:
    """The modules that define the run's algorithm, memory and actor, if they are not rrl's own."""
    ACTORS.get(config.model.actor)
    used = (ALGORITHMS, config.algo.name), (MEMORIES, config.model.name), (ACTORS, config.model.actor)
    return [module for registry, name in used for module in registry.plugin_of(name)]


def _require_model_fits(config: Config, task: TaskInfo) -> None:
    algo, model = config.algo, config.model
    if model.actor != "gaussian":
        require(not task.discrete, "model.actor applies to continuous actions, and these are discrete. Leave it out.")
        require(algo.any_actor, f"algo={algo.name} takes only model.actor=gaussian. Use bc, iql, td3_bc or cql.")
    if model.reads_rewards:
        problem = "needs model.previous_reward=false and model.target_return=null"
        require(not algo.needs_world and config.eval.method != "compare", f"A world {problem}.")
        require(not model.incremental, f"model.incremental {problem}.")
    if model.target_return is not None and hasattr(algo, "critic_lr"):
        raise UserError("model.target_return would show a critic the rewards that it must predict. Use algo=dt.")
    if config.env.privileged and config.env.corrupt.given and not config.env.observe:
        raise UserError("env.privileged shows critics what env.observe hides, and undoes no env.corrupt. Leave it out.")
    require(model.target_return is None or not config.is_online, "model.target_return needs whole logged episodes.")


def head_width(task: TaskInfo) -> int:
    return task.count_by_size(64, 128, 256, step=32)


def _shared_choices(config: Config, task: TaskInfo) -> dict[str, Any]:
    """The choices that hold unless the algorithm makes its own."""
    light = replace(task, size=0) if config.env.light else task
    steps = task.count_by_size(FEWEST_UPDATES, 16_000, 100_000, step=1_000)
    if task.logged_steps and not config.is_online:  # further updates would only learn a small log by heart
        steps = min(steps, max(round(task.logged_steps, -3), FEWEST_UPDATES))
    # The id is saved so that a resumed run is the same wandb run. Under wandb's own agent, the agent supplies it.
    wandb_id = (os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(8)
    return {
        "model.state_shape": task.state_shape,
        "model.hidden_size": light.count_by_size(64, 64, 128, step=16),
        "model.head_sizes": [head_width(task)] * 2,
        # The state of a delayed system is its last frame with the actions since.
        "model.previous_action": task.discrete or bool(config.model.incremental or config.env.corrupt.delay),
        "model.incremental": False,
        "train.batch_size": 8 if not config.train.slice_steps else light.count_by_size(32, 32, 64, step=8),
        "train.burn_in": 8,
        "train.steps": steps,
        "eval.every": task.count_by_size(1_000, 5_000, 5_000, step=1_000),
        "eval.holdout": HOLDOUT if config.eval.episodes and not task.step_limit else 0.0,
        "logger.id": wandb_id if config.logger.name == "wandb" else None,
    }


WARMUP = 1_000
REPLAY_FRAMES, REPLAY_BYTES = 1_000_000, 1 << 30


def require_training_source(config: Config, typed: Collection[str]) -> None:
    """Refuse a run that has nothing to learn from, or `typed` keys that it would ignore."""
    env, algo, offers = config.env, config.algo, "Name a preset, such as env=pendulum-mixed, or env.dataset=FILE."
    require(env.dataset or (env.id and config.is_online), f"There is no data. {offers}")
    if algo.needs_data and not (env.dataset or config.train.init_from):
        online = "To learn online, use algo=sac for continuous actions or algo=dqn for discrete ones."
        raise UserError(f"There is no data for algo={algo.name}. {offers}\n{online}")
    if algo.needs_world and (config.is_online or not env.dataset):
        raise UserError(
            f"algo={algo.name} learns from a log alone. Give it env.dataset, or use algo=sac to learn online."
        )
    for key in (
        key for key in typed if key.startswith("world.") and not algo.needs_world and config.eval.method == "rollout"
    ):
        raise UserError(
            f"{key} applies to algo=model_based. To train algo={algo.name} in a world, see docs/model_based.md."
        )
    if config.is_online and not algo.needs_rewards:
        remedy = "Give it env.dataset, and no online.* keys or train.env_steps, or use algo=sac or algo=dqn."
        raise UserError(f"algo={algo.name} would only copy itself online. {remedy}")
    require(env.id or not config.is_online, "Learning online needs a simulator. Add env.id=ID.")
    if {"train.steps", "train.env_steps"} <= set(typed) and config.train.env_steps is not None:
        raise UserError("train.steps and train.env_steps both set the run's length. Give one of them.")
    for key in typed:
        if not config.is_online and key != "online.enabled" and key.startswith(("online.", "train.env_steps")):
            remedy = "Leave it out, or start an online run: rrl train with online.enabled=true or train.init_from=RUN."
            raise UserError(f"{key} applies to online runs, and this one learns from {env.dataset} alone. {remedy}")


def resolve_online(config: Config, task: TaskInfo, typed: Collection[str]) -> Config:
    """Chooses the null `online.*` keys, and the number of updates where the run's length is in simulator steps."""
    if not config.is_online:
        return config.with_values({"online": OnlineConfig(), "train.env_steps": None})
    for key in ("online.epsilon", "online.epsilon_steps"):
        require(task.discrete or key not in typed, f"{key} applies to discrete actions only.")
    if not config.env.dataset and "online.data_share" in typed and config.online.data_share:
        raise UserError("online.data_share needs data to mix in. Add env.dataset, or leave it out.")
    budget = None if "train.steps" in typed else config.train.env_steps
    one_episode_each = config.env.num_envs * (task.step_limit + 1)
    values: dict[str, Any] = {
        "online.enabled": True,
        "online.warmup": min(WARMUP, budget // 4) if budget else WARMUP,
        "online.steps_per_update": 4.0 if task.discrete else 1.0,
        "online.replay_size": max(min(REPLAY_FRAMES, REPLAY_BYTES // task.frame_bytes), one_episode_each),
        "online.data_share": 0.5 if config.env.dataset else 0.0,
    }
    if task.discrete:
        values |= {"online.epsilon": 0.05, "online.epsilon_steps": 0 if config.train.init_from else 10_000}
    config = config.with_values(values, only_nulls=True)
    if (config.online.replay_size or 0) < (one_episode_each if task.has_time_limit else 2 * config.env.num_envs):
        problem = f"online.replay_size must hold a whole episode for each of the {config.env.num_envs} simulators"
        raise UserError(f"{problem}. Use {one_episode_each} or more.")
    return with_step_budget(config, budget)


def with_step_budget(config: Config, env_steps: int | None) -> Config:
    warmup = config.online.warmup or 0
    require(not env_steps or env_steps > warmup, f"train.env_steps must be more than online.warmup, which is {warmup}.")
    steps = config.online.updates_for(env_steps) if env_steps else config.train.steps
    return config.with_values({"train.env_steps": env_steps, "train.steps": steps})
