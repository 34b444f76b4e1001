import hashlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from helpers import shared, write_hdf5
from rrl.core.errors import UserError
from rrl.data.sources.load import load_dataset


def flags(text):
    return None if text is None else np.array([letter == "x" for letter in text])


def arrays(terminals="..x....", timeouts="......x", **changes):
    rows = np.arange(len(terminals), dtype=np.float32)
    clean = {"observations": np.stack([rows, -rows], 1), "actions": rows[:, None] / 10, "rewards": rows}
    return clean | {"terminals": flags(terminals), "timeouts": flags(timeouts)} | changes


def read(content, time_limit=None):
    return load_dataset(str(write_hdf5("data.h5", **content)), time_limit)


@pytest.mark.parametrize("with_successors", [False, True])
@pytest.mark.parametrize(("seed", "block"), list(enumerate([1, 4, 6, 14, 1000, 1000])))
def test_random_episodes_come_back_with_their_own_successors(seed, block, with_successors, monkeypatch):
    monkeypatch.setattr("rrl.data.blocks.BLOCK_VALUES", block)
    rng = np.random.default_rng(seed)
    lengths, ended = rng.integers(2, 9, size=7), rng.random(7) < 0.5
    frames = np.array([(episode, step) for episode, length in enumerate(lengths) for step in range(length)], float)
    last = frames[:, 1] == np.repeat(lengths, lengths) - 1
    terminals = last & np.repeat(ended, lengths)
    content = {"observations": frames, "actions": frames / 9, "rewards": frames[:, 1], "terminals": terminals}
    content |= {"next_observations": frames + np.array([0, 1])} if with_successors else {"timeouts": last & ~terminals}
    episodes = read(content).episodes
    assert_array_equal(episodes.lengths, lengths)
    assert_array_equal(episodes.terminated, terminals)
    assert_array_equal(episodes.returns, lengths * (lengths - 1) / 2)
    assert_array_equal(episodes.learnable_lengths, lengths - ~(ended | with_successors))
    for episode, (start, length) in enumerate(zip(episodes.first_frames, lengths, strict=True)):
        steps = [*range(length), length if with_successors else length - 1]
        assert episodes.observations[start : start + length + 1].tolist() == [[episode, step] for step in steps]


@pytest.mark.parametrize(
    ("terminals", "timeouts", "ends", "limit", "lengths", "note"),
    [
        ("..x..xx..x", "..........", None, 9, [3, 3, 1, 3], None),
        ("xxxx", None, None, None, [1, 1, 1, 1], None),
        ("..x....", "....x..", None, None, [3, 2, 2], "last episode has no end flag"),
        (".xx...xxx.xx", None, None, 99, [3, 6, 3], "a run's last ends the episode"),
        (".xxx...xx...", ".....x.....x", None, None, [6, 6], "only timeouts end episodes"),
        (".xx....xx", None, "..x..x..x", None, [3, 3, 3], "episode_terminals"),
        (".x........", None, None, 3, [2, 3, 3, 2], "cut at the simulator's 3 steps"),
        ("......", ".....x", None, 3, [3, 3], "cut at the simulator's 3 steps"),
        (".......", "....x.x", None, 3, [5, 2], "but the simulator stops at 3"),
        ("..x..x.x", None, None, 3, [3, 3, 2], "2 episodes terminate after exactly 3 steps"),
        ("..x..x", "..x..x", None, None, [3, 3], "If that is a time limit"),
        ("......", None, None, None, [6], "longest episode has 6 steps"),
    ],
)
def test_where_episodes_end_and_the_rule_that_is_reported(terminals, timeouts, ends, limit, lengths, note):
    dataset = read(arrays(terminals, timeouts, episode_terminals=flags(ends)), limit)
    assert dataset.episodes.lengths.tolist() == lengths
    assert_array_equal(dataset.episodes.terminated, flags(terminals))  # whatever resets the history
    assert any(note in line for line in dataset.notes) if note else not dataset.notes


def test_shuffled_transitions_are_pointed_out():
    dataset = read(arrays(next_observations=np.full((7, 2), 99.0)))
    assert dataset.episodes.lengths.tolist() == [1] * 7
    assert "shuffled" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    "respell",
    [
        lambda a: a | {"rewards": a["rewards"][:, None], "terminals": a["terminals"][:, None]},
        lambda a: a | {"terminals": a["terminals"].astype(float), "timeouts": a["timeouts"].astype(np.uint8)},
        lambda a: a | {"metadata/algorithm": "SAC", "metadata/iteration": 3, "infos/qpos": np.zeros(2)},
        lambda a: {f"{name.title()} ": array for name, array in a.items()},
        lambda a: {name: array.astype(">f8") for name, array in a.items()},
    ],
    ids=["columns", "numeric flags", "extras", "letter case", "big-endian"],
)
def test_other_spellings_give_the_same_episodes(respell):
    assert_equal(vars(read(respell(arrays())).episodes), vars(read(arrays()).episodes))


def spoiled(name, index, value):
    array = arrays()[name].astype(float)
    array[index] = value
    return arrays() | {name: array}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (spoiled("observations", (4, 1), np.nan), "observations, row 4, column 1 .* is NaN"),
        (spoiled("actions", 2, np.inf), "actions, row 2, column 0 .* is inf"),
        (spoiled("rewards", 6, np.nan), "rewards, row 6 .* is NaN"),
        (spoiled("rewards", 0, 1e39), r"rewards, row 0 .* is 1e\+39"),
        (spoiled("terminals", 3, 0.5), "terminals, row 3 .* must be 0 or 1"),
        (arrays(actions=None), "has no column with a name like action"),
        (arrays(rewards=np.zeros(6)), "observations 7, rewards 6"),
        (arrays(rewards=3.0), "rewards 0"),
        (arrays(rewards=np.zeros((7, 2))), "one value a step"),
        (arrays(rewards=list("abcdefg")), "numbers are needed"),
        (arrays(next_observations=np.zeros((7, 3))), r"\(7, 3\), but observations \(7, 2\)"),
        (arrays(rewards=None, **{"rewards/x": np.zeros(7)}), "is a group"),
        (arrays(Rewards=np.zeros(7)), "two arrays named rewards"),
        (arrays("", ""), "no rows"),
    ],
)
def test_bad_content_is_named(content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_the_digest_is_the_files():
    assert read(arrays()).sha256 == hashlib.sha256(Path("data.h5").read_bytes()).hexdigest()


def test_the_real_d3rlpy_file():
    dataset = load_dataset(str(shared("d3rlpy1-cartpole/cartpole_v1.1.0.h5")))
    episodes = dataset.episodes
    assert (len(episodes.lengths), len(episodes.rewards), dataset.action_type) == (1582, 99_866, "discrete")
    assert episodes.returns.mean() == pytest.approx(63.13, abs=0.005)
    assert (episodes.lengths - episodes.learnable_lengths).sum() == 134
