"""The guarded export and `Policy.act_guarded`, which must agree."""

import re
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from torch.testing import assert_close

import rrl
from helpers import QUICK, ROOT, pendulum
from logs import read, tank_rows, write_tank
from rrl.core import UserError
from rrl.data.table_columns import is_lost

NAN = float("nan")


def both(run):
    """A function from readings and applied actions to the actions and statuses, which Python and ONNX agree on."""
    policy, session = rrl.load_policy(run), onnxruntime.InferenceSession(rrl.export(run, "policy.onnx", guard=True))
    assert [port.name for port in session.get_inputs()] == ["observation", "carry", "first", "applied_action"]
    assert [port.name for port in session.get_outputs()] == ["action", "next_carry", "status"]
    _, carry_port, _, applied_port = session.get_inputs()

    def play(readings, applied=None):
        carry, flat, found = policy.initial_carry(), np.zeros((1, carry_port.shape[1]), np.float32), []
        for reading, before in zip(readings, applied or [NAN] * len(readings), strict=True):
            action, carry, status = policy.act_guarded(reading, carry, before)
            inputs = {"observation": np.float32([reading]), "carry": flat, "first": np.array([not found])}
            theirs = session.run(None, inputs | {"applied_action": np.full([1, *applied_port.shape[1:]], before, "f")})
            assert_allclose(theirs[0][0], action, atol=1e-3)
            assert theirs[2].tolist() == [status]
            flat = theirs[1]
            found.append((action.item(), int(status)))
        return tuple(map(list, zip(*found, strict=True)))

    return policy, play


def test_a_plants_policy_flags_held_lost_and_strange_readings_and_keeps_its_limits():
    policy, play = both(rrl.train([*QUICK, "algo=bc", f"env={write_tank()}"]))
    rows = [row for row in tank_rows()[45:70] if isinstance(row[1], float)]
    assert set(play([[row[1], ("cold", "mild", "warm").index(row[2]), row[3]] for row in rows[:4]])[1]) == {0}
    usual = [20, 1, 50]
    assert play([usual, *[[NAN, 1, 50]] * 3, usual])[1] == [0, 1, 1, 2, 0]
    assert play([[NAN, 1, 50]])[1] == [2]
    for strange in ([68, 1, 50], [20, 7, 50], [20, 0.5, 50]):
        assert play([usual, strange, strange])[1] == [0, 2, 2]
    assert play([[20, 1, 20], [20, 1, 80], [20, 1, 80]])[1] == [0, 2, 0]  # within the range, but too sudden
    # The valve's reading is lost while the host moves it, so the limit counts from what was applied.
    actions = play([usual, [20, 1, NAN], [20, 1, NAN]], [NAN, 60, 70])[0]
    assert 50 <= actions[1] <= 70 and 60 <= actions[2] <= 80
    reading = {"TT-1.PV": "I/O Timeout", "Weather": "hail", "FV-1.ZT": 50}
    assert policy.act_guarded(reading, policy.initial_carry())[2] == 2


def test_the_memory_follows_the_applied_action_and_survives_a_lost_reading():
    policy, play = both(rrl.train(pendulum("algo=bc", "model.previous_action=true")))
    readings, carry, plain = [[1, 0, 0.1 * step] for step in range(4)], policy.initial_carry(), []
    for reading in readings:
        action, carry = policy.act(reading, carry)
        plain.append(action.item())
    assert play(readings)[0] == plain and play(readings, [NAN, *plain[:-1]])[0] == pytest.approx(plain, abs=1e-6)
    assert play(readings, [NAN, 2, 2, 2])[0][1:] != pytest.approx(plain[1:], abs=1e-5)
    actions, statuses = play([*readings[:2], [1, NAN, 0], *readings[2:]])
    assert statuses == [0, 0, 2, 0, 0] and actions == [*plain[:2], *plain[1:]]
    with pytest.raises(ValueError, match="applied_action has shape"):
        policy.act_guarded(readings[0], carry, [1, 2])


@pytest.mark.parametrize(
    ("sees", "does"), [("nested", "branched"), ("discrete", "discrete"), ("channels_last", "joint")]
)
def test_other_observations_and_choices_follow_the_applied_action(sees, does):
    task = ["algo=dqn", "env.id=toy_envs:Anything-v0", f"env.kwargs={{sees:{sees},does:{does}}}", "online.warmup=30"]
    policy, env = rrl.load_policy(rrl.train([*QUICK, *task])), gym.make("toy_envs:Anything-v0", sees=sees, does=does)
    observation, applied = env.reset(seed=0)[0], env.action_space.sample()
    carry = policy.act(observation, policy.initial_carry())[1]
    told = carry | {"action": torch.as_tensor(policy.spec.actions.encode(np.array([applied])))[0]}
    assert_close(policy.act_guarded(observation, carry, applied)[1], policy.act(observation, told)[1])


def test_a_released_policy_has_a_guard_too():
    policy = rrl.load_policy(ROOT / "tests/stored/v3-bc")
    readings = [np.full(policy.spec.observation_shape, value) for value in (0, 1e6)]
    assert [policy.act_guarded(it, policy.initial_carry())[2] for it in readings] == [0, 2]


@pytest.mark.slow
def test_the_documented_loop_runs_in_shadow_takes_over_and_hands_back():
    rrl.export(rrl.train([*QUICK, "algo=bc", f"env={write_tank()}"]), "policy.onnx", guard=True)
    loop = re.findall(r"```python\n(.*?)```", Path(ROOT, "docs/export.md").read_text(encoding="utf-8"), re.S)[1]
    sent = []

    def readings():
        for step in range(300):
            yield [68 if step == 150 else 20 + step % 2 / 20, 1, sent[-1] if sent else 50]

    names = {"readings": readings, "controller": lambda reading, applied: np.float32([50]), "enabled": lambda: True}
    exec(loop, names | {"apply": lambda action: sent.append(action.item())})
    by_policy = [step for step, action in enumerate(sent) if action != 50]
    assert by_policy[0] == 99 and 149 in by_policy and not set(by_policy) & set(range(150, 250)) and 299 in by_policy


def room(steps=900):
    rng = np.random.default_rng(0)
    temperature = (20 + lfilter([0.2], [1, -0.9], rng.normal(size=steps))).round(2)
    grade = np.resize(np.repeat(["A", "B"], 50), steps)
    return pd.DataFrame({"obs_temp": temperature, "obs_grade": grade, "action": rng.uniform(20, 80, steps)})


def test_a_logged_spike_does_not_widen_the_guard_and_a_stuck_sensor_is_flagged():
    log = room()
    ordinary = [[it, 0] for it in log.obs_temp[:300]]
    log.loc[400, "obs_temp"] = 3276.7
    play = both(rrl.train([*QUICK, "algo=bc"], data=log))[1]
    assert set(play(ordinary)[1]) == {0}
    assert [play([[it, 0]])[1] for it in (500, -273)] == [[2], [2]]
    statuses = play([[20, 0]] * 100 + [[20.1, 0]])[1]
    assert set(statuses[:20]) == {0} and set(statuses[50:100]) == {2} and statuses[100] == 0


def test_a_marker_is_no_category_and_text_is_read_as_in_training():
    task = [*QUICK, "algo=bc", "env.missing.markers=[0]", "env.missing.hold=3"]
    policy, play = both(rrl.train(task, data=room()))
    assert play([[20, 0], [20, 1], [20, 0], [0, 0]])[1] == [0, 0, 0, 1]

    def frame(cell):
        return policy.act({"obs_temp": cell, "obs_grade": "A"}, policy.initial_carry())[1]["frame"].tolist()

    assert [frame(it) for it in ("1 053,5", "1,053.5", " 1053.5", 1053.5)] == [[1053.5, 1, 0]] * 4
    with pytest.raises(ValueError, match="decimals or thousands"):
        frame("1,234")
    german = replace(policy.spec.table, decimal_comma=True)
    assert german.from_cells(np.array(["1,234", "A"]), [0], False)[0] == 1.234
    with pytest.raises(ValueError, match="other cells have decimal commas"):
        german.from_cells(np.array(["1.234", "A"]), [0], False)


def test_a_plants_export_is_guarded_by_default_and_no_graph_keeps_a_nan(rrl_command):
    run = rrl.train([*QUICK, "algo=bc"], data=room())
    assert "out status" in rrl_command("export", f"run={run}", "out=policy.onnx")[1]
    assert onnx.load("policy.onnx").ir_version == 8  # which onnxruntime 1.17 loads
    status, _, error = rrl_command("export", f"run={rrl.train(pendulum('algo=bc'))}", "out=policy.onnx")
    assert status == 2 and "policy.onnx is guarded" in error
    assert "off: no input is checked" in rrl_command("export", f"run={run}", "out=policy.onnx", "guard=false")[1]
    session = onnxruntime.InferenceSession("policy.onnx")
    carry, actions = np.zeros((1, session.get_inputs()[1].shape[1]), "f"), []
    for reading in (20, NAN, np.inf, 3e38, -3e38, 20):
        inputs = {"observation": np.float32([[reading, 0]]), "carry": carry, "first": np.array([False])}
        action, carry = session.run(None, inputs)
        actions.append(action.item())
        assert np.isfinite(carry).all()
    assert actions[0] == actions[1] == actions[2] and np.isfinite(actions).all()


def test_the_digits_of_a_large_reading_reach_the_policy_and_its_export():
    pressure = 101_325 + np.random.default_rng(0).integers(-100, 101, 600) / 10_000
    run = rrl.train([*QUICK, "algo=bc"], data={"obs": pressure, "action": 50 * (pressure - 101_325)})
    policy, session = rrl.load_policy(run), onnxruntime.InferenceSession(rrl.export(run, guard=False))
    actions = policy.act(pressure[:, None], policy.initial_carry(600))[0]
    inputs = {"carry": np.zeros((600, session.get_inputs()[1].shape[1]), "f"), "first": np.ones(600, bool)}
    assert_allclose(session.run(None, inputs | {"observation": pressure[:, None]})[0], actions, atol=1e-5)
    assert len(np.unique(actions)) == len(np.unique(pressure)) > 180
    with pytest.raises(UserError, match="float32 cannot resolve actions"):
        rrl.export(rrl.train([*QUICK, "algo=bc"], data={"obs": pressure, "action": pressure}))


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_holds_readings_exactly_as_training_did(seed):
    rng = np.random.default_rng(seed)
    cells = np.where(rng.random((120, 2)) < 0.3, NAN, rng.integers(99, size=(120, 2)))
    np.savez("log.npz", obs=cells, action=np.arange(120) + 0.5)
    episodes = read("log.npz", hold=seed).episodes
    policy = rrl.load_policy(rrl.train([*QUICK, "algo=bc", "env.dataset=log.npz", f"env.missing.hold={seed}"]))
    carry, seen = policy.initial_carry(), []
    for row in cells:
        carry = policy.act_guarded(row, carry)[1]
        seen += [carry["frame"].tolist()] * (not is_lost(carry["age"], seed).any())
    assert seen == np.delete(episodes.observations, episodes.first_frames + episodes.lengths, 0).tolist()
