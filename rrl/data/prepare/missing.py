"""`env.missing`: holds the last reading over short gaps, and cuts the episode at longer ones."""

from collections.abc import Iterator

import numpy as np

from rrl.core import format_names, refuse_or_warn, require
from rrl.data.prepare.table import RowTable, has_nan
from rrl.data.readers.checks import with_placeholders
from rrl.data.table_columns import is_lost

BLANK_RULE = "A row with no action must be its episode's last, or the first of every episode."


def _gaps(table: RowTable, names: list[str]) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """For each entry with missing cells: its array's name, its column's, a view of its values, and where they lack."""
    blank, observed = table.arrays["blank"], {f"column {name}" for name in table.names["observation"]}
    for name in names:
        if name in table.arrays and has_nan(array := table.arrays[name]):
            expected = blank & (name != "observation" and name not in observed)
            for column, values in zip(table.names[name], array.reshape(len(array), -1).T, strict=True):
                if (lacking := np.isnan(values) & ~expected).any():
                    yield name, column, values, lacking


def count_missing(table: RowTable) -> dict[str, int]:
    """The number of rows in which each column lacks a reading. Columns with none are left out."""
    lacking: dict[str, np.ndarray] = {}
    for _, column, _, rows in _gaps(table, [*table.readings, "next_observation", "reward"]):
        lacking[column] = rows | lacking.get(column, False)
    return {column: int(np.count_nonzero(rows)) for column, rows in lacking.items()}


def refuse_missing(table: RowTable, counts: dict[str, int]) -> None:
    """With no `env.missing.hold`. If errors are only warnings, placeholders stand in for the missing cells."""
    names = [*table.readings, "next_observation", "reward"]
    row, name, column = min((int(rows.argmax()), name, column) for name, column, _, rows in _gaps(table, names))
    listed = format_names([f"{count:,} in {it}" for it, count in counts.items()])
    remedy = "Set env.missing.hold=N to keep the last reading for up to N steps, and cut the episode at longer gaps."
    rule = f" {BLANK_RULE}" * (name == "action")
    refuse_or_warn(f"{table.place(row)}, column {column}, is NaN or empty.{rule} Missing cells: {listed}.\n{remedy}")
    for name in {name for name, *_ in _gaps(table, names)}:
        table.arrays[name] = with_placeholders(table.arrays[name], ~np.isnan(table.arrays[name]))


def hold_readings(table: RowTable, hold: int, notes: list[str]) -> None:
    """Fills each gap's first `hold` rows, drops the rest, and cuts there. A missing reward is never made up."""
    arrays, index = table.arrays, np.arange(len(table))
    blank, last = arrays["blank"], table.last_rows()
    is_first = np.roll(last, 1) | (blank if blank[0] else np.roll(blank, 1))
    first_row = np.maximum.accumulate(np.where(is_first, index, 0))
    usable, filled = np.ones(len(table), dtype=bool), np.zeros(len(table), dtype=bool)
    for name, _, values, lacking in _gaps(table, [*table.readings, "reward"]):
        source = np.maximum.accumulate(np.where(np.isnan(values), -1, index))
        held = lacking & ~is_lost((index - source + 1) * (source >= first_row), hold) & (name != "reward")
        values[held] = values[source[held]]
        usable &= held | ~lacking
        filled |= held
    if "next_observation" in arrays and has_nan(successors := arrays["next_observation"]):
        arrays["next_observation"] = np.where(np.isnan(successors), arrays["observation"], successors)
    if (usable & filled).any():
        notes.append(f"In {np.count_nonzero(usable & filled):,} rows an earlier reading stands in for a missing one.")
    if usable.all():
        return
    problem = f"No row has a reading of every column within env.missing.hold={hold} steps"
    require((usable & ~blank).any(), f"{problem}. Raise it, or leave out the columns with few readings.")
    arrays["cut"] |= (cuts := usable & ~np.roll(usable, -1) & ~last)
    dropped = f"{np.count_nonzero(~usable):,} rows are left out, where a reading is missing beyond env.missing.hold"
    notes.append(f"{dropped}. That cuts {np.count_nonzero(cuts):,} episodes.")
    table.take(usable)
