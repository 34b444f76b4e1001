"""Logs of closed loops, in which a direct fit would learn the inverse of the controller."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import rrl
from helpers import SEED
from rrl.benchmarks.loops import STRUCTURES
from rrl.core import UserError
from worlds import first_order_log, loop_task, report_of

pytestmark = pytest.mark.usefixtures("no_world_pictures")
QUICK = {"world.steps": 2, "device": "cpu", "seed": SEED}


def response_of(report, action, column):
    """Per unit of the action."""
    found = report["step_responses"][action]
    return np.array(found["columns"][column]["change"]) / found["step"]


def pi(reads=lambda x, rng: x, adds=lambda step, rng: 0):
    integral = 0.0

    def control(step, x, rng):
        nonlocal integral
        error = adds(step, rng) - reads(x, rng)
        integral += 0.3 * error
        return integral + 1.5 * error

    return control


@pytest.mark.learning
@pytest.mark.parametrize(
    ("structure", "excitation"), list(zip(STRUCTURES, ["manual", "setpoints", "dither"] * 2, strict=True))
)
def test_an_effect_is_found_from_what_feedback_did_not_cause(structure, excitation):
    loop, task = loop_task(structure, excitation, resolution=0.001)
    report = report_of(rrl.fit(task | QUICK))
    source = {"setpoints": "changes of SP", "manual": "manual moves", "dither": "feedback does not explain"}[excitation]
    assert report["effects"]["OP"]["identified"] and source in report["effects"]["OP"]["evidence"]
    assert 0.55 < 10 * response_of(report, "OP", "PV")[39] / loop.true_step()[40] < 1.6


def test_a_reading_that_hardly_leaves_its_dead_band_identifies_nothing():
    """The dither's effect mostly stays inside the band, so a fit would find a tenth of the true gain."""
    report = report_of(rrl.fit(loop_task("dead_band", "dither", 4000, seed=0)[1] | QUICK))
    assert not report["effects"]["OP"]["identified"] and "too coarsely" in report["effects"]["OP"]["evidence"]


@pytest.mark.learning
@pytest.mark.parametrize("structure", STRUCTURES)
def test_feedback_alone_identifies_nothing(structure):
    report = report_of(rrl.fit(loop_task(structure, "none", 4000)[1] | QUICK))
    assert not report["effects"]["OP"]["identified"] and "step test" in report["effects"]["OP"]["evidence"]
    assert report["step_responses"]["OP"]["columns"] == {} and report["unclear_actions"] == ["OP"]


@pytest.mark.learning
@pytest.mark.parametrize(
    "as_logged",
    [
        pytest.param(lambda x, a: (x[::6], a[::6]), id="sampled slowly"),
        pytest.param(lambda x, a: (x.reshape(-1, 6).mean(1), a.reshape(-1, 6).mean(1)), id="averaged"),
        pytest.param(lambda x, a: (x.round(1), a), id="coarse reading"),
        pytest.param(lambda x, a: (x, a.round(1)), id="coarse action"),
        pytest.param(lambda x, a: (lfilter([0.2], [1, -0.8], x), a), id="filtered reading"),
        pytest.param(lambda x, a: (x, np.roll(a, -1)), id="early action"),
    ],
)
def test_what_a_historian_does_to_a_log_is_no_excitation(as_logged):
    readings, actions = as_logged(*first_order_log(12_000, pi()).values())
    report = report_of(rrl.fit(QUICK, data={"obs": readings, "action": actions + 0.001}))
    assert not report["effects"]["action"]["identified"]


@pytest.mark.learning
def test_set_points_outrank_moves_that_follow_a_measurement_that_was_not_logged():
    rng, steps = np.random.default_rng(SEED), 9000
    hidden, targets = lfilter([0.2], [1, -0.97], rng.normal(size=steps)), rng.uniform(-2, 2, 90).repeat(100)
    feedback, applied = pi(adds=lambda step, _: targets[step]), []

    def control(step, x, rng):
        applied.append(feedback(step, x, rng) - 0.8 * hidden[step])
        return applied[-1] + hidden[step]  # the hidden load enters where the action does

    data = first_order_log(steps, control) | {"obs_target": targets, "action": np.array(applied)}
    report = report_of(
        rrl.fit(QUICK | {"env.setpoints": ["obs_target"], "env.columns.observation": ["obs*"]}, data=data)
    )
    assert response_of(report, "action", "obs")[-1] == pytest.approx(1, abs=0.3)


def test_set_points_under_exogenous_identify_nothing_and_inspect_suggests_their_role(rrl_command):
    task = loop_task("lag", "setpoints", 4000, seed=0, roles=False)[1]
    status, out, _ = rrl_command("inspect", f"env={task['env']}")
    assert status == 0 and "not identified. Only feedback moved OP" in out and "env.setpoints" in out
    found = rrl.inspect({"env": task["env"], "env.setpoints": ["SP"]})
    assert found["effects"]["OP"]["identified"] and found["suggested_setpoints"] == []


def test_a_set_point_is_suggested_by_its_behaviour_whatever_its_name():
    targets = np.random.default_rng(0).uniform(-2, 2, 12).repeat(100)
    data = first_order_log(1200, pi(adds=lambda step, _: targets[step])) | {"obs_b": targets, "obs_c": targets[::-1]}
    assert rrl.inspect({"env.columns.observation": ["obs*"]}, data=data)["suggested_setpoints"] == ["obs_b"]


@pytest.mark.learning
def test_two_actions_that_always_move_together_are_not_told_apart():
    data = first_order_log(1500, lambda step, x, rng: rng.normal(), noise=0)
    report = report_of(rrl.fit(QUICK, data=data | {"action": np.column_stack([data["action"], 2 * data["action"]])}))
    assert report["unclear_actions"] == ["action[0]", "action[1]"]


@pytest.mark.learning
def test_a_long_delay_is_found_among_200_tags_and_the_others_show_no_effect():
    rng, steps = np.random.default_rng(SEED), 4000
    valve = rng.uniform(-1, 1, steps // 5).repeat(5)
    level = lfilter([0] * 12 + [0.2], [1, -0.8], valve) + 0.05 * rng.normal(size=steps)
    tags = lfilter([1], [1, -0.9], rng.normal(size=(steps, 199)), axis=0)
    report = report_of(rrl.fit(QUICK, data={"obs": np.column_stack([level, tags]), "action": valve}))
    assert report["delay"] == 11 and list(report["step_responses"]["action"]["columns"]) == ["obs[0]"]


def test_a_reading_that_wraps_around_is_named_and_shows_no_false_delay():
    rudder = np.random.default_rng(SEED).uniform(-1, 1, 400).repeat(5)
    heading = (10 * np.append(0, rudder[:-1]).cumsum()) % 360
    report = report_of(rrl.fit(QUICK, data=pd.DataFrame({"obs_heading": heading, "action": rudder})))
    assert report["delay"] == 0 and any("obs_heading wraps around" in it for it in report["warnings"])


def test_the_step_lies_within_the_logged_actions_and_one_delay_is_printed(rrl_command):
    np.savez("log.npz", **first_order_log(900, lambda step, x, rng: rng.uniform(-1, 1)))
    out = rrl_command("fit", "env.dataset=log.npz", "env.limits={low: -50, high: 50}", "world.steps=2", "out=world")[1]
    assert report_of("world")["step_responses"]["action"]["step"] == pytest.approx(0.5, abs=0.01)
    assert out.count("delay") == 1


def test_many_actions_are_not_searched_for_transfer_functions():
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(30, 12)).repeat(100, 0)
    data = {"obs": lfilter([0, 0.1], [1, -0.9], actions + rng.normal(size=actions.shape), axis=0), "action": actions}
    effects = report_of(rrl.fit(QUICK, data=data))["effects"]
    assert all("at most 8 actions" in it["evidence"] and not it["identified"] for it in effects.values())


def switching(step, x, rng):
    """Proportional control, with a gain of 3 in every other spell of 300 steps, and else of 0.5."""
    return -(3 if step // 300 % 2 else 0.5) * x


@pytest.mark.learning
@pytest.mark.parametrize("baseline", ["mode == 0", None], ids=["left out of the baseline", "in the baseline"])
def test_a_second_controller_is_no_excitation(baseline):
    data = first_order_log(9000, switching, noise=0.3)
    data |= {"obs": data["obs"].round(2), "mode": np.arange(9000) // 300 % 2}
    report = report_of(rrl.fit(QUICK | {"env.baseline": baseline}, data=pd.DataFrame(data)))
    assert "Only feedback moved" in report["effects"]["action"]["evidence"]


def test_a_log_of_single_steps_has_no_world():
    data = first_order_log(300, lambda step, x, rng: rng.normal())
    with pytest.raises(UserError, match="episodes of at least two steps"):
        rrl.fit(QUICK, data=data | {"next_obs": data["obs"] + 1, "truncated": np.ones(300, bool)})
