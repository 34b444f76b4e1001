"""Every numeric key of the schema, with values that no run should take on trust."""

import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

from helpers import QUICK, SMALL, pendulum, record
from rrl.config import Config
from rrl.registry import ALGORITHMS, MEMORIES
from rrl.training.loop import Loop

pytestmark = pytest.mark.usefixtures("no_world_pictures")


def numeric_keys(schema):
    for key in fields(schema):
        kind = get_type_hints(schema)[key.name]
        if hasattr(kind, "__dataclass_fields__"):
            yield from numeric_keys(kind)
        elif {int, float} & {kind, *get_args(kind)} or schema.prefix == "env.limits.":
            yield schema.prefix + key.name


def cases():
    """Each key, with the choice of algorithm or memory that has it."""
    found = dict.fromkeys(numeric_keys(Config), "algo=bc")
    found |= {key: "algo=dqn" for key in found if key.startswith(("online.", "train.env_steps", "env.num_envs"))}
    for group, registry in (("algo", ALGORITHMS), ("model", MEMORIES)):
        for name in sorted(registry.built_in):
            found = dict.fromkeys(numeric_keys(registry.get(name).config), f"{group}={name}") | found
    return sorted((found | {"world.steps": "algo=model_based"}).items())


class Trained(Exception):
    pass


@pytest.mark.parametrize(("key", "choice"), cases())
def test_a_value_is_refused_by_name_before_a_folder_is_made_or_trains(key, choice, rrl_command, monkeypatch):
    def two_updates(loop, track):
        loop.source.start()
        for step in (1, 2):
            loop.source.before_update(step)
            loop.learner.update(loop.source.sample(loop.train.batch_size))
        assert all(tensor.isfinite().all() for tensor in loop.learner.state_dict().values())
        raise Trained

    monkeypatch.setattr(Loop, "run", two_updates)
    monkeypatch.setattr("rrl.data.blocks.psutil.virtual_memory", lambda: SimpleNamespace(available=4 << 30))
    np.savetxt(
        "log.csv",
        np.random.default_rng(0).uniform(-1, 1, (120, 3)),
        delimiter=",",
        header="obs,action,reward",
        comments="",
    )
    task = {
        "algo=dqn": ["env.id=CartPole-v1", "online.warmup=10", *SMALL],
        "algo=model_based": ["env.dataset=log.csv", "world.steps=1", "algo.clone_steps=1", *QUICK],
    }.get(choice, ["env.dataset=log.csv", "env.id=null", *QUICK])
    for at, value in enumerate(("nan", "inf", "-1", "0", "1e12")):
        with suppress(Trained):
            setting = f"{key}=[{value}]" if key.endswith("_sizes") else f"{key}={value}"
            status, _, err = rrl_command("train", choice, *task, setting, f"out=run{at}")
            assert status == 2 and key in err.splitlines()[-1] and not Path(f"run{at}").exists(), (value, err)
            continue
        assert at > 1


@pytest.mark.parametrize(
    "setting",
    [
        *("train.batch_size=1e9", "train.seq_len=1e7", "train.burn_in=1e9", "model.hidden_size=1e6"),
        *(
            "model.num_layers=1e6",
            "algo.num_repeat_actions=1e9",
            "eval.episodes=1e12",
            "model.head_sizes=[99999,99999]",
        ),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_memory_that_it_would_take(setting, rrl_command, monkeypatch):
    monkeypatch.setattr("rrl.training.memory.free_bytes", lambda: 64e9)
    status, _, err = rrl_command("train", "algo=cql", f"env.dataset={record('Pendulum-v1')}", setting, "out=run")
    assert status == 2 and re.search(setting.partition("=")[0] + r"=.* [\d,.]+ GB of memory", err)
    assert not Path("run").exists()


def test_an_allocation_that_fails_all_the_same_is_one_line(rrl_command, monkeypatch):
    monkeypatch.setattr("rrl.commands.job.run.make_learner", lambda *given: torch.empty(1 << 60, dtype=torch.uint8))
    status, _, err = rrl_command("train", *pendulum())
    assert status == 1 and err.splitlines()[-1].startswith("error: Out of memory")
