"""Clocks, holes, held readings and resampling, against plain loops and cases worked by hand."""

import math
from datetime import datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_allclose

from logs import by_episode, read, read_text, write_csv
from rrl.core import UserError

each_seed = pytest.mark.parametrize("seed", range(8))


def held_by_a_loop(times, rows, hold, step=1):
    """The episodes, each a list of rows."""
    episodes, last, age = [[]], {}, {}
    for index, row in enumerate(rows):
        if index and times[index] - times[index - 1] > 5 * step:
            episodes, last, age = [*episodes, []], {}, {}
        for column, cell in enumerate(row):
            age[column] = 0 if cell is not None else age.get(column, math.inf) + 1
            last[column] = cell if cell is not None else last.get(column)
        if max(age.values()) > hold:
            episodes.append([])
        else:
            episodes[-1].append([last[column] for column in range(len(row))])
    return [episode for episode in episodes if episode]


def assert_rows(dataset, expected):
    episodes = dataset.episodes
    assert episodes.lengths.tolist() == list(map(len, expected))
    frames = np.delete(episodes.observations, episodes.first_frames + episodes.lengths, 0)
    assert_allclose(np.column_stack([frames, episodes.actions]), np.concatenate(expected), rtol=1e-6)
    assert not episodes.terminated.any()


def random_cells(rng, count, share):
    return [
        [None if rng.random() < share else rng.integers(999) / 8 for _ in range(2)] + [0.5 + row]
        for row in range(count)
    ]


@each_seed
def test_holding_equals_a_plain_loop(seed):
    rng, hold = np.random.default_rng(seed), seed % 4
    times, rows = rng.choice([1] * 30 + [2, 5, 6, 40], 150).cumsum().tolist(), random_cells(rng, 150, 0.25)
    cells = [
        [time, *(rng.choice(["", "BAD", "NaN", "-999"]) if it is None else it for it in row)]
        for time, row in zip(times, rows, strict=True)
    ]
    found = read(write_csv([["time", "obs_0", "obs_1", "action"], *cells]), hold=hold, markers=["Bad", -999])
    assert_rows(found, held_by_a_loop(times, rows, hold))


@each_seed
@pytest.mark.parametrize("form", ["wide", "long"])
def test_resampling_equals_a_plain_loop_and_never_looks_ahead(seed, form):
    rng, hold, period = np.random.default_rng(seed), 1 + seed % 3, 60
    times, rows = (
        rng.choice([7, 20, 30, 60, 90, 200, 900], 200, p=[0.3, 0.2, 0.2, 0.15, 0.1, 0.03, 0.02]).cumsum(),
        random_cells(rng, 200, 0.2),
    )
    expected = []
    for stretch in np.split(np.arange(200), np.flatnonzero(np.diff(times) > 5 * period) + 1):
        grid = range(math.ceil(times[stretch[0]] / period), math.ceil(times[stretch[-1]] / period) + 1)
        within = [[rows[row] for row in stretch if (step - 1) * period < times[row] <= step * period] for step in grid]
        latest = [
            [next((row[at] for row in reversed(own) if row[at] is not None), None) for at in range(3)] for own in within
        ]
        expected += held_by_a_loop(grid, latest, hold)
    names, stamps = (
        ["obs_0", "obs_1", "action"],
        [datetime(2026, 1, 1) + timedelta(seconds=int(time)) for time in times],
    )
    table, columns = [["time", *names], *([stamp, *row] for stamp, row in zip(stamps, rows, strict=True))], None
    if form == "long":
        table = [
            ["time", "tag", "value"],
            *([row[0], name, row[at]] for at, name in enumerate(names, 1) for row in table[1:]),
        ]
        columns = {"tag": "tag", "value": "value"}
    assert_rows(read(write_csv(table), hold=hold, period="1min", columns=columns), expected)


def test_resampling_sums_the_rewards_from_a_steps_own_row_on_and_fills_short_holes():
    found = read_text("time,obs,action,reward / 0,1,.5,1 / 4,2,.5,2 / 10,3,.5,4 / 15,4,.5,8 / 40,5,.5,16", period=10)
    assert by_episode(found) == [[1, 3, 4, 4, 5]] and found.episodes.rewards.tolist() == [3, 4, 8, 0, 16]


def test_a_long_hole_cuts_and_is_never_a_true_end_and_short_ones_are_counted():
    rows = " / ".join(f"{time},{time},0.5,-1" for time in (0, 1, 2, 3, 8, 9, 15, 16, 17))
    found = read_text(f"time,obs,action,reward / {rows}", ends="terminated")
    assert by_episode(found) == [[0, 1, 2, 3, 8, 9], [15, 16, 17]]
    assert found.episodes.ends_terminated.tolist() == [False, True]
    assert any("skips ahead by up to 5 steps 1 times" in note for note in found.notes)
    assert not read("log.csv", limit=20).episodes.terminated.any()


def test_a_reading_is_not_held_into_the_next_episode_and_a_reward_is_never_made_up():
    found = read_text(
        "episode,obs,action,reward / a,1,.5,1 / a,,.5,1 / b,,.5,1 / b,4,.5,1 / b,5,.5, / b,6,.5,1", hold=3
    )
    assert by_episode(found) == [[1, 1], [4], [6]]


def test_runs_of_nearly_equal_length_do_not_terminate_and_the_user_is_warned(capsys):
    for run, length in enumerate([40, 40, 39, 38, 40]):
        write_csv(
            [["time", "obs", "action", "reward"], *([step, step, 0.5, -1] for step in range(length))], f"runs/{run}.csv"
        )
    assert not read("runs").episodes.terminated.any()
    assert "unknown whether 5 episodes truly ended" in capsys.readouterr().err


def clock(kind):
    rng, minutes = np.random.default_rng(0), np.arange(300)
    local = [datetime(2026, 10, 25) + timedelta(minutes=int(it)) for it in minutes - 60 * (minutes >= 180)]
    return {
        "autumn": local,
        "autumn with jitter": [it + timedelta(milliseconds=int(rng.integers(999))) for it in local],
        "a correction": (minutes - 17.3 * (minutes >= 100)).tolist(),
        "a counter wraps once": ((65_400 + minutes) % 65_536).tolist(),
        "a counter wraps often": ((40 + minutes) % 64).tolist(),
        "midnight": [f"{(22 + it // 60) % 24:02}:{it % 60:02}:00" for it in minutes],
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["autumn", "autumn with jitter", "a correction", "a counter wraps once", "a counter wraps often", "midnight"],
)
def test_a_clock_that_steps_back_or_wraps_keeps_the_files_order(kind):
    found = read(write_csv([["time", "obs", "action"], *([time, row, 0.5] for row, time in enumerate(clock(kind)))]))
    assert by_episode(found) == [list(range(300))]
    assert kind == "midnight" or any("The file's order is kept" in note for note in found.notes)


def test_a_long_table_keeps_both_passes_through_the_repeated_hour():
    rows = [[time, tag, row + 0.5] for row, time in enumerate(clock("autumn")) for tag in ("obs", "action")]
    found = read(write_csv([["time", "tag", "value"], *rows]), columns={"tag": "tag", "value": "value"})
    assert by_episode(found) == [[row + 0.5 for row in range(300)]]


@pytest.mark.parametrize(
    "order",
    [[*range(50), 52, 50, 51, *range(53, 100)], [*range(50, 100), *range(50)]],
    ids=["a late row", "swapped halves"],
)
def test_rows_that_were_written_out_of_order_are_sorted(order):
    rows = ([datetime(2026, 1, 1) + timedelta(minutes=row), row, 0.5] for row in order)
    assert by_episode(read(write_csv([["time", "obs", "action"], *rows]))) == [list(range(100))]


def test_files_of_one_day_each_are_one_log():
    for day in (1, 2, 4):
        rows = ([datetime(2026, 1, day, hour), hour, 0.5] for hour in range(24))
        write_csv([["time", "obs", "action"], *rows], f"logs/{day}.csv")
    assert read("logs").episodes.lengths.tolist() == [48, 24]


SPELLINGS = [
    "%d.%m.%Y %H:%M",
    "%d-%b-%Y %H:%M:%S",
    "%m/%d/%Y %I:%M %p",
    "%d/%m/%Y %H:%M",
    "%Y/%m/%d %H:%M",
    "%d/%m/%y %H:%M",
]
SPELLINGS += [
    "%a, %d %B %Y %H:%M",
    "%b %d, %Y %I:%M:%S%p",
    "%Y-%m-%dT%H:%M:%S.%f+01:00",
    "%Y%m%d%H%M%S",
    "%d.%m.%y %H:%M:%S,%f",
]


@pytest.mark.parametrize("spelling", [*SPELLINGS, "two columns"])
def test_dates_as_people_write_them(spelling):
    """Any misread day, month or half of the day would reorder the rows, or cut them elsewhere."""
    hours = [*range(60), *range(70, 100)]
    times, columns = [datetime(2026, 1, 30) + timedelta(hours=hour) for hour in hours], None
    rows = [
        ["time", "obs", "action"],
        *([time.strftime(spelling), hour, 0.5] for time, hour in zip(times, hours, strict=True)),
    ]
    if spelling == "two columns":
        rows = [
            ["day", *rows[0]],
            *([time.date(), time.time(), *row[1:]] for time, row in zip(times, rows[1:], strict=True)),
        ]
        columns = {"time": ["day", "time"]}
    found = read(write_csv([rows[0], *rows[:0:-1]]), columns=columns)
    assert by_episode(found) == [hours[:60], hours[60:]]


def test_an_ambiguous_date_needs_its_format_and_a_wrong_one_names_its_row():
    rows = "time,obs,action / 02/01/2026,1,.5 / 01/02/2026,2,.5"
    with pytest.raises(UserError, match=r"env.time_format"):
        read_text(rows)
    assert by_episode(read("log.csv", time_format="%d/%m/%Y")) == [[1, 2]]
    assert by_episode(read("log.csv", time_format="%m/%d/%Y")) == [[2, 1]]
    with pytest.raises(UserError, match=r"row 3, column time, has '31.02.2026 10:00'"):
        read_text("time,obs,action / 31.01.2026 10:00,1,.5 / 31.02.2026 10:00,2,.5")


def test_duplicates_are_pointed_out_and_an_id_is_the_same_with_a_decimal_point(capsys):
    rows = [[step, ("1", "1.0")[step % 2] if step < 20 else "2", step, step / 7] for step in range(40)]
    assert read(write_csv([["time", "episode", "obs", "action"], *rows])).episodes.lengths.tolist() == [20, 20]
    assert "duplicates" not in capsys.readouterr().err
    read(write_csv([["time", "episode", "obs", "action"], *rows, *rows]))
    assert "40 rows are duplicates" in capsys.readouterr().err


def test_slow_tags_and_a_short_export_do_not_hide_the_repeated_hour():
    rows = [[time, tag, row + 0.5] for row, time in enumerate(clock("autumn")[::10]) for tag in ("obs", "action")]
    rows += [[time, f"obs_{slow}", 1] for slow in range(3) for time in clock("autumn")[::250]]
    columns = {"tag": "tag", "value": "value", "observation": ["obs", "obs_*"]}
    found = read(write_csv([["time", "tag", "value"], *rows]), hold=30, period="10min", columns=columns)
    assert by_episode(found) == [[row + 0.5 for row in range(30)]]


def test_a_log_with_its_newest_row_first_is_reversed_across_a_clock_change():
    rows = [[time, row, 0.5] for row, time in enumerate(clock("autumn"))]
    assert by_episode(read(write_csv([["time", "obs", "action"], *rows[::-1]]))) == [list(range(300))]


def test_a_date_column_shows_an_outage_of_a_whole_day():
    rows = [[f"2026-01-{day}", f"{hour}:00", hour, 0.5] for day in (20, 22) for hour in range(24)]
    assert read(write_csv([["Date", "Time", "obs", "action"], *rows])).episodes.lengths.tolist() == [24, 24]


@pytest.mark.parametrize("marks", ["episode", "note"])
def test_in_a_log_with_gaps_a_missing_first_action_shifts_nothing(marks):
    found = read_text(f"{marks},obs,action / a,0, / a,1,1.5 / a,2, / a,3,3.5", hold=3)
    assert by_episode(found) == [[1, 2, 3]] and found.episodes.actions.tolist() == [1.5, 1.5, 3.5]


@pytest.mark.parametrize(("name", "step"), [("Time (min)", 1), ("time", 60_000 * 10**7), ("time", 1 / 1440)])
def test_a_period_with_a_unit_needs_times_in_seconds(name, step):
    path = write_csv([[name, "obs", "action"], *([row * step, row, 0.5] for row in range(50))])
    with pytest.raises(UserError, match="do not look like seconds"):
        read(path, period="10min")
    assert len(read(path, period=f"{10 * step:.15f}").episodes.actions) == 6


@pytest.mark.parametrize("form", ["wide", "long"])
def test_rewards_that_are_logged_now_and_then_are_summed(form):
    rows = [[time, 1, 0.5, "" if time % 5 else 1] for time in range(21)]
    header, columns = ["time", "obs", "action", "reward"], None
    if form == "long":
        rows = [[row[0], header[at], row[at]] for row in rows for at in (1, 2, 3)]
        header, columns = ["time", "tag", "value"], {"tag": "tag", "value": "value"}
    assert read(write_csv([header, *rows]), period=10, hold=0, columns=columns).episodes.rewards.tolist() == [2, 2, 1]


def test_a_numeric_marker_is_found_in_float32_and_status_words_make_no_category():
    np.savez("log.npz", obs=np.float32([1, -999.9, 3]), action=np.full(3, 0.5))
    assert by_episode(read("log.npz", hold=1, markers=[-999.9])) == [[1, 1, 3]]
    with pytest.raises(UserError, match="row 2, column obs, has 'Bad'"):
        read_text("obs,action / " + " / ".join(f"{it},.5" for it in ["Bad", "Comm Fail", "Shutdown", *[0, 1] * 9]))
    with pytest.raises(UserError, match="may separate thousands"):
        read_text("obs;action / 998;0 / 1.000;0 / 1.001;0 / 1.002;0")
