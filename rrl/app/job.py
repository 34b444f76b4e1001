"""What `train` and `resume` share: opening the data and the simulators, and running the loop on them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import gymnasium as gym
import torch

from rrl.algos import make_learner
from rrl.app import auto
from rrl.app.schema import Config
from rrl.app.settings import to_yaml
from rrl.app.summary import announce, conclude
from rrl.data import d4rl
from rrl.data.episodes import Dataset
from rrl.data.replay import Replay
from rrl.data.sources import absolute, load_dataset
from rrl.envs.make import SimulatorMissing, make_env, time_limit, try_one_step
from rrl.errors import UserError, pasteable, say, warn
from rrl.runtime.device import compute, default_threads
from rrl.runtime.loop import Loop
from rrl.runtime.record import Task
from rrl.runtime.run_folder import RunFolder
from rrl.storage import write_text
from rrl.types import Scales, Spec


@contextmanager
def simulators(config: Config, count: int) -> Iterator[list[gym.Env]]:
    with ExitStack() as stack:
        yield [stack.enter_context(make_env(str(config.env.id), config.env.kwargs)) for _ in range(count)]


def open_data(config: Config) -> tuple[Dataset, gym.Env | None]:
    """The data, and a closed simulator to take spaces and the time limit from, if there is one."""
    env, missing = None, None
    if config.env.id is not None:
        try:
            with simulators(config, 1) as (env,):
                if config.eval.episodes:
                    try_one_step(env, config.env.id)
        except SimulatorMissing as error:
            missing = error
    dataset = load_dataset(str(config.env.dataset), time_limit(env))
    if missing:
        # The id that the data itself records is no typing mistake.
        if str(config.env.id).split(":")[-1] != dataset.env_id:
            raise UserError(str(missing)) from missing
        warn(f"Evaluation is off, because {missing}")
    elif env is None:
        recorded = f" The data was recorded in {pasteable('env.id', dataset.env_id)}." if dataset.env_id else ""
        say(f"Evaluation is off: there is no env.id.{recorded}")
    elif not config.eval.episodes:
        say("Evaluation is off: eval.episodes=0.")
    for note in dataset.notes:
        say(note)
    return dataset, env


def run_job(
    config: Config,
    folder: RunFolder,
    dataset: Dataset,
    spec: Spec,
    scales: Scales,
    device: torch.device,
    can_evaluate: bool,
    checkpoint: dict[str, Any] | None = None,
) -> None:
    """Train a new run, or continue one from `checkpoint`."""
    config.env.dataset, config.out = absolute(str(config.env.dataset)), str(folder.path)
    episodes = dataset.episodes
    count = min(config.eval.num_envs, config.eval.episodes) if can_evaluate else 0
    threads = config.train.threads or default_threads(auto.is_small(spec))
    with compute(device, threads, config.seed), simulators(config, count) as envs:
        task = Task(
            spec=spec,
            scales=scales,
            replay=Replay(episodes, spec, config.train.seq_len, config.train.burn_in, device),
            envs=envs,
            env_id=config.env.id,
            dataset={
                "id": config.env.dataset,
                "sha256": dataset.sha256,
                "episodes": len(episodes.lengths),
                "steps": len(episodes.rewards),
                "return_mean": float(episodes.returns.mean()),
            },
            score_scale=d4rl.SCALES[config.env.d4rl_scale] if config.env.d4rl_scale else dataset.score_scale,
        )
        torch.default_generator.manual_seed(config.seed)  # making a simulator may have drawn from it
        learner = make_learner(spec, scales, config.model, config.algo, device)
        loop = Loop(learner, task, config.train, config.eval, config.seed, folder)
        with folder.locked():
            if checkpoint:
                loop.restore(checkpoint)
            else:
                folder.require_unused()  # again, now that no other process can start here
            write_text(folder.config, to_yaml(asdict(config)))
            announce(config, task, folder)
            result = loop.run()
    conclude(config, spec, result, folder)
