import itertools
from dataclasses import asdict, replace

import pytest

import rrl
from helpers import CONTINUOUS, CPU, DISCRETE, QUICK, config_for, config_of, record
from rrl.config import dotted
from rrl.config.arguments import parse
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.config.resolve import resolve
from rrl.data.actions import ContinuousActions
from rrl.data.spec import Spec
from rrl.registry import CONFIG_DIR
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


def resolved(size, *overrides, **info):
    task = replace(Task(CHEETAH, CPU).info(), size=size, **info)
    return resolve(check(Composer().compose(parse(["env.dataset=log.h5", *overrides]))), task)


@pytest.mark.parametrize("algo", ["cql", "td3_bc", "iql", "bc", "sac", "model_based"])
def test_no_default_jumps_when_a_task_gains_a_column(algo):
    def numbers(size):
        flat = dotted(asdict(resolved(size, f"algo={algo}")))
        flat |= {"model.head_sizes": flat["model.head_sizes"][0], "eval.every": 0}
        return {key: value for key, value in flat.items() if type(value) in (int, float) and value}

    for smaller, larger in itertools.pairwise(map(numbers, [*range(2, 30), *range(30, 100, 5)])):
        assert [key for key in smaller if not 1 / 1.51 < larger[key] / smaller[key] < 1.51] == []
    assert numbers(90)["model.head_sizes"] > numbers(4)["model.head_sizes"]


def test_minaris_cheetah_and_d4rls_get_the_same_defaults_and_no_preset_is_light():
    minari, d4rl = (resolved(23, f"env=halfcheetah-medium{suffix}") for suffix in ("", "-v2"))
    assert (minari.algo, minari.model, minari.train) == (d4rl.algo, d4rl.model, d4rl.train)
    assert not [path for path in CONFIG_DIR.glob("*/*.yaml") if "light" in path.read_text()]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ([], (128, 64)),
        (["env.light=true"], (64, 32)),
        (["env.light=true", "model.hidden_size=256"], (256, 32)),
        (["env.light=true", "train.seq_len=episode"], (64, 8)),
    ],
)
def test_a_light_task_gets_a_small_ones_memory_and_batch_unless_they_are_given(options, sizes):
    config = resolved(100, *options)
    assert (config.model.hidden_size, config.train.batch_size) == sizes


def test_dropout_fades_as_the_log_grows():
    rates = [resolved(23, logged_steps=steps).algo.history_dropout for steps in (100, 9_200, 92_000, 10**6)]
    assert rates == [0.3, 0.3, 0.03, 0]


@pytest.mark.parametrize(
    ("logged", "has_images", "updates"),
    [(6_000, True, 1_500), (100, True, 1_000), (10**6, True, 100_000), (6_000, False, 10_000), (40_000, False, 40_000)],
)
def test_a_small_log_gets_fewer_updates(logged, has_images, updates):
    assert resolved(100, logged_steps=logged, has_images=has_images).train.steps == updates
