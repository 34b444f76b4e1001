from collections import Counter

import numpy as np
import pytest
import torch

from helpers import CPU, everything
from rrl.core.errors import UserError
from rrl.data.actions import DiscreteActions
from rrl.data.episodes import Episodes
from rrl.data.replay.logged import ReplayBuffer
from rrl.data.spec import Spec

SPEC = Spec((1,), None, DiscreteActions(tuple(range(2000))))


def coded(lengths, complete=True, terminate=False):
    """Step t of episode e has 100e + t as its observation, action and reward."""
    steps = np.concatenate([100 * episode + np.arange(length) for episode, length in enumerate(lengths)])
    frames = np.concatenate([100 * episode + np.arange(length + 1) for episode, length in enumerate(lengths)])
    terminated = np.zeros(len(steps), dtype=bool)
    terminated[np.cumsum(lengths) - 1] = terminate
    return Episodes(frames[:, None], steps, steps, terminated, np.array(lengths), np.full(len(lengths), complete))


@pytest.mark.parametrize("seed", range(12))
def test_a_row_is_one_slice_of_one_episode(seed):
    rng = np.random.default_rng(seed)
    lengths, seq_len, burn_in = rng.integers(1, 15, size=5), int(rng.integers(1, 7)), int(rng.integers(0, 6))
    batch = everything(ReplayBuffer(coded(lengths, terminate=True), SPEC, seq_len, burn_in, CPU))
    assert batch.observations.shape[1:] == (burn_in + seq_len + 1, 1)
    for row, frames in enumerate(batch.observations[..., 0].long().tolist()):
        warm, count = int(batch.burn_in[row]), int(batch.mask[row].sum())
        episode, first_step = divmod(frames[0], 100)
        assert count and batch.mask[row, :count].all()
        assert {frame // 100 for frame in frames} == {episode}  # padding too
        assert frames[: warm + count + 1] == list(range(frames[0], frames[0] + warm + count + 1))
        assert warm == burn_in or first_step == 0
        supervised = frames[warm : warm + count]
        assert batch.actions[row, :count].tolist() == batch.rewards[row, :count].tolist() == supervised
        assert batch.terminated[row, :count].tolist() == [step % 100 == lengths[episode] - 1 for step in supervised]
        assert batch.previous_actions[row, 1 : warm + count + 1].tolist() == frames[: warm + count]
        assert batch.started[row] == (first_step > 0)
        if first_step:
            assert batch.previous_frame[row] == batch.previous_actions[row, 0] == frames[0] - 1


@pytest.mark.parametrize(("complete", "terminate"), [(True, False), (False, True), (False, False)])
def test_every_step_with_a_successor_lies_in_seq_len_windows(complete, terminate):
    lengths, seq_len = [1, 3, 4, 5, 12, 1], 4
    batch = everything(ReplayBuffer(coded(lengths, complete, terminate), SPEC, seq_len, 2, CPU))
    lost = not (complete or terminate)
    expected = {
        100 * episode + step: seq_len for episode, length in enumerate(lengths) for step in range(length - lost)
    }
    assert Counter(batch.actions[batch.mask].tolist()) == expected


def test_sampling_reaches_all_steps_at_the_same_rate():
    batch = ReplayBuffer(coded([1, 3, 4, 5, 12]), SPEC, 4, 2, CPU).sample(40_000)
    counts = torch.unique(batch.actions[batch.mask], return_counts=True)[1]
    assert len(counts) == 25
    assert counts.tolist() == pytest.approx([40_000 * 4 / (25 + 5 * 3)] * 25, rel=0.06)


def test_data_with_no_successor_at_all_is_refused():
    with pytest.raises(UserError, match="No step has a successor"):
        ReplayBuffer(coded([1, 1], complete=False), SPEC, 4, 2, CPU)


@pytest.mark.parametrize("seed", range(4))
def test_whole_episodes_of_uneven_length_leave_under_a_third_of_a_row_as_padding(seed):
    lengths = np.random.default_rng(seed).choice([1, 2, 3, 5, 6, 7, 20, 25, 29, 60, 99], size=15)
    replay = ReplayBuffer(coded(lengths, terminate=True), SPEC, None, 5, CPU)
    for batch in (replay.sample(4) for _ in range(30)):
        assert (batch.mask.float().mean(1) > 2 / 3).all() and not batch.started.any() and not batch.burn_in.any()
        for row, frames in enumerate(batch.observations[..., 0].long().tolist()):
            episode, count = frames[0] // 100, int(batch.mask[row].sum())
            assert count == lengths[episode] and batch.terminated[row, count - 1]
            assert frames[: count + 1] == list(range(100 * episode, 100 * episode + count + 1))


def test_with_whole_episodes_every_step_has_equal_weight_in_the_mean_loss():
    replay, weights = ReplayBuffer(coded([1, 2, 8, 9, 11, 30]), SPEC, None, 0, CPU), torch.zeros(600)
    for batch in (replay.sample(64) for _ in range(3000)):
        weights += torch.bincount(batch.actions[batch.mask], minlength=600) / batch.mask.sum() / 3000
    assert weights[weights > 0].tolist() == pytest.approx([1 / 61] * 61, rel=0.3)


@pytest.mark.parametrize(("lengths", "held"), [([6] * 20, 12), ([40, 25, 3], 6)], ids=["episodes", "middles"])
def test_a_split_divides_the_steps_and_keeps_each_with_its_own_frames(lengths, held):
    parts = [everything(part) for part in ReplayBuffer(coded(lengths, terminate=True), SPEC, 1, 0, CPU).split(0.1)]
    assert sorted(torch.cat([part.actions[:, 0] for part in parts]).tolist()) == coded(lengths).actions.tolist()
    assert len(parts[1].actions) == held and parts[0].terminated.any()
    assert all((part.observations[..., 0] == part.actions + torch.arange(2)).all() for part in parts)
