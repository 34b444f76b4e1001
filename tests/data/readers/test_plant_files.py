"""The files that loggers, historians and spreadsheets write."""

import re
from datetime import datetime, timedelta
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest

import rrl
from logs import by_episode, read, read_task, read_text, write_csv
from rrl.core import UserError

TIMES = [datetime(2026, 5, 14) + timedelta(minutes=5 * step) for step in range(20)]
LEVELS = [20 + step / 4 for step in range(20)]


def drafted(path, **keys):
    """The data as the draft of `rrl inspect` reads it."""
    Path("plant.yaml").write_text(rrl.inspect({"env.dataset": path})["draft_task"])
    return read_task("plant.yaml", **keys)


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        (
            "a.dat",
            '"TOA5","Site","CR3","1","OS"\n"TIMESTAMP","T","V"\n"TS","Deg C","%"\n"","Avg","Smp"',
            '"{0}",{1},0.5',
        ),
        ("a.lvm", "LabVIEW\t\nChannels\t2\t\t\n***End_of_Header***\t\t\t\nX_Value\tT\tV\tComment", "\t{1}\t0.5"),
        ("a.dat", "#    T      V", "  {1:6.2f}    0.5 "),
        ("a.csv", "T,V\n[K],[-]", "{1},0.5"),
        ("a.dat", "T V\n# 99 0.5", "{1} 0.5\n% a remark"),
        ("a.txt", "T V\n[K] [%]", "{1} 0.5"),
        ("a.csv", "Time;T;V\n;°C;m3/h", "{0};{1};0.5"),
    ],
)
def test_rows_of_units_and_columns_lined_up_with_spaces(name, head, row):
    Path(name).write_text("\n".join([head, *map(row.format, TIMES, LEVELS)]), encoding="cp1252")
    assert by_episode(read(name, columns={"observation": "T", "action": "V"})) == [LEVELS]


@pytest.mark.parametrize("cell", ["1 053,5", "1\u00a0053,5", "1'053.5", "1,053.5", "1.053,5"])
def test_separators_of_thousands(cell):
    found = read(write_csv([["obs", "action"], [cell, 1], [cell.replace("053", "054"), 0], [998, 1]], delimiter=";"))
    assert by_episode(found) == [[1053.5, 1054.5, 998]] and not found.table.categories


def test_numbers_with_a_unit_are_no_categories_and_no_markers():
    write_csv([["obs", "u"], *([f"{1000 + step} rpm", step / 8] for step in range(20))])
    with pytest.raises(UserError, match=r"row 2, column obs, has '1000 rpm'.*with no unit"):
        read("log.csv", columns={"action": "u"})
    report = rrl.inspect({"env.dataset": "log.csv"})
    assert "markers" not in report["draft_task"] and "with no unit" in report["warnings"][0]


@pytest.mark.parametrize("cached", ["<v>0</v>", "<v></v>", "<v>-3</v>"])
def test_a_formula_that_was_never_calculated_is_refused(cached):
    book = openpyxl.Workbook()
    for row in (["obs", "action", "reward", "note"], [3, 0.5, "=-A2", "=A2"]):
        book.active.append(row)
    book.save("first.xlsx")
    with ZipFile("first.xlsx") as source, ZipFile("log.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"(?<=-A2</f>)<v ?(/>|></v>)", cached.encode(), source.read(name)))
    if "-3" in cached:
        assert read("log.xlsx").episodes.rewards.tolist() == [-3]
    else:
        with pytest.raises(UserError, match=r"C2 was never calculated. Open the file in a spreadsheet"):
            read("log.xlsx")


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("Date", lambda hours: datetime(2026, 1, 1) + timedelta(hours=hours)),
        ("time", lambda hours: timedelta(hours=hours)),
        ("time", lambda hours: f"{hours // 24} days {hours % 24:02}:00:00"),
        ("Date/Time", lambda hours: f" 07/{14 + (hours - 1) // 24}  {(hours - 1) % 24 + 1:02}:00:00"),
        ("Date/Time", lambda hours: (datetime(2026, 2, 28) + timedelta(hours=hours)).strftime("%m/%d %H:%M")),
        ("time", lambda hours: 740_000 + hours / 24),
        ("Timestamp", lambda hours: round(46_035 + hours / 24, 5)),
    ],
    ids=[
        "a lone date",
        "Python's durations",
        "pandas' durations",
        "midnight as 24:00",
        "no year",
        "MATLAB's",
        "Excel's serial dates",
    ],
)
def test_other_times_show_their_holes_and_their_period(name, spell):
    hours = [*range(1, 40), *range(60, 80)]
    path = write_csv([[name, "obs", "action"], *([spell(hour), hour, 0.5] for hour in hours)])
    assert by_episode(read(path)) == by_episode(read(path, period="1h")) == [hours[:39], hours[39:]]


def long_rows(flag=lambda step: 1):
    pairs = ((step, pair) for step, level in enumerate(LEVELS) for pair in (("Tank", level), ("Valve", step / 8)))
    return [
        [tag, TIMES[step].isoformat() + "Z", value, flag(step) if tag == "Tank" else flag(-1)]
        for step, (tag, value) in pairs
    ]


@pytest.mark.parametrize(
    "names", ["VarName TimeString VarValue Validity", "entity_id last_changed state", "Was Wann Wieviel"]
)
def test_a_long_table_is_drafted_under_any_names(names):
    rows = [row[: len(names.split())] for row in long_rows()]
    assert by_episode(drafted(write_csv([names.split(), *rows]))) == [LEVELS]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Validity", 1, 0),
        ("Quality", 192, 0),
        ("Status", "Good", "Bad Input"),
        ("OPC StatusCode", 0, 2**31),
        ("IsValid", "yes", "no"),
    ],
)
def test_a_reading_that_is_flagged_invalid_is_missing(name, good, bad):
    rows = long_rows(lambda step: bad if step == 5 else good)
    assert by_episode(drafted(write_csv([["tag", "time", "value", name], *rows]))) == [
        [*LEVELS[:5], LEVELS[4], *LEVELS[6:]]
    ]


@pytest.mark.parametrize("late", [0, 2])
def test_a_file_for_each_sensor_is_joined_on_time_and_named_after_the_files(late):
    write_csv([["Times", "Value (°C)"], *zip(TIMES, LEVELS, strict=True)], "points/tank.csv")
    write_csv(
        [["Times", "Value (%)"], *([it + timedelta(seconds=late), at / 8] for at, it in enumerate(TIMES))],
        "points/valve.csv",
    )
    found = drafted("points")
    assert by_episode(found) == [LEVELS] and found.episodes.actions.tolist() == [at / 8 for at in range(20)]
    assert (found.table.observation, found.table.action) == (("tank",), ("valve",))


def test_a_temperature_is_no_time_and_a_reading_after_a_unit_is_no_next_observation():
    temperatures = np.random.default_rng(0).normal(350, 1, 20).round(2).tolist()
    for extra, names in (([TIMES], ["timestamp"]), ([], [])):
        write_csv([[*names, "T", "Ca", "valve"], *zip(*extra, temperatures, temperatures, LEVELS, strict=True)])
        assert drafted("log.csv").table.observation == ("T", "Ca")
    with pytest.raises(UserError, match=r"env.columns.time=\[\]"):
        read("log.csv", columns={"observation": "Ca", "action": "valve"})
    found = read_text("Temp_before_HX,Temp_after_HX,action / 1,2,.5 / 3,4,.5", columns={"observation": "Temp*"})
    assert found.table.observation == ("Temp_before_HX", "Temp_after_HX")


@pytest.mark.parametrize("seed", range(4))
def test_damaged_text_gives_episodes_or_a_clear_refusal(seed):
    rng = np.random.default_rng(seed)
    clean = Path(
        write_csv(
            [["time", "obs", "action"], *([time, level, "[0.5, 1]"] for time, level in zip(TIMES, LEVELS, strict=True))]
        )
    ).read_bytes()
    outcomes = set()
    for _ in range(40):
        content = bytearray(clean)
        for at in rng.integers(len(clean), size=2):
            content[at] = rng.choice(list(b',;. :"[-e9\n\xb0'))
        Path("log.csv").write_bytes(content)
        try:
            outcomes.add(bool(np.isfinite(read("log.csv").episodes.observations).all()))
        except UserError as error:
            outcomes.add(len(str(error).splitlines()) <= 2)
    assert outcomes == {True}


@pytest.mark.parametrize("lateness", [(0, 0, 0), (0, 1, 2), (2, 1, 0)])
def test_tags_that_are_logged_moments_apart_keep_their_step_with_its_reward(lateness):
    rng, tags = np.random.default_rng(0), dict(zip(("obs", "action", "reward"), lateness, strict=True))
    rows = [
        [60 * step + late + rng.uniform(-0.4, 0.4), tag, step + 0.5] for step in range(90) for tag, late in tags.items()
    ]
    found = read(write_csv([["time", "tag", "value"], *rows]), period=60, columns={"tag": "tag", "value": "value"})
    assert by_episode(found)[0] == found.episodes.actions.tolist() == found.episodes.rewards.tolist()
    assert len(found.episodes.rewards) == 90


def test_words_in_a_first_row_and_commas_in_a_vector_are_data():
    assert read_text("obs,action,reward / red,, / green,R,1 / blue,L,2").episodes.actions.tolist() == ["R", "L"]
    Path("log.csv").write_text("obs;action\n" + f"{list(range(12))};0.5\n" * 5)
    assert read("log.csv").episodes.observations.shape == (6, 12)
