import json
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose
from torch.testing import assert_close

import rrl
from helpers import QUICK, SEED, on_call, python, result_of, sending
from rrl.runtime.adam import Adam
from rrl.world.recurrent import Recurrent
from worlds import TASK, first_order_log, lagged_log, report_of, world_and_log

pytestmark = pytest.mark.usefixtures("no_world_pictures")


@pytest.fixture
def linear():
    return rrl.fit(TASK | {"out": "world"}, data=lagged_log())


def curved_log(steps=1500):
    """x' = sin(3 a), with a reward of a², and a true end after each action above 0.8."""
    actions = np.random.default_rng(0).uniform(-1, 1, steps)
    states = np.sin(3 * np.append(0, actions))
    return {
        "obs": states[:-1],
        "next_obs": states[1:],
        "action": actions,
        "reward": actions**2,
        "terminated": actions > 0.8,
    }


def test_the_world_recovers_the_plant_and_predicts_it_in_the_users_units(linear):
    world, report = rrl.load_world(linear), report_of(linear)
    assert (report["kind"], report["delay"], list(report["errors"])) == ("linear", 1, ["observations[0]"])
    # A step of 0.4 arrives one step late, and then half of what remains arrives in each step.
    response = report["step_responses"]["actions"]["columns"]["observations[0]"]["change"]
    assert_allclose(response[:4], [0, 0.4, 0.6, 0.7], atol=2e-3)
    assert all(it["error"] < 0.01 < 0.3 < it["no_change"] for it in report["errors"]["observations[0]"].values())
    past, actions = [[0, 0, 9], [0.5, 1, 9], [1.5, -1, 9]], [[1], [0.5], [-1], [0], [0]]
    assert_allclose(world.predict(past, actions, [[0], [1], [0]])[:, :2], [[1, 0], [-0.5, 1], [0, 0]], atol=0.01)
    assert_allclose(world.predict(past, actions)[:, :2], [[1, -1], [-0.75, -1], [-0.625, -1]], atol=0.01)
    for arguments, message in [
        ((past, actions[:2]), "3 or more actions"),
        ((actions, actions), "steps, 3"),
        ((past, actions, [[0]]), "3 future"),
    ]:
        with pytest.raises(ValueError, match=message):
            world.predict(*arguments)


def test_predictions_keep_to_the_rate_and_an_actuator_is_computed():
    rng = np.random.default_rng(0)
    valve = np.append(50, 50 + 30 * np.sin(rng.uniform(-0.3, 0.3, 400).cumsum()))
    data = {"obs_level": np.roll(valve, 1) / 10, "obs_valve": valve, "action": np.roll(valve, -1)}
    task = {"env.actuator": ["obs_valve"], "env.limits": {"low": 0, "high": 100, "rate": 10}}
    world = rrl.load_world(rrl.fit(task, data={name: column[1:-1] for name, column in data.items()}))
    assert_allclose(world.predict([[4, 40]], [100] * 3), [[4, 50], [5, 60], [6, 70]], atol=0.05)


@pytest.mark.learning
def test_a_network_learns_what_is_not_linear_with_the_reward_and_the_ends():
    world, log = world_and_log({"world.steps": 500}, curved_log())
    assert (world.report["kind"], world.report["reward"]) == ("recurrent", "learned")
    actions = torch.tensor([[-0.5], [0.5], [0.9]])
    assert_allclose(world.predict([[0]], actions), np.sin(3 * actions.numpy()), atol=0.15)
    predicted = world.model.predict(world.model.observe(log, torch.tensor([5, 5, 5]), torch.zeros(3)), actions)
    assert_allclose(predicted.reward.mean(0), actions[:, 0] ** 2, atol=0.15)
    assert predicted.end.mean(0).round().tolist() == [0, 0, 1]


def test_stepping_equals_running_over_the_sequence():
    """Fed the log's own rows one at a time, a network reaches the state that it computes from the whole history."""
    world, log = world_and_log(TASK, lagged_log(10))
    model, start = Recurrent(world.model.spec, world.model.roles, 16).with_scales_of(world.model), torch.tensor([0, 41])
    state = model.observe(log, start, start)
    for step in range(1, 12):
        state = model.advance(state, model.rows(log, start + step))
        assert_close(state, model.observe(log, start + step, start), atol=1e-4, rtol=0)


def test_the_choice_of_model_and_its_reported_error_do_not_follow_the_seed():
    data = first_order_log(700, lambda step, x, rng: rng.uniform(-1, 1), noise=0.1)
    data["obs"] = np.tanh(2 * data["obs"])
    reports = [report_of(rrl.fit({"world.steps": steps, "seed": seed}, data=data)) for steps, seed in ((1, 0), (1, 1))]
    assert [report["kind"] for report in reports] == ["linear", "linear"]
    first, second = (report["errors"]["obs"]["16"] for report in reports)
    assert first["error"] == pytest.approx(second["error"], rel=0.1) and 0 < first["standard_error"] < first["error"]


@pytest.mark.learning
def test_a_forecast_under_disturbances_is_nearly_as_good_as_the_plants_own_equation():
    data = first_order_log(6000, lambda step, x, rng: rng.normal() - x)
    world = rrl.load_world(rrl.fit({"world.steps": 2}, data=data))
    x, actions = first_order_log(1500, lambda step, x, rng: rng.normal() - x, seed=SEED + 100).values()
    errors = []
    for now in range(300, 1400, 40):
        load, exact = (x[now] - 0.8 * x[now - 1]) / 0.2 - actions[now - 1], x[now]
        for step in range(8):
            exact = 0.8 * exact + 0.2 * (actions[now + step] + load * 0.98 ** (step + 1))
        errors.append(
            np.array([world.predict(x[now - 250 : now + 1], actions[now - 250 : now + 8])[-1, 0], exact]) - x[now + 8]
        )
    ours, best = np.sqrt(np.square(errors).mean(0))
    assert world.report["method"] == "instruments" and ours < 1.4 * best


def test_a_world_holds_no_copy_of_the_log_and_its_environment_reads_that_from_where_it_lies():
    np.savez("log.npz", **(data := lagged_log()))
    folder = rrl.fit(TASK | {"env.dataset": "log.npz", "out": "world"})
    stored = b"".join(file.read_bytes() for file in folder.iterdir())
    assert sum(value.tobytes() in stored for value in data["observations"][:200].astype("f4").ravel()) < 10
    Path("log.npz").rename("moved.npz")
    with pytest.raises(ValueError, match=r"env\.kwargs\.dataset"):
        gym.make("rrl:World-v0", path=folder)
    assert gym.make("rrl:World-v0", path=folder, dataset="moved.npz").reset(seed=0)[0][1] in data["observations"][:, 1]


@pytest.mark.parametrize("name", ["fit.json", "predictions.png"])
def test_a_users_file_is_not_overwritten(name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    with pytest.raises(ValueError, match="is not rrl's"):
        rrl.fit(TASK | {"out": "out"}, data=lagged_log())
    assert Path("out", name).read_text() == "{}"


def test_it_is_a_gymnasium_environment_that_sac_trains_in(linear):
    env = gym.make("rrl:World-v0", path=linear)
    check_env(env.unwrapped, skip_render_check=True)
    first = env.reset(seed=0)[0]
    second, third = (env.step([action]) for action in (1.0, 0.0))
    assert third[0][0] == pytest.approx(second[0][0] / 2 + 1 + second[0][1] / 4, abs=0.02) and first[2] == third[0][2]
    assert third[1] == pytest.approx(-((third[0][0] - 1) ** 2), abs=1e-5)
    run = rrl.train(["algo=sac", "env.id=rrl:World-v0", f"env.kwargs.path='{linear}'", "online.warmup=20", *QUICK])
    assert result_of(run)["return_mean"] < 0


def test_the_environment_is_registered_even_if_rrl_is_imported_first():
    code = "import sys, rrl; assert 'gymnasium' not in sys.modules; import gymnasium; gymnasium.spec('World-v0')"
    assert python("-c", code).returncode == 0


def test_an_action_that_never_varied_is_named():
    log = lagged_log()
    log["actions"] = np.column_stack([log["actions"], np.full(len(log["actions"]), 0.5)])
    report = report_of(rrl.fit(TASK, data=log))
    assert report["unclear_actions"] == ["actions[1]"] and "actions[1] never varies" in report["warnings"][0]


def test_an_interrupted_fit_goes_on_to_the_same_world(rrl_command, monkeypatch):
    np.savez("log.npz", **curved_log(300))
    command = ["fit", "env.dataset=log.npz", "world.steps=70"]
    assert rrl_command(*command, "out=whole")[0] == 0
    on_call(monkeypatch, Adam, "set_learning_rate", 55, sending(signal.SIGTERM))
    status, _, err = rrl_command(*command, "out=parts")
    assert status == 143 and "same command" in err and Path("parts/fit_checkpoint.pt").exists()
    status, out, _ = rrl_command(*command, "out=parts", "json=true")
    assert status == 0 and json.loads(out)["errors"] == report_of("whole")["errors"]
    assert json.loads(out)["relative_errors"] == report_of("whole")["relative_errors"]
    assert_close(rrl.load_world("parts").model.state_dict(), rrl.load_world("whole").model.state_dict(), atol=0, rtol=0)
    status, _, err = rrl_command(*command, "out=parts", "seed=9")
    assert status == 2 and "holds another world" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.arange(400) % 2}, "discrete.*se algo=cql"),
        ({"observations": np.zeros((400, 8, 8, 3), np.uint8)}, "use algo=td3_bc or algo=cql"),
        ({"observations": np.ones((400, 2))}, "nothing to learn"),
        ({"timeouts": np.arange(400) % 10 > 0}, "at least 100 steps"),
    ],
)
@pytest.mark.parametrize("command", [rrl.fit, rrl.train])
def test_what_cannot_be_modelled_is_refused_before_a_folder_is_made(command, change, message):
    with pytest.raises(ValueError, match=message):
        command(
            {"out": "out"} | ({"algo": "model_based"} if command is rrl.train else {}), data=lagged_log(10) | change
        )
    assert not Path("out").exists()
