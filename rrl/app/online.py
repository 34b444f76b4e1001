"""Settles whether a run is online, and the settings that only then apply."""

from collections.abc import Collection

import gymnasium as gym

from rrl.algos import ALGORITHMS
from rrl.app.schema import Config
from rrl.data.ring import frame_bytes
from rrl.envs.make import time_limit
from rrl.envs.spaces import blank
from rrl.errors import require
from rrl.runtime.collector import OnlineConfig
from rrl.runtime.player import step_limit
from rrl.types import Spec

WARMUP = 1_000
REPLAY_ROWS, REPLAY_BYTES = 1_000_000, 1 << 30
FOR_CONTINUOUS = {"steps_per_update": 1.0}
FOR_DISCRETE = {"steps_per_update": 4.0, "epsilon": 0.05, "epsilon_steps": 10_000}


def is_online(config: Config) -> bool:
    if config.online.enabled is not None:
        return config.online.enabled
    return config.env.dataset is None or bool(config.train.env_steps and config.train.init_from)


def require_a_source(config: Config, typed: Collection[str]) -> None:
    """Refuse a run with nothing to learn from, or with `typed` keys that it would ignore."""
    env, offers = config.env, "Name a preset, such as env=pendulum-mixed, or env.dataset=FILE."
    require(env.dataset or (env.id and is_online(config)), f"There is no data. {offers}")
    require(
        env.dataset or config.train.init_from or not ALGORITHMS[config.algo.name].needs_data,
        f"There is no data for algo={config.algo.name}. {offers}\n"
        "To learn online, use algo=sac for continuous actions or algo=dqn for discrete ones.",
    )
    require(
        ALGORITHMS[config.algo.name].needs_rewards or not is_online(config),
        f"algo={config.algo.name} would only copy itself online. Give it env.dataset, and no online.* keys or "
        "train.env_steps, or use algo=sac or algo=dqn.",
    )
    require(env.id or not is_online(config), "Learning online needs a simulator. Add env.id=ID.")
    require(
        not {"train.steps", "train.env_steps"} <= set(typed) or config.train.env_steps is None,
        "train.steps and train.env_steps both set the run's length. Give one of them.",
    )
    for key in typed:
        require(
            is_online(config) or key == "online.enabled" or not key.startswith(("online.", "train.env_steps")),
            f"{key} applies to online runs, and this one learns from {env.dataset} alone. "
            "Leave it out, or start an online run: rrl train with online.enabled=true or train.init_from=RUN.",
        )


def fill(config: Config, spec: Spec, env: gym.Env | None, typed: Collection[str]) -> None:
    """Choose the `online.*` keys that are null, and the number of updates where the budget is in steps."""
    online, train = config.online, config.train
    if not (env and is_online(config)):
        config.online, train.env_steps = OnlineConfig(), None
        return
    for key in ("epsilon", "epsilon_steps"):
        require(spec.discrete or f"online.{key}" not in typed, f"online.{key} applies to discrete actions only.")
    require(
        config.env.dataset or "online.data_share" not in typed or not online.data_share,
        "online.data_share needs data to mix in. Add env.dataset, or leave it out.",
    )
    budget = None if "train.steps" in typed else train.env_steps
    fitting = min(REPLAY_ROWS, REPLAY_BYTES // frame_bytes(spec.tensors(blank(env.observation_space))))
    longest = config.env.num_envs * (step_limit(env) + 1)
    choices = {
        **(FOR_DISCRETE if spec.discrete else FOR_CONTINUOUS),
        **({"epsilon_steps": 0} if spec.discrete and train.init_from else {}),
        "enabled": True,
        "warmup": min(WARMUP, budget // 4) if budget else WARMUP,
        "replay_size": max(fitting, longest),
        "data_share": 0.5 if config.env.dataset else 0.0,
    }
    vars(online).update({key: value for key, value in choices.items() if getattr(online, key) is None})
    require(
        int(online.replay_size or 0) >= (longest if time_limit(env) else 2 * config.env.num_envs),
        f"online.replay_size must hold a whole episode for each of the {config.env.num_envs} simulators. "
        f"Use {longest} or more.",
    )
    set_budget(config, budget)


def set_budget(config: Config, env_steps: int | None) -> None:
    config.train.env_steps = env_steps
    if env_steps:
        warmup = config.online.warmup or 0
        require(env_steps > warmup, f"train.env_steps must be more than online.warmup, which is {warmup}.")
        config.train.steps = config.online.updates_for(env_steps)
