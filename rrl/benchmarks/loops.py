"""A seeded family of PI loops, their logs, and the true score of any policy on them.

As in a real plant, the controller may read its sensor more often and more finely than the log does, and it works
against a disturbance that is not logged. Its actions therefore reveal what the log hides.
"""

import csv
from collections.abc import Callable
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from scipy import signal

STRUCTURES = ("integrating", "fast", "oscillating", "inverse", "dead_band", "lag")
EXCITATIONS = ("setpoints", "manual", "dither", "none", "operator")
SUBSTEPS = 3  # of the plant in one step of the log
MIDDLE, TENTH = 50.0, 10.0  # of the valve, in percent
BAND = 3.0  # the constraint, in units of the reading's change for a tenth of the valve

Act = Callable[[np.ndarray], np.ndarray]


class Played(NamedTuple):
    observations: np.ndarray  # [T + 1, runs, D]
    actions: np.ndarray  # [T, runs]
    manual: np.ndarray  # [T, runs] bool


class Outcome(NamedTuple):
    reward: float  # the mean of a step
    broken: float  # the share of the steps that break the constraint


class Loop:
    """`structure` is the plant's kind, and `excitation` is what moves the valve in the log, besides feedback."""

    def __init__(self, seed: int, structure: str | None = None, excitation: str | None = None) -> None:
        rng = np.random.default_rng([1, seed])
        self.seed, self.structure = seed, structure or STRUCTURES[seed % len(STRUCTURES)]
        self.excitation = excitation or EXCITATIONS[seed % len(EXCITATIONS)]
        slow, quick, self.delay = rng.uniform(10, 30), rng.uniform(1, 3), int(rng.integers(0, 5))
        period, damping = rng.uniform(15, 40), rng.uniform(0.25, 0.5)
        lags, frequency = np.polymul([slow, 1], [quick, 1]), 2 * np.pi / period
        kinds: dict[str, tuple[Any, Any, float]] = {  # the transfer function's two polynomials, and the PI's reset time
            "integrating": ([1], np.polymul([2 * slow, 0], [quick, 1]), 12 * (self.delay + quick + 1)),
            "fast": ([1], [quick / 2, 1], quick),
            "oscillating": ([1], [frequency**-2, 2 * damping / frequency, 1], period / 6),
            "inverse": ([-slow / 4, 1], lags, slow),
        }
        self.numerator, self.denominator, self.reset = kinds.get(self.structure, ([1], lags, slow))
        self.delay = min(self.delay, 1) if self.structure == "fast" else self.delay
        self.unit, self.level = rng.choice([-1, 1]) * rng.uniform(0.5, 20), rng.choice([5.0, 60.0, 400.0])
        self.gain = self._ultimate_gain() / rng.uniform(5, 14)  # in tenths of the valve for each `unit` of error
        self.hidden, self.load, self.noise = rng.uniform(0.3, 0.8), rng.uniform(0.3, 0.9), rng.choice([0, 0.01, 0.04])
        self.resolution = rng.choice([0.001, 0.03, 0.1])
        self.dead_band = rng.uniform(0.05, 0.15) * (self.structure == "dead_band")
        self.reads_often, self.has_position = rng.random(2) < 0.6
        self.price, self.dither_memory = rng.choice([0, 0.02]), rng.choice([0.5, 0.9])
        self.columns = ["PV", "SP", "LOAD", *["POS"] * int(self.has_position)]

    def _ultimate_gain(self) -> float:
        """The proportional gain at which the loop would oscillate."""
        s = 1j * np.geomspace(1e-3, np.pi, 2000)
        response = np.polyval(self.numerator, s) / np.polyval(self.denominator, s) * (1 + 1 / (self.reset * s))
        response *= np.exp(-s * (self.delay + 1))
        return float(1 / abs(response[np.argmax((np.unwrap(np.angle(-response)) < 0) & (s.imag > 1 / self.reset / 2))]))

    @cached_property
    def _discrete(self) -> tuple[np.ndarray, ...]:
        return signal.cont2discrete(signal.tf2ss(self.numerator, self.denominator), 1 / SUBSTEPS)[:3]

    def _outside_inputs(self, runs: int, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """The set point, the logged load, the hidden load and the dither, each `[steps, runs]`."""

        def wander(memory: float) -> np.ndarray:
            return signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=(steps, runs)), axis=0)

        def jumps(mean_hold: int) -> np.ndarray:
            latest = np.maximum.accumulate(np.arange(steps)[:, None] * (rng.random((steps, runs)) < 1 / mean_hold))
            return np.take_along_axis(rng.uniform(-1, 1, (steps, runs)), latest, 0) * (latest > 0)

        targets, hidden = 1.5 * jumps(120), self.hidden * (0.8 * wander(0.985) + 0.7 * jumps(300))
        return targets * (self.excitation == "setpoints"), wander(0.99), hidden, 0.4 * wander(self.dither_memory)

    def play(
        self, runs: int, steps: int, seed: int, act: Act | None = None, tuning: tuple[float, float] | None = None
    ) -> Played:
        """Plays `act`, which maps observations `[runs, D]` to commands, or else the PI with these factors on its gain
        and its reset time. With neither, it is the logged controller. Operators take part only if `seed` is 0."""
        rng, (a, b, c) = np.random.default_rng([2, self.seed, seed]), self._discrete
        targets, loads, hidden, dither = self._outside_inputs(runs, steps + 1, rng)
        dither *= self.excitation == "dither" and not (act or tuning)
        gain, reset = np.multiply(tuning or (1, 1), (self.gain, self.reset))
        noise, chances = self.noise * rng.normal(size=(steps + 1, SUBSTEPS, runs)), rng.random((steps + 1, 3, runs))
        state, pipe = np.zeros((len(a), runs)), [np.zeros(runs)] * (SUBSTEPS * self.delay)
        valve, integral, stored, by_hand, manual_left = np.zeros((5, runs))
        observations, actions, manual = [], [], []
        for t in range(steps + 1):
            reading = np.round((c[0] @ state + noise[t, 0]) / self.resolution) * self.resolution
            stored = np.where(abs(reading - stored) > self.dead_band, reading, stored)
            in_units = self.level + self.unit * stored, self.level + self.unit * targets[t], 20 + 4 * loads[t]
            observations.append(np.stack([*in_units, MIDDLE + TENTH * valve][: len(self.columns)], 1))
            if seed == 0 and self.excitation in ("manual", "operator"):
                reacts = self.excitation == "operator"
                chance = 0.05 * (abs(hidden[t]) > 1.3 * self.hidden) if reacts else 1 / 200
                begins = (chances[t, 0] < chance) & (manual_left == 0)
                by_hand = np.where(begins, valve + (-1.2 * hidden[t] if reacts else 4 * chances[t, 1] - 2), by_hand)
                manual_left = np.where(begins, 8 + np.floor(25 * chances[t, 2]), manual_left)
            for substep in range(SUBSTEPS):
                if act and not substep:
                    valve = np.clip((np.reshape(act(observations[-1]), runs) - MIDDLE) / TENTH, -5, 5)
                elif not act and (self.reads_often or not substep):
                    error = targets[t] - c[0] @ state - noise[t, substep]
                    integral = integral + gain * error / reset / (SUBSTEPS if self.reads_often else 1)
                    valve = np.clip(np.where(manual_left > 0, by_hand, integral + gain * error + dither[t]), -5, 5)
                    integral = valve - gain * error - dither[t]  # no windup, and no bump after a manual spell
                if not substep:
                    actions.append(MIDDLE + TENTH * valve)
                arriving, *pipe = *pipe, valve
                state = a @ state + b * (arriving + self.load * loads[t] + hidden[t])
            manual.append(manual_left > 0)
            manual_left = np.maximum(manual_left - 1, 0)
        return Played(np.array(observations), np.array(actions[:-1]), np.array(manual[:-1]))

    def write_task(self, folder: Path | str, steps: int = 12_000, roles: bool = True) -> Path:
        """Writes a log and its task file. Without `roles`, the set point is listed as exogenous."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        observations, actions, manual = (part[:steps, 0] for part in self.play(1, steps, 0))
        with (folder / "loop.csv").open("w", newline="") as file:
            numbers, modes = np.column_stack([observations, actions]).round(5), np.where(manual, "MAN", "AUTO")
            csv.writer(file).writerows([[*self.columns, "OP", "MODE"], *zip(*numbers.T, modes, strict=True)])
        task = {"dataset": "loop.csv", "columns": {"observation": self.columns, "action": "OP"}}
        task |= {"setpoints": ["SP"], "exogenous": ["LOAD"]} if roles else {"exogenous": ["SP", "LOAD"]}
        task |= {"actuator": self.columns[3:], "baseline": "MODE == 'AUTO'"}
        moves = "(OP - previous(OP)) ** 2"
        reward = f"-((next(PV) - SP) / {self.unit:.6f}) ** 2 - {self.price / TENTH} * OP - 0.001 * {moves}"
        band = {"in_band": f"abs(next(PV) - {self.level}) <= {BAND * abs(self.unit):.6f}"}
        text = yaml.safe_dump(task | {"limits": {"low": 0, "high": 100}, "reward": reward, "constraints": band})
        (folder / "loop.yaml").write_text(text)
        return folder / "loop.yaml"

    def truth(
        self, act: Act | None = None, tuning: tuple[float, float] | None = None, runs: int = 32, steps: int = 600
    ) -> Outcome:
        """The task file's reward and constraint on the true plant. Every caller meets the same disturbances."""
        observations, actions, _ = self.play(runs, steps, 1, act, tuning)
        errors = (observations[1:, :, 0] - observations[:-1, :, 1]) / self.unit
        moves = np.diff(actions, axis=0, prepend=actions[:1])
        rewards = -(errors**2) - self.price / TENTH * actions - 0.001 * moves**2
        is_broken = abs(observations[1:, :, 0] - self.level) > BAND * abs(self.unit)
        return Outcome(float(rewards.mean()), float(is_broken.mean()))

    def best_pi(self) -> float:
        """The mean reward of the best retuned PI, chosen on the true plant."""
        return max(self.truth(tuning=factors).reward for factors in product((1, 2, 3, 5), (0.6, 1, 2)))

    def true_step(self, steps: int = 200) -> np.ndarray:
        """`[steps + 1]`: the reading's change after the valve opens by a tenth and is held."""
        response = signal.step((self.numerator, self.denominator), T=np.arange(steps + 1.0))[1]
        return self.unit * np.concatenate([np.zeros(self.delay), response])[: steps + 1]
