from dataclasses import replace

import pytest

import rrl
from helpers import CONTINUOUS, CPU, DISCRETE, QUICK, config_for, config_of, record
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.config.resolve import resolve
from rrl.data.actions import ContinuousActions
from rrl.data.spec import Spec
from rrl.training.task import Task

CHEETAH = Spec((17,), None, ContinuousActions((6,), (-1.0,) * 6, (1.0,) * 6))


@pytest.mark.parametrize("algo", ["cql", "td3_bc"])
def test_imitation_pulls_equally_on_each_entry_of_an_action(algo):
    assert [config_for(spec, f"algo={algo}").algo.imitation for spec in (CONTINUOUS, CHEETAH)] == [0.8, 2.4]
    assert config_for(CHEETAH, f"algo={algo}", "algo.imitation=0.4").algo.imitation == 0.4


def test_a_large_offline_actor_learns_faster_than_an_online_one():
    rates = {algo: config_for(CHEETAH, f"algo={algo}").algo.actor_lr for algo in ("bc", "cql", "iql", "td3_bc", "sac")}
    assert rates == {"bc": 1e-3, "cql": 1e-3, "iql": 1e-3, "td3_bc": 1e-3, "sac": 3e-4}


def test_discrete_actions_accept_the_value_that_their_runs_store():
    record("CartPole-v1")
    assert config_for(DISCRETE).algo.imitation == 0.4
    run = rrl.train([*QUICK, "env.dataset=data.hdf5", "algo.imitation=0.4", "eval.episodes=0"])
    assert config_of(run)["algo"]["imitation"] == 0.4


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        ({}, (64, 32)),
        ({"env": "halfcheetah-medium-local"}, (64, 32)),
        ({"env.light": False}, (128, 64)),
        ({"model.hidden_size": 256}, (256, 32)),
        ({"train.seq_len": "episode"}, (64, 8)),
    ],
)
def test_the_cheetah_presets_sizes_give_way_to_any_other_choice(values, sizes):
    given = Composer().compose({"env": "halfcheetah-medium"} | values)
    config = resolve(check(given), Task(CHEETAH, CPU).info())
    assert (config.model.hidden_size, config.train.batch_size) == sizes
    assert given["train"]["batch_size"] is None  # a number here would outrank a user's files and inherited settings


@pytest.mark.parametrize(
    ("logged", "has_images", "updates"),
    [(6_000, True, 1_500), (100, True, 1_000), (10**6, True, 100_000), (6_000, False, 100_000)],
)
def test_a_small_log_of_images_gets_fewer_updates(logged, has_images, updates):
    task = replace(Task(CHEETAH, CPU).info(), logged_steps=logged, has_images=has_images)
    assert resolve(check(Composer().compose({"env.dataset": "log.h5"})), task).train.steps == updates
