import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from helpers import CPU, write_hdf5
from rrl.config import EnvConfig
from rrl.core.errors import UserError
from rrl.data.blocks import GrowingArray, convert_rows
from rrl.data.prepare.infer_spec import infer_spec
from rrl.data.readers.hdf5 import read_hdf5
from rrl.data.replay.logged import ReplayBuffer
from rrl.data.scales import measure_scales


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("rrl.data.blocks.BLOCK_VALUES", 1000)


def rows(count, **changes):
    rng = np.random.default_rng(0)
    frames, actions = rng.random((count + 1, 17), np.float32), rng.uniform(-1, 1, (count, 6)).astype(np.float32)
    arrays = {"observations": frames[:-1], "actions": actions, "rewards": rng.random(count, np.float32)}
    return arrays | {"terminals": np.arange(count) % 500 == 499} | changes


def test_a_conversion_copies_only_if_it_changes_something():
    array = np.arange(3000.0).reshape(-1, 2)
    assert convert_rows(array, np.abs) is array
    array[-1, 0] = -5
    assert_array_equal(convert_rows(array, np.abs), np.abs(array))
    assert array[-1, 0] == -5


def test_growing_rows_equal_a_concatenation_whatever_their_types():
    parts, joined = [np.arange(6).reshape(3, 2), np.full((40, 2), 0.5), np.ones((1, 2), np.uint8)], GrowingArray()
    for part in parts:
        joined.add(part)
    assert_array_equal(joined.to_array(), np.concatenate(parts), strict=True)
    with pytest.raises(ValueError, match=r"shape \(3,\) follow"):
        joined.add(np.zeros((1, 3)))


def test_a_bad_value_in_a_late_block_is_named_by_its_row_in_the_file():
    content = rows(1000)
    content["observations"][777, 3] = np.nan
    with pytest.raises(UserError, match="row 777, column 3"):
        read_hdf5(write_hdf5("data.h5", **content))


def test_no_array_is_held_twice_on_the_way_from_a_file_to_the_replay():
    path = write_hdf5("data.h5", **rows(100_000))
    tracemalloc.start()
    try:
        dataset = read_hdf5(path)
        spec = infer_spec(dataset, None, EnvConfig())
        measure_scales(dataset.episodes, spec)
        ReplayBuffer(dataset.episodes, spec, 8, 8, CPU)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert path.stat().st_size < peak < 1.5 * path.stat().st_size
