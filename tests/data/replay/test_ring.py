from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from helpers import CPU, config_for, everything
from rrl.core.errors import UserError
from rrl.data.actions import DiscreteActions
from rrl.data.episodes import Episodes
from rrl.data.replay.logged import ReplayBuffer
from rrl.data.replay.ring import RingBuffer
from rrl.data.spec import Spec
from rrl.training.sources import OnlineSource

SPEC = Spec((2,), None, DiscreteActions(tuple(range(50))))


def ring_of(capacity, num_envs=1, seq_len=4, burn_in=3):
    return RingBuffer(SPEC, np.zeros(2), capacity, num_envs, seq_len, burn_in, CPU)


def feed(ring, env, episode, step, last=False):
    """Frames are (episode, step)."""
    if step == 0:
        ring.start_episode(env, np.array([episode, 0]))
    ring.add(env, np.array(step), 100.0 * episode + step, last, np.array([episode, step + 1]))


def logged(lengths, ended):
    """The same episodes as a data set; `lengths` by episode."""
    steps = [(episode, step) for episode, length in lengths.items() for step in range(length)]
    episodes = Episodes(
        observations=np.array([(episode, step) for episode, length in lengths.items() for step in range(length + 1)]),
        actions=np.array([step for _, step in steps]),
        rewards=np.array([100.0 * episode + step for episode, step in steps]),
        terminated=np.array([episode in ended and step == lengths[episode] - 1 for episode, step in steps]),
        lengths=np.array(list(lengths.values())),
        complete=np.ones(len(lengths), dtype=bool),
    )
    return ReplayBuffer(episodes, SPEC, 4, 3, CPU)


def assert_holds(ring, lengths, ended):
    def rows(batch):
        parts = [
            part.reshape(len(part), -1).float()
            for part in vars(replace(batch, returns_to_go=None)).values()
            if part is not None
        ]
        return sorted(torch.cat(parts, 1).tolist())

    ring.rebuild_index()
    assert rows(everything(ring)) == rows(everything(logged(lengths, ended)))


def test_a_ring_of_100_keeps_episodes_of_37_whole_through_three_wraps():
    ring = ring_of(100)
    for episode in range(9):
        for step in range(37):
            feed(ring, 0, episode, step, last=step == 36)
            # An episode takes 38 rows, so the one before last goes when the running one needs its 25th.
            oldest = episode - (2 if step + 2 <= 24 else 1)
            lengths = dict.fromkeys(range(max(oldest, 0), episode), 37) | {episode: step + 1}
            assert_holds(ring, lengths, ended=range(episode + (step == 36)))
    assert ring.written[0] > 300


@pytest.mark.parametrize("seed", range(3))
def test_simulators_keep_their_newest_episodes_also_after_a_reload(seed):
    rng, ring = np.random.default_rng(seed), ring_of(61, num_envs=3)
    envs, ended = [{} for _ in range(3)], set()
    for time in range(150):
        held = envs[env := rng.integers(3)]
        episode = next((episode for episode in held if episode not in ended), time)
        step = held.get(episode, 0)
        last = bool(rng.random() < 0.3 or step == 18)
        feed(ring, env, episode, step, last)
        held[episode] = step + 1
        ended |= {episode} if last else set()
        while sum(held.values()) + len(held) > 20:
            del held[min(held)]
        if time % 37 == 0:
            state, ring = ring.state_dict(), ring_of(61, num_envs=3)
            ring.load_state_dict(state)
        assert_holds(ring, envs[0] | envs[1] | envs[2], ended)


def test_an_episode_that_cannot_fit_is_named():
    ring = ring_of(5)
    for step in range(4):
        feed(ring, 0, 0, step)
    with pytest.raises(UserError, match=r"online\.replay_size"):
        feed(ring, 0, 0, 4)


def test_a_mixed_batch_takes_its_rows_from_each_source():
    ring = ring_of(20)
    feed(ring, 0, 7, 0)
    config = config_for(SPEC).with_values({"online.data_share": 0.6})
    batch = OnlineSource(Mock(ring=ring), logged({1: 9}, ()), Mock(), config).sample(5)
    assert_close(batch.observations[:, 0, 0], torch.tensor([7.0, 7, 1, 1, 1]))
