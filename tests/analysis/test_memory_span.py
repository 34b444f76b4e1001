import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rrl
from helpers import QUICK, SEED, config_of, record
from rrl.analysis.lag_scan import _scores, scan_lags
from rrl.analysis.memory_span import Span
from rrl.config import TaskInfo
from rrl.workflows.auto_model import choice_for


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
    monkeypatch.setattr("rrl.workflows.auto_model.measure_memory", lambda *_: ({}, Span(199, {}, True)))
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
