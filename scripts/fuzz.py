"""Feeds damaged input to the parsers that rrl has of its own. Each must give a result or a clear refusal.

python scripts/fuzz.py [formulas] [cells] [times] [layouts] [--seconds 600] [--seed 0]
"""

import argparse
import csv
import io
import random
import re
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np

from harness import show
from rrl.commands.survey.columns import survey_columns
from rrl.commands.survey.draft import draft_task
from rrl.config import EnvConfig, MissingConfig
from rrl.core import UserError, collect_warnings
from rrl.data.sources import load_dataset

PIECES = [
    *"0123456789,,..;:-+/ \t\n\"'[]()eETZz*<>=`#%\0°\u00a0\u2212٣²",
    "nan",
    "inf",
    "1e999",
    "9" * 30,
    "days",
    "pm",
    "next(",
]
FORMULAS = [
    "-abs(next(obs) - 20) - 0.01 * action ** 2",
    "max(0, `obs` - next(obs, 2)) if action > 0.5 and obs < 9 else -1",
]
CELLS = [
    "21.5",
    "1 053,5",
    "1,000.5",
    "-3e-2",
    "true",
    "[1, 2.5]",
    "array([[1., 2.], [3., 4.]], dtype=float32)",
    "open",
    "7 rpm",
]
TIMES = [
    "2026-01-31T14:05:{:02}+01:00",
    "31.01.2026 14:{:02}",
    "Sat, 31-Jan-26 2:{:02} PM",
    "1 day, 5:{:02}:00",
    "46035.{:02}",
]
TIMES += [" 07/14  24:{:02}:00", "202601311405{:02}", "14:05:{:02},5"]
LAYOUTS = [
    "Export;;\ntime;obs;action;done\ns;K;%;\n" + "".join(f"{at};{at},5;0,25;{int(at == 5)}\n" for at in range(12)),
    "episode obs action reward\n" + "".join(f" {at // 4}  {at}.5  0.25  1\n" for at in range(12)),
    "time,tag,value,quality\n" + "".join(f"{at // 2},{('obs', 'action')[at % 2]},{at}.5,192\n" for at in range(16)),
]
FILE = Path(tempfile.mkdtemp(), "log.csv")


def damaged(text: str, rng: random.Random) -> str:
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice([0, 1, 1, 4]) :]
    return text


def load(rng: random.Random, **keys: object) -> None:
    episodes = load_dataset(
        str(FILE), None, EnvConfig(missing=MissingConfig(hold=rng.choice([None, 2])), **keys)
    ).episodes
    assert (
        np.isfinite(episodes.observations).all() and np.isfinite(episodes.rewards).all() and episodes.lengths.min() > 0
    )


def write(times: list[object], readings: list[object]) -> None:
    with FILE.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("time", "obs", "action"), *zip(times, readings, [0.5] * len(times), strict=True)])


def formulas(rng: random.Random) -> None:
    write([*range(6)], [*range(6)])
    load(rng, reward=damaged(rng.choice(FORMULAS), rng))


def column(examples: list[str], rng: random.Random) -> None:
    example, share = rng.choice(examples), rng.choice([0.2, 1])
    own = [damaged(example.format(at), rng) if rng.random() < share else example.format(at) for at in range(6)]
    write(*((own, [*range(6)]) if examples is TIMES else ([*range(6)], own)))
    load(rng, period=rng.choice([None, "1h"]))


def layouts(rng: random.Random) -> None:
    layout = rng.choice(LAYOUTS)
    FILE.write_text(damaged(layout, rng), encoding=rng.choice(["utf-8", "utf-16", "cp1252"]), errors="replace")
    if rng.random() < 0.3:
        with collect_warnings():
            draft_task("log.csv", survey_columns(FILE, EnvConfig()))
    load(rng, columns={"tag": "tag", "value": "value"} if "tag" in layout else None, period=rng.choice([None, 2]))


TARGETS = {"formulas": formulas, "cells": partial(column, CELLS), "times": partial(column, TIMES), "layouts": layouts}


def fuzz(target: Callable[[random.Random], None], seconds: float, seed: int) -> Counter[str]:
    """Prints the first case of each kind of fault. An error that a library worded is no clear refusal."""
    rng, outcomes, began = random.Random(seed), Counter[str](), time.process_time()
    while time.process_time() - began < seconds:
        try:
            with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="error", category=RuntimeWarning):
                target(rng)
            outcomes["read"] += 1
        except Exception as error:
            is_clear = isinstance(error, UserError) and not re.search(r"cannot be read \(", str(error))
            place = traceback.extract_tb((error.__cause__ or error).__traceback__)
            kind = (
                "refused"
                if is_clear
                else next(
                    f"{it.name}:{it.lineno}" for it in reversed(place) if "/rrl/" in it.filename or it is place[0]
                )
            )
            if not (is_clear or outcomes[kind]):
                print(kind, repr(error), FILE.read_bytes()[:400], flush=True)
            outcomes[kind] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.targets:
        show(target=name, **fuzz(TARGETS[name], options.seconds, options.seed))
