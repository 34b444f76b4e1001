import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from helpers import QUICK, as_rows, play, result_of, shared, write_minari
from rrl.core.errors import UserError
from rrl.data.sources import generate
from rrl.data.sources.load import load_dataset


def cartpole(change=lambda buffers: buffers, **options):
    env = gym.make("CartPole-v1", max_episode_steps=15)
    buffers = play(env, 6)
    return write_minari("me/cart-v0", env, change(buffers), **options), buffers


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_set_reads_the_same_by_id_and_by_any_of_its_paths(data_format):
    folder, buffers = cartpole(data_format=data_format)
    rows = as_rows(buffers)
    assert rows["terminals"].any() and rows["timeouts"].any()
    for name in ("me/cart-v0", folder, folder.parent, folder / "metadata.json", "minari/me/cart-v0"):
        dataset = load_dataset(str(name))
        assert_array_equal(dataset.episodes.observations, np.concatenate([b.observations for b in buffers]))
        assert_array_equal(dataset.episodes.actions, rows["actions"])
        assert_array_equal(dataset.episodes.terminated, rows["terminals"])
        assert dataset.episodes.learnable_lengths.tolist() == [len(buffer.rewards) for buffer in buffers]
        assert (dataset.env_id, dataset.score_scale) == ("CartPole-v1", None)


def test_the_folder_above_a_set_points_to_it():
    folder, _ = cartpole()
    with pytest.raises(UserError, match=f"Did you mean {folder.parent}"):
        load_dataset("minari")


def test_an_episode_without_its_last_observation_is_refused():
    cartpole(lambda buffers: [buffers[0], replace(buffers[1], observations=buffers[1].observations[:-1])])
    with pytest.raises(UserError, match=r"episode 1, .* T\+1 observations"):
        load_dataset("me/cart-v0")


def test_nan_is_named_by_episode_row_and_column():
    def spoil(buffers):
        buffers[2].observations[5, 3] = np.nan
        return buffers

    cartpole(spoil)
    with pytest.raises(UserError, match="episode 2, observations, row 5, column 3"):
        load_dataset("me/cart-v0")


def test_an_arrow_episode_that_minari_would_split_is_refused():
    def stretch(buffers):
        names = ("observations", "actions", "rewards", "terminations", "truncations")
        long = {name: getattr(buffers[0], name)[:1].repeat(33_000 + (name == names[0]), 0) for name in names}
        return [replace(buffers[0], **long), buffers[1]]

    cartpole(stretch, data_format="arrow")
    with pytest.raises(UserError, match="32,767"):
        load_dataset("me/cart-v0")


@pytest.mark.parametrize("spaces", [{}, {"action_space": None}], ids=["with spaces", "without"])
def test_the_entry_point_in_the_metadata_is_never_imported(spaces, rrl_command, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    spec = json.loads(gym.spec("CartPole-v1").to_json()) | {"id": "planted:Env-v0", "entry_point": "planted:Env"}
    cartpole(metadata={"env_spec": json.dumps(spec), **spaces})
    status, _, _ = rrl_command("train", "env.dataset=me/cart-v0", *QUICK)
    assert status == (2 if spaces else 0)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("name", "low", "high"), [("pendulum", -900, -450), ("cartpole", 40, 200)])
def test_generated_sets_are_ordinary_far_from_optimal_and_repeatable(name, low, high, monkeypatch):
    dataset_id = f"rrl/{name}/mixed-v0"
    monkeypatch.setitem(generate.RECIPES, dataset_id, generate.RECIPES[dataset_id]._replace(episodes=15))
    dataset = load_dataset(dataset_id)
    assert low < dataset.episodes.returns.mean() < high
    assert minari.load_dataset(dataset_id).total_episodes == 15
    assert list(minari.list_local_datasets()) == [dataset_id]
    minari.delete_dataset(dataset_id)
    assert load_dataset(dataset_id).sha256 == dataset.sha256


def test_the_real_door_set_trains_without_its_simulator(rrl_command, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(shared("minari-door-human")))
    status, _, err = rrl_command(
        "train", "env.dataset=D4RL/door/human-v2", "env.id=AdroitHandDoor-v1", "out=run", *QUICK
    )
    assert status == 0 and "Evaluation is off" in err
    result = result_of("run")
    assert (result["dataset"]["episodes"], result["dataset"]["steps"], result["return_mean"]) == (25, 6729, None)
    assert result["dataset"]["return_mean"] == pytest.approx(802.81, abs=0.005)


def test_jobs_that_want_one_set_at_once_make_it_once(monkeypatch):
    made = []
    monkeypatch.setattr(
        "rrl.data.sources.minari_store.generate_dataset", lambda *given: made.append(generate.generate_dataset(*given))
    )
    with ThreadPoolExecutor(3) as pool:
        sets = list(pool.map(load_dataset, ["rrl/tmaze/length-3-distractors-0-v0"] * 3))
    assert len(made) == len({dataset.sha256 for dataset in sets}) == 1
