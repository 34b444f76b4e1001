from pathlib import Path

import numpy as np
import pytest

import rrl
from logs import write_tank

STORED = Path(__file__).parents[1] / "stored" / "v1-world"


def test_a_raw_log_gives_errors_beside_no_change_and_two_pictures(rrl_command):
    status, out, _ = rrl_command("fit", f"env={write_tank()}", "out=world", "world.steps=5")
    assert status == 0 and "TT-1.PV" in out and '"no change"' in out and "FV-1.OP + 10" in out
    assert {path.name for path in Path("world").glob("[!.]*")} == {
        "world.pt",
        "fit.json",
        "predictions.png",
        "step_responses.png",
    }
    # The tank gains 0.02 for each percent above 50, and 0.3 in warm weather.
    found = rrl.load_world("world").predict([[20, 1, 50]] * 2 + [[20, 2, 50]], [50, 50, 60])
    assert found[0].tolist() == pytest.approx([20.5, 2, 60], abs=0.15)


def test_a_stored_world_predicts_as_it_did():
    with np.load(STORED / "expected.npz") as stored:
        found = rrl.load_world(STORED).predict(stored["observations"], stored["actions"])
        np.testing.assert_allclose(found, stored["predicted"], atol=1e-4)
