"""Times reading a table, and measures its peak memory, at ten times the rows and at ten times the columns.

python scripts/reading.py [FORM ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from harness import SCRIPTS, show

FORMS = {"csv": 200_000, "resampled": 200_000, "long": 40_000, "parquet": 200_000, "xlsx": 4_000}  # with their rows
COLUMNS = 10
LOAD = """
import json, sys, time, workloads
from rrl.config import EnvConfig
from rrl.data.sources import load_dataset
tiny, path, env = *sys.argv[1:3], EnvConfig(**json.loads(sys.argv[3]))
load_dataset(tiny, None, env)
before = time.process_time(), workloads.peak_mb()
load_dataset(path, None, env)
print(time.process_time() - before[0], workloads.peak_mb() - before[1])
"""


def write(form: str, rows: int, columns: int, folder: str) -> Path:
    values = np.random.default_rng(0).normal(size=(rows, columns)).round(3)
    table = pd.DataFrame(values, columns=["action", *(f"obs_{at}" for at in range(1, columns))])
    table.insert(0, "time", pd.date_range("2026-01-01", periods=rows, freq="min"))
    table = table.melt("time", var_name="tag") if form == "long" else table
    path = Path(folder, f"{rows}-{columns}.{form if form in ('parquet', 'xlsx') else 'csv'}")
    {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[path.suffix](path, index=False)
    return path


def measure(form: str, rows: int, columns: int) -> np.ndarray:
    """The CPU seconds and the megabytes beyond those of a tiny table."""
    keys = {"resampled": {"period": "2min"}, "long": {"columns": {"tag": "tag", "value": "value"}}}.get(form, {})
    with tempfile.TemporaryDirectory() as folder:
        paths = write(form, 100, COLUMNS, folder), write(form, rows, columns, folder)
        done = subprocess.run(
            [sys.executable, "-c", LOAD, *paths, json.dumps(keys)], cwd=SCRIPTS, capture_output=True, check=True
        )
    return np.array(done.stdout.split(), float)


if __name__ == "__main__":
    for form in sys.argv[1:] or FORMS:
        base, *larger = (measure(form, FORMS[form] * it[0], COLUMNS * it[1]) for it in ((1, 1), (10, 1), (1, 10)))
        ratios = {
            name: (it / base.clip(min=1e-9)).round(1).tolist()
            for name, it in zip(("rows", "columns"), larger, strict=True)
        }
        show(form=form, seconds=round(base[0], 2), megabytes=base[1], **ratios)
