from dataclasses import replace

import numpy as np
import pytest

from helpers import CONTINUOUS, random_episodes
from rrl.data.episodes import Episodes
from rrl.data.scales import measure_scales


@pytest.mark.parametrize("block", [3, 1 << 20])
def test_scales_use_logged_frames_and_changes_within_episodes(block, monkeypatch):
    monkeypatch.setattr("rrl.data.blocks.BLOCK_VALUES", block)
    moving = np.array([0, 2, 4, 100, 98, 98.0])  # the last is a copy, which replaces a missing frame
    frames = np.stack([moving, np.full(6, 7.0), np.zeros(6)], 1)
    actions = np.array([[1, 0], [-1, 0], [1, 0], [-1, 0.0]])
    episodes = Episodes(frames, actions, np.ones(4), np.zeros(4, bool), np.array([2, 2]), np.array([True, False]))
    scales = measure_scales(episodes, CONTINUOUS)
    assert scales.frame_mean.tolist() == pytest.approx([40.8, 7, 0])
    assert scales.frame_std.tolist() == pytest.approx([moving[:5].std(), 7, 1])
    assert scales.change_std.tolist() == pytest.approx([2, 7, 1])
    assert scales.action_variance == 0.5


@pytest.mark.parametrize(
    ("rewards", "terminate", "expected"),
    [
        ([1, 7], False, (4, 3)),
        ([1, 7], True, (0, 5)),
        ([2, 2], True, (0, 2)),
        ([0, 0], True, (0, 1)),
        ([2, 2], False, (2, 2)),
    ],
)
def test_rewards_are_shifted_only_if_no_episode_terminates(rewards, terminate, expected):
    episodes = replace(random_episodes(CONTINUOUS, [2], terminate=terminate), rewards=np.array(rewards))
    scales = measure_scales(episodes, CONTINUOUS)
    assert (scales.reward_shift, scales.reward_std) == expected
