"""Small logs as text, and a heated tank whose historian has gaps, a category and a valve with a rate limit."""

import csv
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from rrl.config import EnvConfig, MissingConfig
from rrl.config.arguments import parse, to_arguments
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.data.sources import load_dataset

HEADER = ["Timestamp", "TT-1.PV", "Weather", "FV-1.ZT", "FV-1.OP", "Mode"]
TASK = """\
dataset: tank.csv
columns:
  time: Timestamp
  observation: [TT-1.PV, Weather, FV-1.ZT]
  action: FV-1.OP
exogenous: [Weather]
actuator: [FV-1.ZT]
missing: {markers: [Bad], hold: 2}
limits: {low: 0, high: 100, rate: 10}
reward: >-
  -0.01 * `FV-1.OP` - abs(next(`TT-1.PV`) - 20)
baseline: "Mode == 'AUTO'"
constraints:
  warm: "next(`TT-1.PV`) >= 19"
"""


def write_csv(rows, path="log.csv", before="", encoding="utf-8", **dialect):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return str(path)


def read(path, limit=None, hold=None, markers=None, **keys):
    return load_dataset(str(path), limit, EnvConfig(missing=MissingConfig(hold=hold, markers=markers), **keys))


def read_text(content, **keys):
    """Rows are separated by a slash between spaces."""
    Path("log.csv").write_text(content.replace(" / ", "\n") + "\n")
    return read("log.csv", **keys)


def read_task(path, **values):
    env = check(Composer().compose(parse(to_arguments({"env": path} | values)))).env
    return load_dataset(env.dataset, None, env)


def by_episode(dataset):
    """The first entry of each step's observation, as a list for each episode."""
    episodes = dataset.episodes
    spans = zip(episodes.first_frames, episodes.lengths, strict=True)
    return [episodes.observations[first : first + length, 0].tolist() for first, length in spans]


def tank_rows(steps=300, seed=0):
    """Rows 100 to 119 are lost in an outage, the sensor is dead in rows 200 to 204, and single cells are missing."""
    rng, level, valve, rows = np.random.default_rng(seed), 20.0, 50.0, []
    for step in range(steps):
        weather, manual = ("cold", "mild", "warm")[step // 7 % 3], step % 50 > 40
        wanted = rng.uniform(0, 100) if manual else 50 + 20 * (20 - level)
        command = round(float(np.clip(wanted, max(valve - 10, 0), min(valve + 10, 100))), 2)
        reading = "Bad" if 200 <= step < 205 or step % 37 == 5 else "" if step % 41 in (8, 9) else round(level, 2)
        time = datetime(2026, 1, 12, 12) + timedelta(minutes=10 * step)
        if not 100 <= step < 120:
            rows.append([time, reading, "" if step == 30 else weather, valve, command, "MAN" if manual else "AUTO"])
        level += 0.02 * (command - 50) + 0.3 * (step // 7 % 3 - 1) - 0.1 * (level - 20) + rng.normal(0, 0.05)
        valve = command
    return rows


def write_tank(folder="plant", steps=300):
    write_csv([HEADER, *tank_rows(steps)], f"{folder}/tank.csv")
    Path(folder, "tank.yaml").write_text(TASK)
    return f"{folder}/tank.yaml"
