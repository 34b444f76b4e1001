"""A clone must be able to replace the controller, also one with integral action."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import rrl
from helpers import QUICK, SEED, config_of, pendulum, result_of
from worlds import TINY, acting, loop_task

pytestmark = pytest.mark.usefixtures("no_world_pictures")
BRIEF = {
    "algo": "bc",
    "train.steps": 150,
    "model.hidden_size": 16,
    "model.head_sizes": [16],
    "device": "cpu",
    "seed": SEED,
}


def flow_loop(steps, act=None, seed=SEED):
    """A fast plant under a slow load. The valve's position is not among the readings."""
    rng, x, load, valve, before, rows = np.random.default_rng(seed), 0.0, 0.0, 35.0, 0.0, []
    for _ in range(steps):
        flow = 70 + x + load + 0.05 * rng.normal()
        valve = (
            float(np.ravel(act(np.array([[flow]])))[0])
            if act
            else valve + 0.1 * (70 - flow - before) + 0.25 * (70 - flow)
        )
        before, x, load = 70 - flow, 0.3 * x + 1.4 * (valve - 35), 0.995 * load + 0.25 * rng.normal()
        rows.append((flow, valve))
    return dict(zip(("obs", "action"), np.array(rows).T, strict=True))


@pytest.mark.learning
@pytest.mark.parametrize("settings", [{}, {"env.limits.rate": 1}, {"algo": "model_based", "model": "gru"}], ids=str)
def test_the_default_clone_of_a_pi_controller_is_as_good_as_it(settings):
    task = {"env.limits.low": 0, "env.limits.high": 100, "env.reward": "-abs(next(obs) - 70)"}
    run = rrl.train(BRIEF | task | settings, data=flow_loop(4000))
    cloned, logged = (abs(flow_loop(800, act, 99)["obs"][20:] - 70).mean() for act in (acting(run), None))
    assert cloned < 1.1 * logged and config_of(run)["model"]["previous_action"]


@pytest.mark.learning
def test_a_dead_band_in_the_log_does_not_weaken_the_clone_and_onnx_acts_alike():
    loop, task = loop_task("dead_band", "none")
    run = rrl.train(task | BRIEF)
    assert loop.truth(acting(run), steps=300).reward > 1.15 * loop.truth(steps=300).reward
    session, act = onnxruntime.InferenceSession(rrl.export(run, "policy.onnx", guard=False)), acting(run)
    carry = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for observation in loop.play(1, 30, 1).observations.astype(np.float32):
        action, carry = session.run(None, {"observation": observation, "carry": carry, "first": np.array([False])})[:2]
        np.testing.assert_allclose(action, act(observation), atol=0.02)


def test_a_controller_with_no_integrator_is_cloned_without_its_previous_action():
    model = config_of(rrl.train(pendulum("algo=bc")))["model"]
    assert not model["previous_action"] and not model["incremental"]


def test_the_summary_says_when_the_clone_is_worse_than_the_controller(capsys):
    options = TINY | {"train.steps": 20, "env.reward": "-abs(next(obs) - 70)", "device": "cpu"}
    poor = rrl.train(options | {"model.previous_action": False}, data=flow_loop(2000))
    assert result_of(poor)["improvement"]["clone_is_worse"] and "worse than the logged" in capsys.readouterr().out
    rrl.train(options, data=flow_loop(2000))
    assert "worse than the logged" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [(["algo=cql"], "applies to algo=bc"), (["algo=bc", "model.differences=false"], "needs model.previous_action")],
)
def test_an_incremental_head_is_refused_where_it_cannot_work(settings, message):
    with pytest.raises(ValueError, match=message):
        rrl.train([*QUICK, *settings, "model.incremental=true", "env.reward=-obs", "out=out"], data=flow_loop(200))
    assert not Path("out").exists()


@pytest.mark.parametrize(("structure", "seed"), [("lag", 1), ("lag", 5), ("inverse", 15)])
def test_an_integrator_shows_in_a_short_log_with_few_changes_of_the_set_point(structure, seed):
    task = loop_task(structure, "setpoints", 4000, seed, roles=False)[1]
    assert rrl.load_policy(rrl.train(task | {"algo": "bc", "train.steps": 1})).model.incremental
