import signal
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import rrl
from helpers import CONTINUOUS, assert_same_training, config_for, metrics_of, on_call, result_of, sending
from logs import write_tank
from rrl.config import EnvConfig
from rrl.losses import lambda_returns
from rrl.nn import Actor
from rrl.world.imagine import Imagination
from rrl.world.model import Dynamics
from rrl.world.objective import Objective
from worlds import TASK, TINY, lagged_log

pytestmark = pytest.mark.usefixtures("no_world_pictures")
LEARNING = TASK | TINY | {"algo.clone_steps": 30, "train.steps": 300, "algo.actor_lr": 0.03, "algo.gamma": 0.8}
LEARNING |= {"env.id": "toy_envs:Lagged-v0", "eval.episodes": 50, "eval.num_envs": 50}


@pytest.fixture
def short_warm_up(monkeypatch):
    monkeypatch.setattr("rrl.algos.model_based.CRITIC_WARM_UP", 2)


@pytest.mark.learning
def test_the_policy_nears_the_optimum_that_is_known_by_hand():
    result = result_of(rrl.train(LEARNING, data=lagged_log()))
    best, steps = -1 / 48, 40
    assert (
        result["dataset"]["return_mean"] / steps < 30 * best and 2 * best < result["return_mean"] / steps < 0.8 * best
    )
    assert not result["improvement"]["kept_clone"] and result["improvement"]["gain"] > 0.2


@pytest.mark.slow
@pytest.mark.learning
def test_a_constraint_is_kept_at_a_cost_in_reward():
    """The best policy is above 1 half of the time, and the controller is so about a tenth of the time."""
    run = rrl.train(LEARNING | {"env.constraints.low": "next(obs[0]) <= 1"}, data=lagged_log(spread=0.4))
    assert metrics_of(run)[-1]["constraints_broken"] < 0.25 and not result_of(run)["improvement"]["kept_clone"]


def test_where_the_log_shows_no_effect_the_policy_is_the_clone_and_the_summary_says_why(short_warm_up, capsys):
    options, data = TASK | TINY | {"algo.clone_steps": 5, "world.steps": 2}, lagged_log(spread=0)
    run, clone = (rrl.train(options | {"train.steps": steps}, data=data) for steps in (12, 5))
    assert "the controller's clone. The log varies the actions too little" in capsys.readouterr().out
    weights = [torch.load(it / "policy.pt")["weights"] for it in (run, clone)]
    assert_close(*weights, atol=0, rtol=0)
    reckless = rrl.train(options | {"train.steps": 12, "algo.caution": 0}, data=data)
    assert not result_of(reckless)["improvement"]["kept_clone"]


def test_no_future_reading_reaches_the_policy():
    world = rrl.load_world(rrl.fit(TASK | {"env.reward": None, "world.steps": 2}, data=lagged_log()))
    spec, log = world.model.layout.spec, world.log
    actor, objective = Actor(spec, config_for(spec).model), Objective(EnvConfig(), spec, range(3))

    def moves(entry, after):
        changed = log.observations.clone()
        changed[after + 1 :, entry] += 0.5
        imagination = Imagination(world.model, replace(log, observations=changed), objective)
        torch.manual_seed(0)
        start = imagination.begin(actor, torch.tensor([20]), torch.tensor([0]), torch.tensor([8]), 8)
        return imagination.roll(actor, start, 10).moves.flatten().detach()

    plain = moves(0, 999)
    assert (moves(1, 24) == plain).tolist() == [True] * 5 + [False] * 5  # an exogenous input counts from its own step
    assert (moves(0, 20) == plain).all()  # the logged future of a learned entry is never read
    assert (moves(2, 0) == plain).all()  # and neither is a hidden entry


def test_a_run_on_a_task_file_resumes_exactly_from_any_phase(short_warm_up, rrl_command, monkeypatch):
    options = TINY | {"env": write_tank(), "algo.clone_steps": 3, "world.steps": 4, "device": "cpu", "algo.caution": 0}
    whole = rrl.train(options | {"train.steps": 10, "out": "whole"})
    on_call(monkeypatch, Dynamics, "logged_beliefs", 2, sending(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt, match="saved at update 0"):
        rrl.train(options | {"train.steps": 10, "out": "parts"})
    for steps in (2, 7, 10):
        assert rrl_command("resume", "run=parts", f"train.steps={steps}")[0] == 0
    assert_same_training("parts", whole)
    policy = rrl.load_policy(whole)
    assert 40 <= policy.act([20, "cold", 50], policy.initial_carry())[0] <= 60


def test_a_fitted_world_is_used_and_copied_if_it_suits_the_task():
    data, world = lagged_log(), rrl.fit(TASK | {"out": "world"}, data=lagged_log(20))
    options = TASK | TINY | {"world.path": "world", "train.steps": 4}
    assert rrl.load_world(rrl.train(options, data=data)).key == rrl.load_world(world).key
    for change, message in [
        ({"env.observe": None}, "leaves out"),
        ({"env.limits.high": 3}, "other actions"),
        ({"env.reward": None}, "another reward"),
    ]:
        with pytest.raises(ValueError, match=message):
            rrl.train(options | change, data=data)
    with pytest.raises(ValueError, match="applies to algo=model_based"):
        rrl.train({"world.path": "world"}, data=data)


def test_lambda_returns_equal_those_worked_by_hand():
    rewards, values = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])
    assert lambda_returns(rewards, torch.tensor([0.5, 0.0, 0.5]), values, 0.5).tolist() == [4, 2, 18]
    assert lambda_returns(rewards, torch.full((3,), 0.5), values, 1).tolist() == [6.5, 11, 18]


def test_a_formula_reads_the_right_imagined_steps():
    env = EnvConfig(
        reward="next(obs[0]) + 10 * previous(obs[1]) + 100 * previous(action[1])",
        constraints={"c": "action[0] <= obs[2]"},
    )
    objective, times = Objective(env, CONTINUOUS, range(3)), torch.arange(4.0)[None, :, None]
    observations, actions = times.expand(1, 4, 3), (times - 1).expand(1, 4, 2) / 2  # action t is t / 2
    assert objective.rewards(observations, actions, None).tolist() == [[2, 63]]
    assert objective.margins(observations, actions).flatten().tolist() == [0.5, 1]
