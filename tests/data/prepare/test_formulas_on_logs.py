import numpy as np
import pytest

from helpers import write_hdf5
from logs import by_episode, read, read_text
from rrl.core import UserError

LOG = "episode,obs,action,cost,mode / a,1,.5,10,AUTO / a,2,.25,20,auto / a,4,1,30,MAN / b,8,.5,40,AUTO / b,16,2,50,AUTO"


@pytest.mark.parametrize(
    ("formula", "rewards"),
    [
        ("-cost", [-10, -20, -30, -40, -50]),
        ("next(obs) - obs", [1, 2, 8]),
        ("next(next(obs[0]))", [4]),
        ("action - previous(action)", [0, -0.25, 0.75, 0, 1.5]),
        ("previous(next(COST)) * (mode == 'Auto')", [10, 20, 0, 40, 50]),
    ],
)
def test_a_reward_never_reads_another_episode(formula, rewards):
    assert read_text(LOG, reward=formula, ends="truncated").episodes.rewards.tolist() == rewards


def test_the_row_that_next_reads_becomes_the_final_observation():
    found = read_text(LOG, reward="next(obs)", baseline="mode == 'AUTO'", constraints={"low": "next(obs) <= 4"})
    assert found.episodes.observations.ravel().tolist() == [1, 2, 4, 8, 16] and found.episodes.complete.all()
    assert found.baseline.tolist() == [True] * 3 and found.broken["low"].tolist() == [False, False, True]


def test_final_observations_serve_next_and_a_true_end_keeps_its_step():
    assert read_text("obs,action,next_obs / 1,.5,2 / 2,.5,3", reward="next(obs)").episodes.rewards.tolist() == [2, 3]
    assert read_text("episode,obs,action,s / a,1,.5,5 / a,2,,7", reward="next(s)").episodes.rewards.tolist() == [7]
    ended = read_text("obs,action,terminated / 1,.5,0 / 2,.5,1", reward="next(obs)")
    assert ended.episodes.rewards.tolist() == [2, 2] and by_episode(ended) == [[1, 2]]


def test_a_meter_keeps_all_its_digits():
    found = read_text("obs,action / 123456789.25,.5 / 123456789.75,.5", reward="next(obs) - obs")
    assert found.episodes.rewards.tolist() == [0.5]


def test_unnamed_entries_and_the_logged_reward_can_be_read():
    frames = np.arange(8.0).reshape(4, 2)
    path = write_hdf5("log.h5", observations=frames, actions=-frames, rewards=np.ones(4), terminals=np.zeros(4))
    assert read(path, reward="reward + obs[1] * action[0]").episodes.rewards.tolist() == [1, -5, -19, -41]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward": "1 / (cost - 30)"}, "env.reward is inf at .*log.csv, row 4"),
        ({"reward": "-cots"}, "Did you mean cost"),
        ({"baseline": "cost > 99"}, "true in no row"),
        ({"columns": {"reward": "-cost"}}, "env.reward=-cost"),
        ({"columns": {"observation": "-obs"}}, "no such column"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        read_text(LOG, **keys)
