"""rrl's own plants, against their published data and figures worked by hand."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import shared
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.data.sources import load_dataset
from rrl.envs import building, dmsd


def test_dmsd_and_its_controller_reproduce_neorls_log():
    with np.load(shared("neorl2-dmsd/DMSD-high-100000-train.npz")) as file:
        rows = {name: file[name][:49] for name in file}
    env, controller = gym.make("rrl/DMSD-v0").unwrapped, dmsd.pid_controller()
    env.reset(seed=0)
    env.state = rows["obs"][0].reshape(3, 2)
    for observation, action, following, reward in zip(
        *map(rows.get, ("obs", "action", "next_obs", "reward")), strict=True
    ):
        assert_allclose(controller(observation), action, atol=0.01)
        assert_allclose(np.append(*env.step(action)[:2]), np.append(following, reward), atol=1e-3)


def test_dmsd_moves_as_worked_by_hand():
    env = gym.make("rrl/DMSD-v0").unwrapped
    env.reset(seed=0)
    env.state = np.array([[1.0, 0], [0, 1], [1, 1]])
    observation, reward, *_ = env.step([1, 0])
    assert_allclose(observation, [1, 0.2, 0.3, 0.94, 1, 1], atol=1e-6)  # forces of 30 - 4 + 4, and 2 - 8
    assert reward == pytest.approx(-np.log(0.01 * 0.81))


def test_the_buildings_heat_arrives_twelve_steps_late_through_a_slow_valve():
    def rooms(extra):
        env = gym.make("rrl/Building-v0").unwrapped
        valve = env.reset(seed=0, options={"day": 0})[0][6]
        steps = [env.step([valve + extra])[0] for _ in range(14)]
        return np.array(steps)[:, [0, 6]]

    change = rooms(30) - rooms(0)
    assert_allclose(change[:13, 0], [0] * 12 + [10 * 0.3 / 4 / 6], atol=1e-4)
    assert_allclose(change[:6, 1], [10, 20, 30, 30, 30, 30], atol=1e-3)


def test_the_buildings_preset_reads_its_raw_log(monkeypatch):
    monkeypatch.setattr(building, "STEPS_IN_YEAR", 2000)
    env = check(Composer().compose({"env": "building"})).env
    found = load_dataset(env.dataset, None, env)
    assert found.table.observation == building.COLUMNS and found.missing and 0.8 < found.baseline.mean() < 1


def test_the_industrial_benchmark_follows_its_seed_and_leaves_numpys_generator_alone():
    pytest.importorskip("industrial_benchmark_python")
    envs, state = [gym.make("rrl/Industrial-v0") for _ in range(2)], np.random.get_state()[1].copy()
    assert [env.reset(seed=1)[0][:4].tolist() for env in envs] == [[70, 50, 50, 50]] * 2
    first, second = (env.step(np.ones(3)) for env in envs)
    assert first[1] == second[1] < 0 and first[0][1] == 51 and (np.random.get_state()[1] == state).all()
