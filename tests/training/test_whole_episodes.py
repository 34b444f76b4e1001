"""Runs with `train.seq_len=episode`."""

import pytest
import yaml

import rrl
from helpers import QUICK, assert_same_training, pendulum, record, result_of
from rrl.training.sources import OnlineSource

WHOLE = [*QUICK, "train.seq_len=episode", "model=mingru"]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("CartPole-v1", ["env.dataset=data.hdf5"]),
        ("CartPole-v1", ["algo=dqn", "online.warmup=40", "algo.td_lambda=0.9"]),
        ("Pendulum-v1", ["algo=sac", "online.warmup=40"]),
        ("Pendulum-v1", ["env.dataset=data.hdf5", "online.enabled=true", "online.warmup=40"]),
    ],
    ids=["offline", "dqn", "sac", "mixed"],
)
def test_every_algorithm_trains_on_them_and_resumes_bit_for_bit(env_id, options, rrl_command):
    record(env_id, 6)
    whole, halves = (rrl.train([*WHOLE, f"env.id={env_id}", *options, f"train.steps={steps}"]) for steps in (10, 5))
    assert rrl_command("resume", f"run={halves}", "train.steps=10")[0] == 0
    assert_same_training(halves, whole)
    assert result_of(whole)["steps"] == 10


def test_the_data_gets_its_share_of_the_batches_however_long_its_episodes_are(monkeypatch):
    lengths, sample = [], OnlineSource.sample
    monkeypatch.setattr(
        OnlineSource, "sample", lambda *given: lengths.append((batch := sample(*given)).mask.shape[1]) or batch
    )
    online = ["online.enabled=true", "online.warmup=20", "online.data_share=0.25", "env.kwargs.max_episode_steps=5"]
    rrl.train(pendulum(*WHOLE, *online, "algo=sac", "train.batch_size=1", "train.steps=100"))
    assert 15 < sum(length > 5 for length in lengths) < 35


def test_a_few_episodes_are_not_cut_up_to_hold_some_out():
    assert result_of(rrl.train([*WHOLE, f"env.dataset={record('Pendulum-v1')}"]))["heldout"] is None


@pytest.mark.parametrize(("seq_len", "timescale"), [("episode", 2000), (5, 13)])
def test_mingrus_timescale_follows_the_longest_row(seq_len, timescale):
    run = rrl.train(pendulum("model=mingru", f"train.seq_len={seq_len}"))
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["timescale"] == timescale


@pytest.mark.parametrize(
    ("option", "message"), [("train.batch_size=5001", "limit of 1,000,000"), ("train.cuda_graph=true", "one shape")]
)
def test_what_they_cannot_do_is_refused(option, message, rrl_command):
    status, _, err = rrl_command("train", *pendulum(*WHOLE, option))
    assert status == 2 and message in err
