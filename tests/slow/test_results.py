"""The learning results of docs/results.md, with default settings. Each test prints its figure."""

import gymnasium as gym
import numpy as np
import pytest

import rrl
from helpers import as_rows, play, result_of, shared, write_hdf5
from rrl.data.sources.generate import swing_up

pytestmark = pytest.mark.slow
SEEDS = [0, 1, 2]
PENDULUM = ["env.observe=[0,1]", "train.steps=6000"]
each_algo = pytest.mark.parametrize("algo", ["algo=cql", "algo=iql", "algo=td3_bc"])


def final_return(*overrides):
    result = result_of(rrl.train([*overrides, "eval.episodes=50", "device=cpu"]))
    print(f"policy {result['return_mean']:.0f}, data {result['dataset']['return_mean']:.0f}, {result['seconds']:.0f} s")
    return result["return_mean"]


@pytest.mark.parametrize(("model", "seed"), [*(("lstm", seed) for seed in SEEDS), ("gru", 0)])
@each_algo
def test_a_memory_swings_the_pendulum_up(algo, model, seed):
    assert final_return(algo, "env=pendulum-mixed", *PENDULUM, f"model={model}", f"seed={seed}") >= -200


@pytest.mark.parametrize(("algo", "seed"), [*(("td3_bc", seed) for seed in SEEDS), ("cql", 0)])
def test_so_does_the_transformer(algo, seed):
    assert final_return(f"algo={algo}", "env=pendulum-mixed", *PENDULUM, "model=transformer", f"seed={seed}") >= -200


@pytest.mark.parametrize("seed", range(5))
def test_td3_bc_with_a_gru_learns_it_soon_on_every_seed(seed):
    options = ["algo=td3_bc", "model=gru", "train.steps=3000", f"seed={seed}"]
    assert final_return("env=pendulum-mixed", *PENDULUM, *options) >= -200


def test_without_memory_it_cannot():
    assert final_return("env=pendulum-mixed", *PENDULUM, "model=mlp") < -500


@pytest.mark.parametrize("random", ["actions", "episodes"])
def test_a_half_random_file_with_no_preset(random):
    env, rng = gym.make("Pendulum-v1"), np.random.default_rng(7)
    if random == "actions":
        buffers = play(env, 100, lambda seen: env.action_space.sample() if rng.random() < 0.5 else swing_up(seen), 7000)
    else:
        buffers = play(env, 50, swing_up, 7000) + play(env, 50, None, 8000)
    path = write_hdf5("half.h5", **as_rows(buffers))
    assert final_return("env.id=Pendulum-v1", f"env.dataset={path}", *PENDULUM) >= -200


@pytest.mark.parametrize("seed", SEEDS)
@each_algo
def test_a_file_from_one_deterministic_policy_with_no_preset(algo, seed):
    data = ["env.id=Pendulum-v1", f"env.dataset={shared('npz-sb-pendulum/expert_pendulum.npz')}"]
    assert final_return(algo, *data, *PENDULUM, f"seed={seed}") >= -200


@pytest.mark.parametrize("algo", ["algo=cql", "algo=td3_bc"])
def test_uniformly_random_play_is_enough(algo):
    assert final_return(algo, "env=pendulum-mixed", "env.dataset=rrl/pendulum/random-v0", *PENDULUM) >= -250


@pytest.mark.parametrize("seed", SEEDS)
def test_discrete_cql_triples_the_d3rlpy_cartpole_data(seed):
    data = ["env.id=CartPole-v1", f"env.dataset={shared('d3rlpy1-cartpole/cartpole_v1.1.0.h5')}"]
    assert final_return(*data, "env.observe=[0,2]", "train.steps=10000", f"seed={seed}") >= 3 * 63.13


@pytest.mark.parametrize("seed", SEEDS)
def test_discrete_iql_balances_the_pole_from_the_same_file(seed):
    data = ["env.id=CartPole-v1", f"env.dataset={shared('d3rlpy1-cartpole/cartpole_v1.1.0.h5')}"]
    assert final_return("algo=iql", *data, "env.observe=[0,2]", "eval.every=10000", f"seed={seed}") > 400


def test_discrete_cql_triples_the_generated_cartpole_data():
    assert final_return("env=cartpole-mixed", "env.observe=positions") >= 330


@pytest.mark.parametrize(
    ("task", "goal"), [("repeat-previous", 0.5), ("multiarmed-bandit", 0.15), ("noisy-position-only-cartpole", 0.4)]
)
def test_a_memory_learns_popgym_from_random_play(task, goal):
    assert result_of(rrl.train([f"env=popgym-{task}-random", "model=gru", "device=cpu"]))["return_mean"] > goal


@pytest.mark.parametrize("seed", SEEDS)
def test_a_memory_bridges_a_delay_and_lost_frames(seed):
    task = ["algo=td3_bc", "env=pendulum-mixed", "env.corrupt.delay=3", "env.corrupt.flicker=0.3", "train.steps=6000"]
    assert final_return(*task, "model=gru", f"seed={seed}") > final_return(*task, "model=mlp", f"seed={seed}") + 100
