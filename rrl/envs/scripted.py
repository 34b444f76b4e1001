"""Hand-written controllers that see the whole state. Mixed with random actions, they generate data."""

import numpy as np


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pendulum: pump in the energy of the upright rest, then hold it there."""
    cos, sin, velocity = observation
    if cos > 0.9:
        torque = -10 * np.arctan2(sin, cos) - 2 * velocity
    else:
        missing_energy = 15 * (1 - cos) - velocity**2 / 2
        torque = missing_energy * (1 if velocity >= 0 else -1)
    return np.array([np.clip(torque, -2, 2)], dtype=np.float32)


def balance(observation: np.ndarray) -> np.ndarray:
    """CartPole: push the cart under the pole, and lean it towards the middle."""
    return np.array(int(observation @ np.array([0.1, 0.3, 3.0, 1.0]) > 0))
