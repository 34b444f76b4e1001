"""From a table to a judged policy, with default settings. Each test prints its figure."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import rrl
from helpers import ROOT, result_of, shared
from rrl.envs.building import STEPS_IN_WEEK, Building

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_acrobot_csv_trains_a_policy_better_than_its_data(seed):
    data = [f"env.dataset={shared('csv-coach-acrobot/acrobot_dataset.csv')}", "env.id=Acrobot-v1"]
    result = result_of(rrl.train([*data, "eval.episodes=50", "eval.every=10000", "device=cpu", f"seed={seed}"]))
    print(f"policy {result['return_mean']:.0f}")
    assert result["return_mean"] > result["dataset"]["return_mean"]


def test_the_walkthrough_runs_as_printed_and_its_guard_works_on_the_true_building():
    page = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples", "examples")
    commands = "".join(re.findall(r"```bash\n(.*?)```", page, re.S))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands], env=os.environ | path, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert re.findall("warning: ([^:]*)", done.stderr) == ["The behaviour is nearly deterministic"]  # as the page says
    assert re.search(r"verdict +better", done.stdout)

    # On the true building, through onnxruntime alone. The last week has a lost reading, a spike and a stuck sensor.
    session, env = onnxruntime.InferenceSession("runs/demo-plant/policy.onnx"), Building()
    size, statuses = session.get_inputs()[1].shape[1], np.zeros((11, STEPS_IN_WEEK), int)
    faults = (
        {100: np.nan, 200: 500} | dict.fromkeys(range(300, 310), np.nan) | dict.fromkeys(range(500, STEPS_IN_WEEK), 20)
    )
    for week in range(11):
        observation, carry, action = env.reset(seed=week)[0], np.zeros((1, size), "f"), np.full((1,), np.nan, "f")
        for step in range(STEPS_IN_WEEK):
            valve = observation[6]
            observation[0] = faults.get(step, observation[0]) if week == 10 else observation[0]
            inputs = {"observation": observation[None], "carry": carry, "first": np.array([step == 0])}
            applied = action.reshape(1, *session.get_inputs()[3].shape[1:])
            action, carry, (statuses[week, step],) = session.run(None, inputs | {"applied_action": applied})
            assert 0 <= action.item() <= 100 and abs(action.item() - valve) <= 10.001
            observation = env.step(action.ravel())[0]
    stuck_after = np.flatnonzero(statuses[10] < 2)[-1] - 499
    print(f"flagged {(statuses[:10] > 0).mean():.2%}; a stuck sensor after {stuck_after} steps")
    assert (statuses[:10] > 0).mean() < 0.01 and statuses[10, [100, 200, 309]].tolist() == [1, 2, 2]
    assert (statuses[10, 700:] == 2).all()
