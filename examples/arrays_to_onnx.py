"""From NumPy arrays to an ONNX policy, with no simulator for rrl. It needs the `onnx` extra.

    python examples/arrays_to_onnx.py [FOLDER]

The plant is a cart that should stop at the origin. Only its position is logged, so the policy has to infer the
velocity from the history. The logged controller pushes at random.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import rrl

STEPS = 30
Controller = Callable[[np.ndarray], np.ndarray]


def run_plant(controller: Controller, episodes: int, seed: int) -> dict[str, np.ndarray]:
    """Plays all episodes side by side. `controller` maps positions `[episodes, 1]` to forces within ±1."""
    position, velocity = np.random.default_rng(seed).uniform(-1, 1, (episodes, 1)), 0.0
    steps = []
    for _ in range(STEPS):
        seen, force = position, controller(position)
        velocity = 0.9 * velocity + 0.1 * force
        position = position + velocity
        steps.append((seen, force, -np.abs(position)))
    # rrl takes one row for each step, with each episode's rows in order.
    observations, actions, rewards = (np.stack(part, 1).reshape(-1, 1) for part in zip(*steps, strict=True))
    episode = np.repeat(np.arange(episodes), STEPS)
    return {"observations": observations, "actions": actions, "rewards": rewards[:, 0], "episode": episode}


def onnx_controller(path: Path, episodes: int) -> Controller:
    session = onnxruntime.InferenceSession(path)
    carry = np.zeros((episodes, session.get_inputs()[1].shape[1]), np.float32)
    applied = np.full(episodes, np.nan, np.float32)

    def act(position: np.ndarray) -> np.ndarray:
        nonlocal carry, applied
        inputs = {"observation": position.astype(np.float32), "carry": carry, "first": np.zeros(episodes, bool)}
        action, carry, status = session.run(None, inputs | {"applied_action": applied})
        applied = np.where(status == 2, np.float32(0), action)  # 2 is the guard's call to use your own fallback
        return applied.reshape(episodes, 1)

    return act


def main(folder: Path, seed: int = 0) -> tuple[float, float]:
    """Returns the mean reward of a step in the log, and under the exported policy."""
    rng = np.random.default_rng(seed)
    log = run_plant(lambda position: rng.uniform(-1, 1, position.shape), episodes=300, seed=seed)
    settings = {"algo": "td3_bc", "algo.gamma": 0.9, "model.hidden_size": 16, "train.steps": 300, "seed": seed}
    run = rrl.train(settings | {"out": folder}, data=log)
    policy_file = rrl.export(run, folder / "policy.onnx")

    played = run_plant(onnx_controller(policy_file, episodes=100), episodes=100, seed=seed + 1)
    logged, learned = log["rewards"].mean(), played["rewards"].mean()
    print(f"mean reward of a step: {logged:.3f} in the log, {learned:.3f} with {policy_file}")
    return logged, learned


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/cart"))
