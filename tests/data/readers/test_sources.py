"""One log in every form gives the same episodes, and other libraries' files are read as they wrote them."""

import json
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from helpers import python, shared, write_hdf5
from logs import HEADER, by_episode, read, read_task, read_text, tank_rows, write_csv, write_tank
from rrl.core import UserError

LONG = {"env.columns.tag": "Tag", "env.columns.value": "Value"}


def european(rows):
    return [
        [row[0].strftime("%d/%m/%Y %H:%M"), *(str(it).replace(".", ",") if it != "" else it for it in row[1:])]
        for row in rows
    ]


def write_workbook(rows, path="tank.xlsx"):
    book = openpyxl.Workbook()
    book.active.append(["Notes about this export"])
    sheet = book.create_sheet("Data")
    for row in [["Tank 1"], [], *rows]:
        sheet.append([None if cell == "" else cell for cell in row])
    book.save(path)
    return path


def in_form(form):
    rows = tank_rows()
    long = [[row[0], tag, row[at]] for row in rows for at, tag in enumerate(HEADER) if at]
    if form == "european":
        return write_csv([HEADER, *european(rows)], before="Export of tank 1;;\n\n", delimiter=";"), {}
    if form == "workbook":
        return write_workbook([HEADER, *rows]), {}
    if form == "json lines":
        Path("tank.jsonl").write_text(
            "\n".join(json.dumps(dict(zip(HEADER, row, strict=True)), default=str) for row in rows)
        )
        return "tank.jsonl", {}
    if form == "pattern":
        for name, part in {"a2": rows[:50], "a10": rows[50:], "b": rows}.items():
            write_csv([HEADER, *part], f"logs/{name}.csv")
        return "logs/a*.csv", {}
    if form == "long by tag":
        long = sorted((row for row in long if row[2] != ""), key=lambda row: row[1])
    if form == "long european":
        long = [[stamp, row[1], value] for row, (stamp, _, value) in zip(long, european(long), strict=True)]
    return write_csv([["Timestamp", "Tag", "Value"], *long], delimiter=";"), LONG


@pytest.mark.parametrize(
    "form", ["european", "workbook", "json lines", "pattern", "long", "long by tag", "long european"]
)
def test_every_form_of_a_log_gives_the_same_episodes(form):
    task, (path, keys) = write_tank(), in_form(form)
    clean, found = read_task(task), read_task(task, **{"env.dataset": path} | keys)
    assert clean.episodes.lengths.tolist() == [99, 81, 94] and found.table == clean.table
    for name, expected in vars(clean.episodes).items():
        assert_array_equal(getattr(found.episodes, name), expected)
    assert_array_equal(found.baseline, clean.baseline)


def test_a_bad_cell_in_a_long_table_names_its_own_row():
    with pytest.raises(UserError, match="row 5, column action, has 'oops'"):
        rows = " / ".join(f"{time},obs,1 / {time},action,{'oops' if time == 1 else time / 7}" for time in range(30))
        read_text(f"time,tag,value / {rows}", columns={"tag": "tag", "value": "value"})


def test_rllib_flags_and_nested_json():
    rows = [
        {
            "eps_id": at // 2,
            "obs": {"a": at, "b": [1, 2]},
            "actions": 0.5,
            "terminateds": at == 1,
            "truncateds": at == 3,
        }
        for at in range(4)
    ]
    Path("out.json").write_text("\n".join(map(json.dumps, rows)))
    found = read("out.json")
    assert by_episode(found) == [[0, 1], [2, 3]] and found.episodes.ends_terminated.tolist() == [True, False]
    Path("out.json").write_text(json.dumps(rows))
    with pytest.raises(UserError, match="row 1, is not one JSON object"):
        read("out.json")


@pytest.mark.parametrize("version", [2, 3])
def test_a_lerobot_folder_is_read_without_its_pictures(version):
    def write(path, episodes):
        Path("set", path).parent.mkdir(parents=True, exist_ok=True)
        rows = [
            {
                "observation.state": [episode, step],
                "observation.image": {"bytes": b"png", "path": "a"},
                "action": [0.5, step],
                "timestamp": step / 30,
                "frame_index": step,
                "episode_index": episode,
            }
            for episode in episodes
            for step in range(3)
        ]
        parquet.write_table(pa.Table.from_pylist(rows), Path("set", path))

    files = {f"episode_{it:06}": [it] for it in range(3)} if version == 2 else {"file-000": [0, 1], "file-001": [2]}
    for name, episodes in files.items():
        write(f"data/chunk-000/{name}.parquet", episodes)
    Path("set/meta").mkdir()
    parquet.write_table(pa.table({"task": ["pick"]}), "set/meta/tasks.parquet")
    Path("set/meta/info.json").write_text(json.dumps({"features": {"observation.image": {"dtype": "image"}}}))
    assert by_episode(read("set")) == [[0] * 3, [1] * 3, [2] * 3]


def test_flat_hdf5_follows_the_rules_of_npz():
    frames = np.arange(5.0)[:, None]
    path = write_hdf5("log.h5", states=frames[:-1], next_states=frames[1:], u=np.ones(4) / 2, dones=[0, 1, 0, 0])
    found = read(path, columns={"action": "u"})
    assert found.episodes.observations.ravel().tolist() == [0, 1, 2, 2, 3, 4]
    assert found.episodes.ends_terminated.tolist() == [True, False]


def test_a_dump_of_d3rlpy_2():
    arrays = {"num_episodes": 11, "version": "2.1", "columns": ["observations", "actions", "rewards", "terminated"]}
    for at in range(11):
        arrays |= {f"observations_{at}": np.full((at + 1, 2), at), f"actions_{at}": np.zeros((at + 1, 1), int)}
        arrays |= {f"rewards_{at}": np.ones((at + 1, 1)), f"terminated_{at}": at % 2 == 0}
    found = read(write_hdf5("dump.h5", **arrays))
    assert by_episode(found) == [[at] * (at + 1) for at in range(11)]
    assert found.episodes.ends_terminated.tolist() == [at % 2 == 0 for at in range(11)]


def test_a_time_limit_on_the_last_row_alone_is_not_missed():
    arrays = {"observations": np.ones((4, 2)), "actions": np.ones(4), "rewards": np.ones(4), "terminals": np.zeros(4)}
    assert read(write_hdf5("log.h5", **arrays, timeouts=[0, 0, 0, 1])).notes == []


def test_a_terminal_column_that_means_a_time_limit():
    np.savez("log.npz", state=np.ones((4, 2)), action=np.ones(4) / 2, done=[0, 1, 0, 1], terminal=[0, 1, 0, 1])
    with pytest.raises(UserError, match=r"env.columns.truncated=terminal"):
        read("log.npz", ends="truncated")
    assert not read("log.npz", columns={"truncated": "terminal"}).episodes.terminated.any()


def test_a_final_rows_reward_is_unused_and_noted():
    found = read_text("episode,obs,action,reward / 0,1,.5,1 / 0,2,,1 / 1,3,.5,1 / 1,4,,1")
    assert found.episodes.returns.tolist() == [1, 1] and "rewards in those rows are not used" in found.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("time,obs,action / 2026-01-01,1,.5 / 2026-01-02,2,.5 / Total,3,1", "row 4, says 'Total'"),
        ("label,obs,action / a,1,.5 / b,2,.5 / SUM:,3,1", "row 4, says 'SUM:'"),
        ("time,obs,action / 2026-01-01,1,.5 / 2026-01-02,2,.5 / ,3,1", "row 4, column time, is empty.*totals"),
        ("0.00E+00,2.08E+01 / 1.00E+00,2.09E+01", "has no header: row 1"),
        ("2026-01-31 14:05,20.5,AUTO / 2026-01-31 14:06,20.6,AUTO", "has no header: row 1"),
        ("obs,action / 1,.5 / Bad,.5 / 2,.5", "row 3, column obs, has 'Bad'.*env.missing.markers"),
        ("obs,action / 1,.5 / ,.5 / ,.5", r"(?s)row 3, column obs.*2 in obs.*env.missing.hold"),
    ],
)
def test_the_cause_and_its_row_are_named(content, message):
    with pytest.raises(UserError, match=message):
        read_text(content)


def test_what_is_huge_when_decoded_is_refused_with_its_size():
    path = write_hdf5(
        "log.h5", observations=np.ones((100, 3)), actions=np.ones(100), rewards=np.ones(100), terminals=np.ones(100)
    )
    with h5py.File(path, "a") as file:
        file.create_dataset("next_observations", (100, 10**10), "f4", chunks=(1, 1000))
    with pytest.raises(UserError, match=r"4,000.0 GB"):
        read(path)
    ids = pa.DictionaryArray.from_arrays(np.zeros(60_000, np.int32), ["x" * 500_000])
    parquet.write_table(
        pa.table({"episode": ids, "obs": np.ones(60_000), "action": np.ones(60_000)}), "log.parquet", store_schema=False
    )
    with pytest.raises(UserError, match=r"30.0 GB"):
        read("log.parquet")


def test_arrows_threads_hold_no_python_object_that_could_abort_the_exit(monkeypatch):
    options, original = [], pa.csv.open_csv
    monkeypatch.setattr(pa.csv, "open_csv", lambda *given: options.append(given) or original(*given))
    with pytest.raises(UserError, match="row 3, has 1 cells"):
        read_text("obs,action / 1,.5 / 2 / 3,.5")
    ((path, _, parsing, _),) = options
    assert isinstance(path, Path) and parsing.invalid_row_handler is None


@pytest.mark.slow
def test_a_process_that_met_a_short_row_exits_cleanly():
    Path("log.csv").write_text("obs,action\n" + "1,0.5\n" * 50 + "2\n" + "1,0.5\n" * 2_000_000)
    assert {python("-m", "rrl", "inspect", "env.dataset=log.csv").returncode for _ in range(50)} == {2}


TCLAB = {"observation": ["T1", "T2"], "action": "Q1"}


@pytest.mark.parametrize(
    ("name", "columns", "episodes", "steps", "mean"),
    [
        ("neorl2-dmsd/DMSD-high-100000-train.npz", {}, 1000, 100_000, 494.45),
        ("tclab-runs/runs", TCLAB, 8, 7205, 0),
        ("tclab-apmonitor/data.txt", {"observation": "Temperature*", "action": "Heater 1 (%)"}, 1, 599, 0),
        ("lerobot-g1", {}, 3, 1215, 0),
        ("rllib-jsonl", {}, 3, 102, 34),
    ],
)
def test_the_real_files(name, columns, episodes, steps, mean):
    found = read(shared(name), columns=columns).episodes
    assert (len(found.lengths), len(found.rewards)) == (episodes, steps)
    assert found.returns.mean() == pytest.approx(mean, abs=0.005)
    assert found.terminated.any() == (name == "rllib-jsonl")


def test_columns_with_no_header_go_by_letter_or_number(capsys):
    book = openpyxl.Workbook()
    for row in (rows := [[0, 0.5, 20.5], [1, 0.25, 21.5]]):
        book.active.append(row)
    book.save("log.xlsx")
    for path in ("log.xlsx", write_csv(rows)):
        for columns in ({"action": "B", "observation": "C"}, {"action": 1, "observation": 2}):
            assert by_episode(read(path, columns=columns)) == [[20.5, 21.5]]
    with pytest.raises(UserError, match="it has A, B, C"):
        read("log.xlsx")
    assert "has no header" in capsys.readouterr().err
