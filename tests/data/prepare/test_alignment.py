"""Each action stays with its own observation and its own reward."""

from datetime import datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from logs import by_episode, read, read_task, read_text, write_csv
from rrl.benchmarks.loops import STRUCTURES
from worlds import first_order_log, loop_task

each_seed = pytest.mark.parametrize("seed", range(8))


@pytest.mark.parametrize("hold", [1, 6])
@pytest.mark.parametrize("plant", [([0.5], [1, -0.8]), ([0.3, 0.1], [1, -1.2, 0.4])], ids=["first order", "second"])
def test_a_result_in_the_actions_own_row_is_named_and_the_key_mends_it(plant, hold, capsys):
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, 900 // hold).repeat(hold)
    results = lfilter(*plant, actions + 0.05 * rng.normal(size=900))
    np.savez("same.npz", obs=results, action=actions, reward=-actions)
    np.savez("next.npz", obs=results, action=actions[1:], reward=-actions[1:])
    shifted, aligned = read("same.npz", action_shift=1).episodes, read("next.npz").episodes
    read("same.npz", action_shift=0)
    assert not capsys.readouterr().err
    for name, expected in vars(aligned).items():
        np.testing.assert_array_equal(getattr(shifted, name), expected)
    read("same.npz")
    assert "set env.action_shift=1" in capsys.readouterr().err


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("excitation", ["none", "dither", "manual"])
def test_feedback_is_not_mistaken_for_that(structure, excitation, capsys):
    read_task(loop_task(structure, excitation, 1500, seed=0)[1]["env"])
    assert "action_shift" not in capsys.readouterr().err


def test_nor_is_a_meter_that_already_counts_the_rows_action(capsys):
    data = first_order_log(900, lambda step, x, rng: rng.normal())
    np.savez("log.npz", obs=np.column_stack([data["action"].cumsum(), data["obs"]]), action=data["action"])
    read("log.npz")
    assert not capsys.readouterr().err


def resampled(seconds, period="10min"):
    """Each row's observation and action are its number, and its reward is minus that."""
    times = (datetime(2026, 1, 1) + timedelta(seconds=float(it)) for it in seconds)
    rows = ([time, row, float(row), -row] for row, time in enumerate(times))
    return read(write_csv([["time", "obs", "action", "reward"], *rows]), period=period).episodes


@each_seed
@pytest.mark.parametrize("jitter", [0, 1, 60, 240])
def test_every_row_of_a_regular_log_keeps_its_step_under_any_offset_and_jitter(jitter, seed):
    rng = np.random.default_rng(seed)
    episodes = resampled(
        600 * np.arange(300) + [0, 3, -3, 300, *rng.uniform(0, 600, 4)][seed] + rng.uniform(-jitter, jitter, 300)
    )
    assert episodes.actions.tolist() == (-episodes.rewards).tolist() == list(range(300))


@each_seed
def test_in_any_log_a_step_earns_from_its_own_row_until_the_next_steps(seed):
    episodes = resampled(np.random.default_rng(seed).uniform(1, 900, 200).cumsum())
    rows, firsts = np.unique(episodes.actions.astype(int), return_index=True)
    expected = np.zeros(len(episodes.actions))
    expected[firsts] = [-sum(range(*pair)) for pair in zip([0, *rows[1:]], [*rows[1:], 200], strict=True)]
    assert_allclose(episodes.rewards, expected)


def test_a_time_that_comes_twice_earns_once():
    rows = " / ".join(f"{time},{time},.5,1" for time in [*range(10), 9, 10, 10, *range(11, 20)])
    assert read_text(f"time,obs,action,reward / {rows}", period=1).episodes.rewards.tolist() == [1] * 20


@each_seed
@pytest.mark.parametrize("form", ["csv", "npz"])
def test_a_columns_offset_and_unit_change_no_boundary(form, seed):
    rng = np.random.default_rng(seed)
    lengths, unit = rng.integers(30, 60, 5), 10.0 ** rng.integers(-4, 5)
    walks = [unit * (10.0 ** (seed + 1) + rng.normal(size=length + 1).cumsum()) for length in lengths]
    arrays = {"obs": np.concatenate([it[:-1] for it in walks]), "next_obs": np.concatenate([it[1:] for it in walks])}
    np.savez("log.npz", **(arrays := arrays | {"action": rng.normal(size=lengths.sum())}))
    write_csv([list(arrays), *zip(*arrays.values(), strict=True)])
    found = read(f"log.{form}")
    assert found.episodes.lengths.tolist() == lengths.tolist()
    assert_allclose(by_episode(found)[0], walks[0][:-1], atol=0.02 * unit, rtol=0)
