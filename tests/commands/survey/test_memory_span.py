from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rrl
from helpers import QUICK, SEED, config_of, pendulum, record
from rrl.commands.job.auto_model import choice_for
from rrl.commands.survey.lag_scan import _scores, scan_lags
from rrl.commands.survey.memory_span import Span, _rows, _untested
from rrl.config import TaskInfo


def test_the_scores_are_those_of_a_plain_loop():
    errors, factors, inputs = torch.randn(3, 4, 7, 2).unbind()
    products = errors[..., None] * factors[..., None, :]
    products = products - products.mean((0, 1))
    terms = [products[:, lag:, :, :, None] * inputs[:, :-lag, None, None] for lag in range(1, 7)]
    expected = torch.stack([it.sum((0, 1)) / it.square().sum((0, 1)).sqrt() for it in terms], -1)
    assert_close(_scores(errors, factors, inputs).float(), expected, atol=1e-4, rtol=0)


def test_an_input_that_matters_at_one_step_of_a_row_is_found_and_noise_is_not():
    torch.manual_seed(SEED)
    inputs, errors, factors = torch.randn(400, 300, 3), torch.randn(400, 300, 2) / 1000, torch.ones(400, 300, 2)
    factors[..., 1] = torch.randn(400, 300).sign()
    errors[:, 280, 1] = inputs[:, 30, 2].sign() * factors[:, 280, 1]
    (lag,) = (it for it in scan_lags(errors, factors, inputs) if it.share > 0.01)
    assert lag[:3] == (1, 250, 2) and lag.share > 0.4  # a Gaussian's sign explains 2 / π of it


@pytest.mark.slow
@pytest.mark.learning
def test_an_actions_delay_is_measured_and_sets_the_slices_and_the_discount(capsys):
    actions = np.random.default_rng(SEED).integers(2, size=(20, 700))
    rewards = np.pad(actions, ((0, 0), (150, 0)))[:, :700]
    data = {"obs": np.zeros((14_000, 1)), "action": actions.ravel(), "reward": rewards.ravel()}
    config = config_of(rrl.train(["model=auto", "train.steps=1"], data=data | {"episode": np.arange(14_000) // 700}))
    assert (config["model"]["name"], config["algo"]["gamma"]) == ("mingru", 0.99667)
    assert [config["train"][key] for key in ("memory_steps", "seq_len", "burn_in", "steps")] == [150, 150, 150, 1]
    assert "model=auto chose model=mingru" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("steps", "longest", "name", "seq_len", "burn_in"),
    [
        (0, 1000, "lstm", None, None),
        (8, 9, "lstm", None, None),
        (16, 1000, "lstm", None, 16),
        (10, 11, "mingru", "episode", None),
        (100, 400, "mingru", "episode", None),
        (100, 401, "mingru", 100, 100),
    ],
)
def test_the_choice_for_a_span(steps, longest, name, seq_len, burn_in):
    chosen, values, _ = choice_for(Span(steps, {}), TaskInfo(True, True, 2, [2], longest, logged_steps=10_000), 0.99)
    assert (chosen, values.get("train.seq_len"), values.get("train.burn_in")) == (name, seq_len, burn_in)
    assert "algo.gamma" not in values


def test_the_users_values_stay_and_short_slices_get_a_warning(monkeypatch, rrl_command):
    monkeypatch.setattr("rrl.commands.job.auto_model.measure_memory", lambda *_: ({}, Span(199, {}, True)))
    given = [*QUICK, "model=auto", f"env.dataset={record('Pendulum-v1')}", "train.seq_len=8", "algo.gamma=0.99"]
    status, _, err = rrl_command("train", *given, "out=run")
    assert status == 0 and "The history matters for 199 steps" in err
    assert (config_of("run")["train"]["seq_len"], config_of("run")["algo"]["gamma"]) == (8, 0.99)
    assert rrl_command("resume", "run=run", "train.steps=5")[0] == 0
    policy = rrl.load_policy("run")
    assert policy.act(gym.make("Pendulum-v1").reset()[0], policy.initial_carry())[0].shape == (1,)


def test_with_no_data_it_is_the_default_memory():
    run = rrl.train([*QUICK, "model=auto", "algo=dqn", "env=cartpole", "online.warmup=9"])
    assert config_of(run)["model"]["name"] == "lstm"


@pytest.mark.learning
def test_a_continuous_action_with_a_short_delay_becomes_an_input():
    rng, steps = np.random.default_rng(SEED), np.arange(4000)
    actions = rng.uniform(-1, 1, 4000)
    data = {"obs": rng.normal(size=4000), "action": actions, "reward": np.roll(actions, 3), "episode": steps // 100}
    config = config_of(rrl.train(["model=auto", "train.steps=1"], data=data))
    assert config["model"]["previous_action"] and config["train"]["memory_steps"] in (3, 4)


def test_a_lag_is_found_in_any_group_of_columns(monkeypatch):
    monkeypatch.setattr("rrl.commands.survey.lag_scan.BLOCK_SCORES", 300)
    inputs, errors = torch.randn(20, 50, 3), torch.randn(20, 50, 5)
    errors[:, 7:, 3] = inputs[:, :-7, 1]
    assert [it[:3] for it in scan_lags(errors, torch.ones(20, 50, 1), inputs) if it.share > 0.2] == [(3, 7, 1)]


@pytest.mark.parametrize(
    ("lengths", "frame", "longest", "fewest_rows", "notes"),
    [
        ([1000] * 100, 17, 1000, 100, []),
        ([1000] * 100, 64, 555, 100, ["Lags of 555 steps"]),
        ([50] * 2000 + [100_000], 2, 100, 2000, ["Lags of 100 steps"]),
        ([3000], 2, 300, 10, ["Lags of 300 steps", "A cue that matters"]),
    ],
)
def test_the_scan_says_what_it_cannot_test(lengths, frame, longest, fewest_rows, notes):
    probe = SimpleNamespace(sizes=[frame, 1, 8], spec=SimpleNamespace(frame_shape=(frame,)))
    rows = _rows(np.array(lengths), probe)
    assert (rows[:, 2] - rows[:, 1]).max() == longest and len(rows) >= fewest_rows
    assert [it[:17].strip() for it in _untested(rows, np.array(lengths))] == [it[:17].strip() for it in notes]


@pytest.mark.parametrize(("span", "expected"), [(12, ["lstm", 8, 32]), (100, ["mingru", 100, 100])])
def test_a_given_span_is_used_and_dqn_keeps_its_burn_in(span, expected):
    data = {"obs": np.zeros(500), "action": np.arange(500) % 2, "reward": np.ones(500)}
    config = config_of(rrl.train(["model=auto", "algo=dqn", "train.steps=1", f"train.memory_steps={span}"], data=data))
    assert [config["model"]["name"], config["train"]["seq_len"], config["train"]["burn_in"]] == expected
    assert config["train"]["memory_steps"] == span


@pytest.mark.parametrize(("model", "reach"), [(["model=mlp"], 0), (["model=transformer", "model.window=4"], 4)])
def test_a_model_that_cannot_see_the_span_gets_a_warning(model, reach, rrl_command):
    err = rrl_command("train", *pendulum(*model, "train.seq_len=episode", "train.memory_steps=50"))[2]
    assert f"sees at most {reach} steps back" in err


def test_attention_over_long_episodes_counts_in_the_memory_estimate(monkeypatch):
    monkeypatch.setattr("rrl.training.memory.free_bytes", lambda: 4 << 30)
    data = {"obs": np.zeros(20_000), "action": np.arange(20_000) % 2, "reward": np.ones(20_000)}
    with pytest.raises(ValueError, match=r"model\.window=2048.* would take about"):
        rrl.train(["model=transformer", "train.seq_len=episode", "device=cpu", "eval.holdout=0"], data=data)
