"""`rrl eval eval.method=fqe`: a policy's value from logs alone."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rrl.analysis.valuation import Plan, fitted_value
from rrl.app import auto
from rrl.app.opening import open_data, quiet_simulator, require_same_columns
from rrl.app.schema import Config
from rrl.app.trained import open_run
from rrl.data.episodes import Dataset, Episodes
from rrl.data.frame_spec import describe_frames
from rrl.data.sources import is_table
from rrl.data.spec import require_data_fits
from rrl.errors import noting, require, say, warn
from rrl.nn.encoder import ModelConfig
from rrl.observations import each
from rrl.policy import Policy
from rrl.runtime.device import compute, default_threads, pick_device
from rrl.types import Spec

KEYS = (
    *("run", "json", "eval.method", "eval.updates", "algo.gamma", "seed", "device", "train.threads"),
    *("env.dataset", "env.columns", "env.ends", "env.id", "env.kwargs"),
)
UPDATES, UPDATES_ON_LONG_EPISODES = 10_000, 1_500
ROWS, SHORT_EPISODE, SLICE = 32, 32, 8


def evaluate(values: dict[str, Any]) -> dict[str, Any]:
    folder, config, policy = open_run({"device": "auto"} | values, "eval", simulated=False)
    require(config.env.dataset, "This run learned online, so name the logs to judge it by: env.dataset=FILE.")
    if not is_table(str(config.env.dataset)) and not any(key.startswith(("env.columns", "env.ends")) for key in values):
        config.env.columns = config.env.ends = None  # those of the run's own table
    device = pick_device(config.device)
    env = quiet_simulator(config.env)
    dataset = open_data(config.env, env, "Fitted Q evaluation").shaped_as(policy.spec.observation_shape)
    for note in dataset.notes:
        say(note)
    require_data_fits(policy.spec, dataset)
    require_same_columns(dataset, folder)
    return estimate(config, policy, dataset, env, device)


def require_logs(config: Config) -> None:
    """For a run that is to end with an estimate."""
    fitted = config.eval.method == "fqe"
    require(config.env.dataset or not fitted, "eval.method=fqe judges a policy by env.dataset, and there is none.")


def estimate(
    config: Config, policy: Policy, dataset: Dataset, env: gym.Env | None, device: torch.device
) -> dict[str, Any]:
    dataset = dataset.shaped_as(policy.spec.observation_shape)
    spec, episodes = policy.spec, dataset.episodes
    if spec.observe:  # what the policy was not shown may still have moved the behaviour and the rewards
        example = each(lambda part: np.asarray(part[0]), episodes.observations)
        spec = describe_frames(example, (env or dataset).observation_space, None, spec.actions)
    plan = _plan(config, spec, episodes)
    plan = plan._replace(updates=config.eval.updates or plan.updates)
    threads = config.train.threads or default_threads(auto.is_small(spec))
    with compute(device, threads, config.seed), noting() as warnings:
        result = fitted_value(policy, episodes, spec, plan, device)
    for warning in warnings:
        warn(warning)
    return result | {"episodes": len(episodes.lengths), "warnings": warnings}


def rows(result: dict[str, Any]) -> dict[str, str]:
    low, high = result["value_interval"]
    return {
        "policy's value": f"{result['value']:.4g}, discounted by {result['gamma']:g} from an episode's start",
        "interval": f"{low:.4g} to {high:.4g}, for the luck of {result['episodes']:,} episodes and the fit's drift",
        "not in the interval": "errors of the network, actions that the logs lack, causes that were not logged",
        "behaviour's value": f"{result['behavior_value']:.4g}, or {result['logged_value']:.4g} up to the time limits",
    }


def _plan(config: Config, spec: Spec, episodes: Episodes) -> Plan:
    """The critic always has a memory, which reaches at least as far back as the policy's was trained to."""
    longest, train, width = int(episodes.lengths.max()), config.train, 64 if auto.is_small(spec) else 128
    model = ModelConfig("lstm", None, width, 1, [128, 128], differences=True, previous_action=True, layer_norm=True)
    if longest <= SHORT_EPISODE:
        return Plan(model, ROWS, None, 0, config.algo.gamma, UPDATES)
    if not train.slice_steps:
        model = replace(model, name="mingru", hidden_size=config.model.hidden_size, timescale=min(10 * longest, 1e7))
        return Plan(model, auto.WHOLE_EPISODES, None, 0, config.algo.gamma, UPDATES_ON_LONG_EPISODES)
    return Plan(model, ROWS, SLICE, max(SLICE, train.burn_in + train.slice_steps - SLICE), config.algo.gamma, UPDATES)
