"""The layouts that researchers bring give the episodes that were played."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal
from pyarrow import parquet
from scipy.io import savemat
from torch.testing import assert_close

import rrl
from helpers import QUICK, write_hdf5
from logs import by_episode, read
from rrl.core import UserError
from rrl.data.readers.tables import files
from rrl.plugin import register_reader

RNG = np.random.default_rng(0)
FRAMES, ACTIONS, REWARDS = (RNG.normal(size=(3, *shape)).astype("f4") for shape in ((6, 2), (5, 1), (5,)))


def assert_played(episodes, terminated):
    assert_array_equal(episodes.observations, FRAMES.reshape(-1, 2))
    assert_array_equal(episodes.actions.ravel(), ACTIONS.ravel())
    assert_array_equal(episodes.rewards, REWARDS.ravel())
    assert episodes.complete.all() and np.flatnonzero(episodes.terminated).tolist() == terminated


def dm_env(frames, actions, rewards, ends=False):
    discount = np.append(np.ones(len(rewards)), not ends)
    return {
        "observation": frames,
        "action": np.insert(actions, 0, 0, 0),
        "reward": np.insert(rewards, 0, 0),
        "discount": discount,
    }


def test_dm_env_episodes_in_a_folder_and_in_one_file():
    episodes = [dm_env(FRAMES[at], ACTIONS[at], REWARDS[at], at == 1) for at in range(3)]
    Path("set").mkdir()
    for number, arrays in enumerate(episodes):
        np.savez(f"set/episode_{number}.npz", **arrays)
    joined = {name: np.concatenate([it[name] for it in episodes]) for name in episodes[0]}
    groups = {f"episode_{at}/{name}": it for at, arrays in enumerate(episodes) for name, it in arrays.items()}
    for path in (
        "set",
        write_hdf5("groups.hdf5", **groups),
        write_hdf5("shard.hdf5", **joined, step_type=[0, 1, 1, 1, 1, 2] * 3),
    ):
        assert_played(read(path).episodes, [9])
    assert len(read("set", action_shift=0).episodes.rewards) == 18


@pytest.mark.parametrize(
    "extra", [{"discount": 0.99}, {"discount": np.arange(6) % 2 / 5}, {"discount": np.ones(6)}, {"masks": np.ones(6)}]
)
def test_a_discount_or_a_mask_of_another_kind_changes_nothing(extra):
    np.savez(
        "log.npz", obs=FRAMES[0], action=np.arange(6.0), reward=np.arange(6), terminals=np.arange(6) % 3 == 2, **extra
    )
    episodes = read("log.npz").episodes
    assert episodes.actions.tolist() == list(range(6)) and episodes.terminated.sum() == 2


def test_the_pendulum_preset_in_the_dm_env_layout_trains_to_the_same_policy():
    task = [*QUICK, "algo=td3_bc", "env=pendulum-mixed"]
    preset = rrl.train(task)
    episodes = read("rrl/pendulum/mixed-v0").episodes
    Path("set").mkdir()
    for at, (frame, step, length) in enumerate(
        zip(episodes.first_frames, episodes.first_steps, episodes.lengths, strict=True)
    ):
        parts = (
            episodes.observations[frame:][: length + 1],
            episodes.actions[step:][:length],
            episodes.rewards[step:][:length],
        )
        np.savez(f"set/{at}.npz", **dm_env(*parts))
    rewritten = rrl.train([*task, "env.dataset=set"])
    assert_close(*(torch.load(run / "policy.pt")["weights"] for run in (preset, rewritten)), atol=0, rtol=0)


def test_robomimic_demonstrations_in_the_order_of_their_numbers():
    with h5py.File("demos.hdf5", "w") as file:
        for at, number in enumerate((2, 10, 11)):
            arrays = {"obs/pos": FRAMES[at, :-1], "next_obs/pos": FRAMES[at, 1:], "actions": ACTIONS[at]}
            for name, array in (
                arrays | {"rewards": REWARDS[at], "dones": [0, 0, 0, 0, at == 0], "states": ACTIONS[at]}
            ).items():
                file[f"data/demo_{number}/{name}"] = array
        file["mask/train"] = [b"demo_2"]
    assert_played(read("demos.hdf5").episodes, [4])


def test_ogbenchs_masks_stop_bootstrapping_and_its_terminals_only_end_episodes():
    arrays = {
        "observations": FRAMES[:, :-1],
        "next_observations": FRAMES[:, 1:],
        "actions": ACTIONS,
        "rewards": REWARDS,
    }
    arrays = {name: np.concatenate(it) for name, it in arrays.items()} | {"terminals": np.arange(15) % 5 == 4}
    np.savez("log.npz", **arrays, masks=(masks := 1.0 - np.isin(np.arange(15), (2, 3, 11))))
    for path in ("log.npz", write_hdf5("log.hdf5", **arrays, masks=masks)):
        assert_played(read(path).episodes, [2, 3, 11])


def test_an_image_beside_a_vector_keeps_its_shape_and_trains():
    parts = {
        "rgb": RNG.integers(256, size=(41, 16, 16, 3), dtype="u1"),
        "joints": RNG.normal(size=(41, 2)).astype("f4"),
    }
    np.savez("log.npz", **parts, action=RNG.normal(size=(40, 2)))
    assert_close(read("log.npz", columns={"observation": list(parts)}).episodes.observations, parts)
    policy = rrl.load_policy(
        rrl.train([*QUICK, "algo=bc", "env.dataset=log.npz", "env.columns.observation=[rgb,joints]"])
    )
    assert policy.spec.images == {"rgb": "last"} and policy.act(parts, policy.initial_carry(41))[0].shape == (41, 2)


@pytest.mark.parametrize("shape", [(6, 40, 1), (1, 150), (2, 150)])
def test_steps_along_a_later_axis_are_refused_with_the_shape(shape):
    np.savez("log.npz", observations=np.ones(shape), actions=np.ones(shape))
    with pytest.raises(UserError, match=f"shape .{shape[0]}, {shape[1]}.*first axis"):
        read("log.npz")


def test_parquets_dated_index_uuids_and_tensors():
    times = pd.date_range("2026-03-29", periods=30, freq="10min", tz="Europe/Paris").delete(range(12, 20))
    pd.DataFrame({"obs": range(22), "action": 0.5}, times).to_parquet("log.parquet")
    assert read("log.parquet").episodes.lengths.tolist() == [12, 10]
    ids, frames = (
        pa.array([bytes([255 - at // 2] * 16) for at in range(4)], pa.binary(16)),
        FRAMES.reshape(-1)[:24].reshape(4, 2, 3),
    )
    columns = {"episode": ids.cast(pa.uuid()), "obs": pa.FixedShapeTensorArray.from_numpy_ndarray(frames)}
    parquet.write_table(pa.table(columns | {"action": [0.5] * 4}), "log.parquet")
    assert_array_equal(read("log.parquet").episodes.observations, frames[[0, 1, 1, 2, 3, 3]])


@pytest.mark.parametrize(
    ("variables", "columns"),
    [
        ({"y": [[1], [2], [3]], "u": [[0.5, 0.5, 0.5]], "Ts": 0.1}, ("y", "u")),
        ({"run": {"y": [1, 2, 3], "u": [0.5] * 3, "name": "first"}}, ("run.y", "run.u")),
        ({"data": [[0.5, 1], [0.5, 2], [0.5, 3]]}, (1, 0)),
    ],
)
def test_matlab_vectors_structs_and_matrices(variables, columns):
    savemat("run.mat", variables)
    assert by_episode(read("run.mat", columns=dict(zip(("observation", "action"), columns, strict=True)))) == [
        [1, 2, 3]
    ]


@pytest.mark.parametrize("suffix", ["csv", "hdf5"])
def test_a_plug_in_claims_some_files_of_a_suffix_that_rrl_knows(suffix):
    Path(f"own.{suffix}").write_text("RIG 7 8")
    Path("plain.csv").write_text("obs,action\n1,0.5\n")

    def rig(path):
        return {"obs": np.array(path.read_text().split()[1:], float), "action": [0.5, 0.5]}

    register_reader(suffix, rig, claims=lambda path: path.read_bytes().startswith(b"RIG"))
    try:
        assert [by_episode(read(it)) for it in (f"own.{suffix}", "plain.csv")] == [[[7, 8]], [[1]]]
    finally:
        del files.CLAIMS[suffix, f"{__name__}.rig"]
