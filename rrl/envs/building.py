"""A room that is heated through a slow pipe, with its PI controller and its historian's log.

A step is 10 minutes. The walls' temperature is hidden, and the sensors are noisy. docs/datasets.md describes the task.
"""

import argparse
import csv
import math
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

STEPS_IN_HOUR, STEPS_IN_DAY, STEPS_IN_WEEK, STEPS_IN_YEAR = 6, 144, 1008, 52_560
DELAY, RATE, KW_PER_PERCENT = 12, 10.0, 0.3  # steps until a valve's heat arrives; its largest move in a step, in %
ROOM_CAPACITY, WALL_CAPACITY = 4.0, 30.0  # kWh / K
ROOM_TO_WALL, ROOM_TO_OUTSIDE, WALL_TO_OUTSIDE = 1.5, 0.35, 0.3  # kW / K
# Room, outdoors, sun, tariff, occupancy, set point, valve position; then the valve's command and the controller's mode.
COLUMNS = ("TT-101.PV", "TT-900.PV", "RT-901.PV", "TARIFF.PV", "OCC-101.ST", "TIC-101.SP", "FV-101.ZT")
HEADER = ("Timestamp", *COLUMNS, "FV-101.OP", "TIC-101.MODE")


class Building(gym.Env):
    """The reward is minus the cost of the energy and of any discomfort, in EUR. An episode starts on a random day."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (len(COLUMNS),))
    action_space = gym.spaces.Box(0, 100, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.time = STEPS_IN_DAY * (options or {}).get("day", int(self.np_random.integers(365)))
        self.anomaly, self.cloud, self.trim = self.np_random.normal(0, 3), self.np_random.random(), 0.0
        self.room = self.wall = 20.0
        self._advance_weather()
        self.commands = [min(max(2 * (self.room - self.outdoors), 0), 100)] * DELAY
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        position, occupied = self.commands[-1], self.occupied
        valve = min(max(float(np.ravel(action)[0]), 0, position - RATE), 100, position + RATE)
        arriving, *self.commands = *self.commands, valve
        gains = KW_PER_PERCENT * arriving + 3 * self.sun / 800 + 1.5 * occupied
        into_wall = ROOM_TO_WALL * (self.room - self.wall)
        self.room += (gains - into_wall - ROOM_TO_OUTSIDE * (self.room - self.outdoors)) / ROOM_CAPACITY / STEPS_IN_HOUR
        self.wall += (into_wall - WALL_TO_OUTSIDE * (self.wall - self.outdoors)) / WALL_CAPACITY / STEPS_IN_HOUR
        discomfort = max(16 + 4 * occupied - self.room, 0) ** 2 + occupied * max(self.room - 24, 0) ** 2
        reward = -self.tariff * KW_PER_PERCENT * valve / STEPS_IN_HOUR - 0.3 * discomfort
        self.time += 1
        self._advance_weather()
        return self._observation(), reward, False, False, {}

    @property
    def hour(self) -> float:
        return self.time % STEPS_IN_DAY / STEPS_IN_HOUR

    @property
    def occupied(self) -> float:
        return float(7 <= self.hour < 19)

    @property
    def tariff(self) -> float:
        return 0.4 if 16 <= self.hour < 20 else 0.2 if 6 <= self.hour < 22 else 0.1

    def _advance_weather(self) -> None:
        self.anomaly = 0.9975 * self.anomaly + self.np_random.normal(0, 0.21)
        self.cloud = min(max(self.np_random.normal(self.cloud, 0.03), 0), 1)
        midwinter = math.cos(math.tau * (self.time // STEPS_IN_DAY - 15) / 365)
        self.outdoors = 4 + self.anomaly - 8 * midwinter - 3 * math.cos(math.tau * (self.hour - 3) / 24)
        self.sun = (550 - 250 * midwinter) * (1 - 0.8 * self.cloud) * max(0, math.sin(math.tau * (self.hour - 6) / 24))

    def _observation(self) -> np.ndarray:
        room, outdoors = self.np_random.normal((self.room, self.outdoors), (0.08, 0.2))
        target = self.trim + 19 + 2 * (4 <= self.hour < 19)
        return np.array([room, outdoors, self.sun, self.tariff, self.occupied, target, self.commands[-1]], np.float32)


def pi_controller(gain: float = 8.0, hours: float = 6.0) -> Callable[[np.ndarray], float]:
    """For one episode. It adds to the valve's position, so it takes over from a manual spell without a bump."""
    errors: list[float] = []

    def command(observation: np.ndarray) -> float:
        errors[:] = *errors[-1:], float(observation[5] - observation[0])
        return float(observation[6]) + gain * (errors[-1] - errors[0] + errors[-1] / (hours * STEPS_IN_HOUR))

    return command


def historian_rows(steps: int, seed: int, operators: bool) -> Iterator[list[str]]:
    """The log has outages and missing cells. `operators` change the set point, and run the valve by hand at times."""
    plant, controller, rng = Building(), pi_controller(), np.random.default_rng([seed, 1])
    observation = plant.reset(seed=seed, options={"day": 0})[0]
    manual_until = offline_until = 0
    for step in range(steps):
        trim, manual, outage, bad_cell = (
            rng.random(4) * [5 * STEPS_IN_DAY, 2 * STEPS_IN_DAY, 30 * STEPS_IN_DAY, 250] < 1
        )
        if operators and trim:
            plant.trim = rng.choice([-1, -0.5, 0, 0, 0.5, 1])
        if operators and manual and step >= manual_until:
            manual_until, by_hand = step + int(rng.integers(6, 36)), 5 * round(rng.normal(observation[6], 25) / 5)
        if outage and step >= offline_until:
            offline_until = step + int(rng.integers(6, 2 * STEPS_IN_DAY))
        cells, automatic = [f"{value:.2f}" for value in observation], controller(observation)
        observation = plant.step(np.array(by_hand if step < manual_until else automatic))[0]
        if bad_cell:
            cells[rng.integers(3)] = "Bad" if rng.random() < 1 / 8 else ""
        if step >= offline_until:
            time = datetime(2025, 1, 1) + timedelta(minutes=10 * step)
            yield [
                f"{time:%Y-%m-%d %H:%M:%S}",
                *cells,
                f"{observation[6]:.2f}",
                "MAN" if step < manual_until else "AUTO",
            ]


def write_log(path: Path | str, steps: int = STEPS_IN_YEAR, seed: int = 0, operators: bool = True) -> None:
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([HEADER])
        csv.writer(file).writerows(historian_rows(steps, seed, operators))


# The namespace keeps it apart from any other Building-v0 that a user registers.
gym.register("rrl/Building-v0", "rrl.envs.building:Building", max_episode_steps=STEPS_IN_WEEK)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes a year of the building's raw log.")
    parser.add_argument("file", type=Path)
    if (file := parser.parse_args().file).exists():
        parser.error(f"{file} exists")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_log(file)
