"""Every kind of observation and action, around the whole circle: online, collect, offline, acting."""

from dataclasses import replace

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import rrl
from helpers import SMALL, result_of, write_hdf5
from rrl.config import EnvConfig
from rrl.core.observations import flatten, image_layout
from rrl.data.prepare.infer_spec import infer_spec
from rrl.runs.folder import RunFolder

TINY = [*SMALL, "train.steps=2", "eval.episodes=1"]


def anything(sees, does):
    return ["env.id=toy_envs:Anything-v0", f"env.kwargs={{sees:{sees},does:{does}}}"]


def assert_plays(run, env):
    policy, (observation, _) = rrl.load_policy(run), env.reset(seed=0)
    action, _ = policy.act(observation, policy.initial_carry())
    assert action[()] in env.action_space


@pytest.mark.parametrize(
    ("sees", "does", "state_shape"),
    [
        ("discrete", "box", (5,)),
        ("multi_discrete", "joint", (11,)),
        ("binary", "binary", (3,)),
        ("tuple", "branched", {"0": (3,), "1": (2,)}),
        ("channels_first", "discrete", (3, 9, 10)),
        ("channels_last", "box", (33, 32, 3)),
        ("grey", "discrete", (6, 7)),
        ("stacked_images", "discrete", (2, 9, 10, 3)),
        ("nested", "box", {"depth": (1, 9, 9), "arm.joints": (2,), "arm.grip.0": (2,), "arm.grip.1": ()}),
    ],
)
def test_a_space_trains_online_is_recorded_exactly_and_trains_offline(sees, does, state_shape, rrl_command):
    env = gym.make("toy_envs:Anything-v0", sees=sees, does=does)
    run = rrl.train([*TINY, *anything(sees, does), f"algo={'sac' if does == 'box' else 'dqn'}", "online.warmup=9"])
    assert rrl.load_policy(run).spec.state_shape == state_shape
    assert_plays(run, env)
    assert rrl_command("resume", f"run={run}", "train.steps=3")[0] == 0

    assert rrl_command("collect", f"run={run}", "dataset=me/any-v0", "episodes=2")[0] == 0
    dataset = minari.load_dataset("me/any-v0")
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(2)), strict=True):
        played = [env.reset(seed=int(metadata["seed"]))[0], *(env.step(action)[0] for action in episode.actions)]
        whole = flatten(played[0])
        for name, stored in flatten(episode.observations, whole).items():
            assert_array_equal(stored, np.array([flatten(frame)[name] for frame in played]), strict=name != "note")
        assert set(flatten(episode.observations, whole)) == set(whole)

    offline = rrl.train([*TINY, "env.dataset=me/any-v0"])  # the file alone gives the spaces
    assert replace(rrl.load_policy(offline).spec, ranges=()) == rrl.load_policy(run).spec
    assert rrl_command("eval", f"run={offline}", *anything(sees, does))[0] == 0


def test_a_lone_number_is_an_observation_too(rrl_command):
    run = rrl.train([*TINY, *anything("scalar", "box"), "algo=sac", "online.warmup=9"])
    assert_plays(run, gym.make("toy_envs:Anything-v0", sees="scalar", does="box"))
    assert rrl_command("collect", f"run={run}", "dataset=me/any-v0", "episodes=2")[0] == 0
    assert result_of(rrl.train([*TINY, *anything("scalar", "box"), "env.dataset=me/any-v0"]))["episodes"] == 1


def test_images_stay_bytes_in_the_replay_and_are_scaled_by_channel():
    run = rrl.train([*TINY, "env.id=toy_envs:PictureCue-v0", "algo=dqn", "online.warmup=16"])
    checkpoint = RunFolder(run).load_checkpoint()
    images = checkpoint["collector"]["ring"]["columns"][0]
    assert images.dtype == torch.uint8 and images.shape[1:] == (12, 12, 3)
    warm_up = images.reshape(4, -1, 12, 12, 3)[:, :5].numpy().reshape(-1, 3)
    pixels = checkpoint["learner"]["critic.encoder.parts.0.pixels"]
    assert pixels.numpy() == pytest.approx(np.stack([warm_up.mean(0), warm_up.std(0)]))


def test_a_stack_of_frames_is_one_frame_online(rrl_command):
    arguments = ["train", *TINY, "algo=sac", "env.id=toy_envs:Stacked-v0", "online.warmup=9", "env.observe=[0,1]"]
    assert rrl_command(*arguments, "model.state_shape=[4,2]", "out=run")[0] == 0
    assert not rrl.load_policy("run").spec.images
    assert_plays("run", gym.make("toy_envs:Stacked-v0"))
    assert rrl_command("collect", "run=run", "dataset=me/stacked-v0", "episodes=1")[0] == 0
    assert minari.load_dataset("me/stacked-v0")[0].observations.shape == (201, 4, 3)
    assert "model.state_shape=[4,2]" in rrl_command(*arguments, "model.state_shape=[8]")[2]


@pytest.mark.parametrize(
    ("sees", "observe", "state_shape"),
    [
        ("nested", ["arm.grip", "depth"], {"arm.grip.0": (2,), "arm.grip.1": (), "depth": (1, 9, 9)}),
        ("tuple", [1], {"1": (2,)}),
        ("multi_discrete", [1], (5,)),
        ("channels_last", [0], (33, 32, 1)),
    ],
)
def test_observe_picks_parts_or_entries(sees, observe, state_shape):
    assert (
        infer_spec(None, gym.make("toy_envs:Anything-v0", sees=sees), EnvConfig(observe=observe)).state_shape
        == state_shape
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((84, 84, 3), np.uint8, "last"),
        ((4, 84, 84), np.uint8, "first"),
        ((7, 7, 3), np.uint8, "last"),
        ((4, 64, 64, 3), np.uint8, "last"),
        ((4, 3, 64, 64), np.uint8, "first"),
        ((8, 8, 1), np.float32, "last"),
        ((32, 32), np.float32, "first"),
        ((4, 17), np.float64, None),
        ((16, 17), np.float32, None),
        ((4, 128), np.uint8, None),
        ((2, 3, 4), np.float32, None),
    ],
)
def test_images_are_told_from_stacks_of_vectors(shape, dtype, layout):
    assert image_layout(shape, np.dtype(dtype)) == layout


def test_an_hdf5_group_is_a_dict_observation():
    rng = np.random.default_rng(0)
    image, vector = rng.integers(256, size=(13, 12, 12, 3), dtype=np.uint8), rng.normal(size=(13, 2))
    later = image[1:].copy()
    later[4] = 0  # an episode ends here, with no flag
    parts = {"observations/image": image[:-1], "observations/vector": vector[:-1]}
    parts |= {"next_observations/image": later, "next_observations/vector": vector[1:]}
    path = write_hdf5("dict.h5", **parts, actions=np.arange(12) % 2, rewards=np.ones(12), terminals=np.zeros(12))
    run = rrl.train([*TINY, f"env.dataset={path}", "env.id=toy_envs:PictureCue-v0"])
    assert result_of(run)["dataset"]["episodes"] == 2 and rrl.load_policy(run).spec.images == {"image": "last"}


def test_a_group_may_hold_text_and_labels_in_a_column():
    parts = {
        "observations/0": np.arange(6)[:, None] % 3,
        "observations/1": np.eye(6, 2),
        "observations/note": ["a"] * 6,
    }
    path = write_hdf5("dict.h5", **parts, actions=4 + np.arange(6) % 3, rewards=np.ones(6), terminals=np.zeros(6))
    run = rrl.train([*TINY, f"env.dataset={path}", "env.id=toy_envs:Anything-v0", "env.kwargs.sees=tuple"])
    assert rrl.load_policy(run).spec.state_shape == {"0": (3,), "1": (2,)}


def test_a_table_of_labels_fits_a_discrete_simulator(rrl_command):
    rows = {"actions": np.arange(6) % 4, "rewards": np.ones(6), "terminals": np.arange(6) == 5}
    arguments = ["train", *TINY, "env.id=FrozenLake-v1", "env.dataset=lake.h5"]
    write_hdf5("lake.h5", observations=np.arange(6), **rows)
    assert rrl_command(*arguments, "out=run")[0] == 0
    assert_plays("run", gym.make("FrozenLake-v1"))
    write_hdf5("lake.h5", observations=np.arange(6) + 11, **rows)
    assert "the label 16" in rrl_command(*arguments)[2]
