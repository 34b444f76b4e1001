import numpy as np
import pytest

import rrl
from rrl.benchmarks.loops import STRUCTURES, Loop


@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_simulated_plant_has_the_step_response_that_scipy_gives(structure):
    loop = Loop(3, structure)
    loop.noise, loop.resolution, loop.dead_band = 0, 1e-9, 0
    raised, level = (loop.play(1, 60, 1, lambda _, it=it: np.array([it])).observations[:, 0, 0] for it in (60, 50))
    np.testing.assert_allclose(raised - level, loop.true_step(60), atol=1e-4)


def test_the_task_file_gives_the_reward_that_the_true_score_uses():
    loop = Loop(1, "lag", "setpoints")
    logged = rrl.inspect({"env": loop.write_task("loop", 150)})
    observations, actions, _ = (part[:, 0] for part in loop.play(1, 150, 0))
    errors = (observations[1:-1, 0] - observations[:-2, 1]) / loop.unit
    moves = np.diff(actions, prepend=actions[0])[:-1]
    rewards = -(errors**2) - loop.price * actions[:-1] / 10 - 0.001 * moves**2
    assert logged["reward_mean"] == pytest.approx(rewards.mean(), rel=1e-3)
