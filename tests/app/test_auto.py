import pytest

import rrl
from helpers import CONTINUOUS, DISCRETE, QUICK, config_for, config_of, record
from rrl.app import settings
from rrl.types import ContinuousActions, Spec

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


def test_the_cheetah_preset_has_its_own_sizes_until_they_are_typed():
    preset = settings.compose({"env": "halfcheetah-medium", "train.batch_size": 5})
    assert (preset["model"]["hidden_size"], preset["train"]["batch_size"]) == (64, 5)
    assert preset["env"]["dataset"] == "mujoco/halfcheetah/medium-v0"


def test_inherited_weights_win_over_a_presets_width():
    task = ["env=tmaze", "env.kwargs.length=3", "eval.episodes=0", "device=cpu", "train.steps=2"]
    source = rrl.train([*task, "model.hidden_size=8"])
    assert config_of(rrl.train([*task, f"train.init_from={source}"]))["model"]["hidden_size"] == 8
