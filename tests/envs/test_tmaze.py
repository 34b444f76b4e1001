import gymnasium as gym
import numpy as np
import pytest

import rrl
from helpers import QUICK, SEED, result_of
from rrl.data.sources.load import load_dataset
from rrl.envs.tmaze import BACK, DOWN, FORWARD, UP


def walk(actions, seed=0, **kwargs):
    """The goal's side, then each step's (observation, reward, terminated)."""
    env = gym.make("TMaze-v0", **kwargs)
    cue = env.reset(seed=seed)[0][1]
    return cue, [(seen.tolist(), reward, over) for seen, reward, over, _, _ in map(env.step, actions)]


@pytest.mark.parametrize("turn", [UP, DOWN])
def test_only_the_first_frame_tells_which_turn_is_rewarded(turn):
    side, cues = 1 if turn == UP else -1, set()
    for seed in range(8):
        cue, steps = walk([FORWARD, FORWARD, FORWARD, turn], seed, length=3)
        assert steps == [([0, 0], 0, False), ([0, 0], 0, False), ([1, 0], 0, False), ([1, side], cue == side, True)]
        cues.add(cue)
    assert cues == {-1, 1}


def test_falling_behind_costs_at_every_step_and_misses_the_goal():
    _, steps = walk([FORWARD, BACK, UP, FORWARD, FORWARD], length=4)
    assert [reward for _, reward, _ in steps] == [0, -0.25, -0.25, -0.25, 0]


def test_the_generated_set_turns_at_random_so_imitation_gets_half():
    episodes = load_dataset("rrl/tmaze/length-5-distractors-2-v0").episodes
    frames, actions = episodes.observations.reshape(200, 7, 4), episodes.actions.reshape(200, 6)
    assert (actions[:, :-1] == FORWARD).all() and set(actions[:, -1]) == {UP, DOWN}
    right = (actions[:, -1] == UP) == (frames[:, 0, 1] == 1)
    assert 0.4 < right.mean() < 0.6 and np.array_equal(episodes.returns, right)
    assert frames[..., 2:].std() > 0.5


@pytest.mark.learning
@pytest.mark.parametrize(("model", "low", "high"), [("mingru", 1, 1), ("mlp", 0.3, 0.7)])
@pytest.mark.slow
def test_the_preset_is_solved_by_mingru_and_not_without_memory(model, low, high):
    evaluation = ["eval.episodes=50", "eval.num_envs=50", "device=cpu", f"seed={SEED}"]
    run = rrl.train(["env=tmaze", f"model={model}", "env.kwargs.distractors=1", "train.steps=500", *evaluation])
    assert low <= result_of(run)["return_mean"] <= high


@pytest.mark.parametrize("wrong", ["length=0", "length=2.5", "length=100001", "distractors=-1"])
def test_a_wrong_size_is_refused(wrong, rrl_command):
    status, _, err = rrl_command("train", "env=tmaze", f"env.kwargs.{wrong}", *QUICK)
    assert status == 2 and f"{wrong.split('=')[0]} must be a whole number" in err
