"""Random episodes, written as people and programs write them, come back as they were."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from helpers import shared
from logs import write_csv
from rrl.config import EnvConfig
from rrl.core.errors import UserError
from rrl.data.readers.tables.columns import assign_roles
from rrl.data.readers.tables.read import _warn_of_typos
from rrl.data.sources.load import load_dataset

each_seed = pytest.mark.parametrize("seed", range(3))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that every file is read in several chunks."""
    monkeypatch.setattr("rrl.data.readers.tables.files.BLOCK_BYTES", 2000)
    monkeypatch.setattr("rrl.data.readers.tables.text_formats.CHUNK_CELLS", 100)
    monkeypatch.setattr("rrl.data.blocks.BLOCK_VALUES", 300)


class Log:
    """Episodes whose frames drift, with values that float32 and a few decimals both hold exactly."""

    def __init__(self, seed=0, width=3):
        self.rng = rng = np.random.default_rng(seed)
        self.lengths, self.ended = rng.integers(3, 12, size=9), np.arange(9) % 3 != 1
        walks = [rng.integers(-800, 800, width) + rng.integers(1, 9, (n + 1, width)).cumsum(0) for n in self.lengths]
        self.frames = [walk / 8 for walk in walks]
        episode, steps = np.repeat(np.arange(9), self.lengths), self.lengths.sum()
        step = np.concatenate([np.arange(length) for length in self.lengths])
        last = step == self.lengths[episode] - 1
        self.columns = {
            "obs": np.concatenate([frames[:-1] for frames in self.frames]),
            "next_obs": np.concatenate([frames[1:] for frames in self.frames]),
            "action": rng.integers(-99, 99, (steps, 2)) / 16,
            "reward": rng.integers(1, 99, steps) / 4,
            "terminated": last & self.ended[episode],
            "truncated": last & ~self.ended[episode],
            "done": last,
            "episode_starts": step == 0,
            "episode_id": episode,
            "step": step,
        }

    def arrays(self, *names):
        return {name: self.columns[name] for name in ("obs", "action", "reward", *names)}

    def table(self, *names):
        """A header and rows, with a column for each entry of a vector."""
        flat = {}
        for name, column in self.arrays(*names).items():
            flat |= {f"{name}_{i}": part for i, part in enumerate(column.T)} if column.ndim > 1 else {name: column}
        return [list(flat), *map(list, zip(*(column.tolist() for column in flat.values()), strict=True))]

    def assert_is(self, episodes, complete=False, ended=None):
        """Interleaved episodes may come in another order, and their first frames tell them apart."""
        firsts = [frames[0].tolist() for frames in self.frames]
        order = [firsts.index(frame) for frame in episodes.observations[episodes.first_frames].tolist()]
        assert sorted(order) == list(range(9))
        steps = np.concatenate([np.flatnonzero(self.columns["episode_id"] == episode) for episode in order])
        frames = [self.frames[episode] for episode in order]
        assert_array_equal(
            episodes.observations, np.concatenate([it if complete else [*it[:-1], it[-2]] for it in frames])
        )
        assert_array_equal(episodes.lengths, self.lengths[order])
        assert_array_equal(episodes.actions, self.columns["action"][steps])
        assert_array_equal(episodes.rewards, self.columns["reward"][steps])
        assert_array_equal(episodes.complete, complete)
        assert_array_equal(episodes.ends_terminated, np.broadcast_to(self.ended if ended is None else ended, 9)[order])


def write(arrays, path):
    if path.endswith(".npz"):
        np.savez_compressed(path, **arrays)
    elif path.endswith(".parquet"):
        parquet.write_table(pa.table({name: array.tolist() for name, array in arrays.items()}), path, row_group_size=7)
    else:
        cells = ([json.dumps(it) if isinstance(it, list) else it for it in array.tolist()] for array in arrays.values())
        write_csv([list(arrays), *zip(*cells, strict=True)], path)
    return path


def read(path, limit=None, ends=None, **columns):
    return load_dataset(str(path), limit, EnvConfig(columns=columns, ends=ends))


def text(content, **options):
    Path("log.csv").write_text(content.replace(" / ", "\n") + "\n")
    return read("log.csv", **options)


FLAGS = ("terminated", "truncated")
each_format = pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npz"])


@each_seed
@each_format
@pytest.mark.parametrize(
    "marks",
    [
        FLAGS,
        ("done", "truncated"),
        ("done", "terminated"),
        *(("terminated", it) for it in ("episode_id", "episode_starts", "next_obs", "step")),
    ],
    ids="+".join,
)
def test_each_way_to_mark_episodes_in_each_format(marks, suffix, seed):
    log = Log(seed)
    log.assert_is(read(write(log.arrays(*marks), f"log{suffix}")).episodes, complete="next_obs" in marks)


@each_seed
@each_format
@pytest.mark.parametrize("mixing", ["interleaved", "shuffled", "newest first"])
def test_rows_in_any_order(mixing, suffix, seed):
    log = Log(seed)
    steps = log.columns["step"]
    order = {"interleaved": steps.argsort(stable=True), "shuffled": log.rng.permutation(len(steps))}.get(
        mixing, slice(None, None, -1)
    )
    arrays = log.arrays("terminated", "episode_id", *["step"] * (mixing != "interleaved"))
    log.assert_is(read(write({name: array[order] for name, array in arrays.items()}, f"log{suffix}")).episodes)


@each_format
@pytest.mark.parametrize("unit", ["s", "ms"])
def test_shuffled_rows_with_timestamps_and_no_id(suffix, unit):
    log = Log()
    arrays = log.arrays(*FLAGS)
    times = np.datetime64("2026-01-31T23:59:50", unit) + np.arange(len(arrays["reward"]))
    order = log.rng.permutation(len(times))
    shuffled = {name: array[order] for name, array in (arrays | {"Timestamp": times}).items()}
    log.assert_is(read(write(shuffled, f"log{suffix}")).episodes)


@each_format
@pytest.mark.parametrize(
    "kind", ["one each", "one each, all numbered 0", "ids start over", "shards", "shuffled shards"]
)
def test_a_folder(kind, suffix):
    log = Log()
    ids, arrays = log.columns["episode_id"], log.arrays("terminated")
    files = ids if kind.startswith("one each") else ids // 3 if kind == "ids start over" else np.arange(len(ids)) // 5
    if kind != "one each":
        arrays["episode"] = {"one each, all numbered 0": 0 * ids, "ids start over": ids % 3}.get(kind, ids)
    if kind == "shuffled shards":
        arrays["step"], files = log.columns["step"], log.rng.permutation(files)
    Path("logs").mkdir()
    Path("logs/README.txt").write_text("Notes.")
    write({name: array[:0] for name, array in arrays.items()}, f"logs/part-99{suffix}")
    for number in np.unique(files):
        names = list(arrays)[:: (-1) ** int(number)]
        write({name: arrays[name][files == number] for name in names}, f"logs/part-{number + 5}{suffix}")
    log.assert_is(read("logs").episodes)


def test_a_folder_of_npz_episodes_with_their_final_observations():
    log = Log()
    Path("logs").mkdir()
    for episode, frames in enumerate(log.frames):
        arrays = {name: array[log.columns["episode_id"] == episode] for name, array in log.arrays("terminated").items()}
        np.savez(f"logs/{episode}.npz", **arrays | {"obs": frames, "infos": np.array([{}], dtype=object)})
    log.assert_is(read("logs").episodes, complete=True)


def cells(change):
    return lambda rows: [rows[0], *([change(cell) for cell in row] for row in rows[1:])]


def names(change):
    return lambda rows: [list(map(change, rows[0])), *rows[1:]]


COMMAS = cells(lambda cell: str(cell).replace(".", ","))
SPELLINGS = {
    "semicolons and decimal commas": (COMMAS, {"delimiter": ";"}),
    "quoted decimal commas": (COMMAS, {}),
    "tabs": (list, {"delimiter": "\t"}),
    "bars": (list, {"delimiter": "|"}),
    "byte-order mark": (list, {"encoding": "utf-8-sig"}),
    "CRLF": (list, {"lineterminator": "\r\n"}),
    "CR": (list, {"lineterminator": "\r"}),
    "all quoted": (list, {"quoting": csv.QUOTE_ALL}),
    "upper case": (names(str.upper), {}),
    "title case with spaces": (names(lambda name: name.replace("_", " ").title()), {}),
    "camel case": (names(lambda name: name.title().replace("_", "")), {}),
    "padded names": (names(lambda name: f"  {name} "), {}),
    "padded cells": (cells(lambda cell: f" {cell}  "), {}),
    "empty rows": (lambda rows: [[], *rows[:4], [], [""] * len(rows[0]), ["  "], *rows[4:], [], ["", ""]], {}),
    "an index column": (lambda rows: [["" if not i else i - 1, *row] for i, row in enumerate(rows)], {}),
    "a delimiter after each row": (lambda rows: [rows[0], *([*row, ""] for row in rows[1:])], {}),
    "a title": (list, {"before": "Action and reward log; plant 7, March\n\n"}),
    "a title over empty cells": (
        COMMAS,
        {"before": "Reward;;;;;;;;;;;;\r\nExported;31.01.2026;;\r\n", "delimiter": ";"},
    ),
    "TRUE and FALSE": (cells(lambda cell: str(cell).upper()), {}),
    "flags as 1 or nothing": (cells(lambda cell: {"True": 1, "False": ""}.get(str(cell), cell)), {}),
    "columns reversed": (lambda rows: [row[::-1] for row in rows], {}),
    "exponents": (cells(lambda cell: f"{cell:+.9E}" if isinstance(cell, float) else cell), {}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_csv_as_people_save_it_gives_the_clean_files_episodes(spelling):
    log, (change, dialect) = Log(), SPELLINGS[spelling]
    path = write_csv(change(log.table("next_obs", "episode_id", "step", *FLAGS)), **dialect)
    log.assert_is(read(path).episodes, complete=True)


@pytest.mark.parametrize(
    "show", [str, repr, lambda it: str(list(it)), lambda it: str(tuple(it.tolist())), lambda it: repr(it.astype("f4"))]
)
def test_a_vector_in_a_cell_as_python_or_numpy_prints_it(show):
    log = Log(width=14)  # NumPy breaks the line
    arrays = log.arrays(*FLAGS)
    arrays |= {name: np.array(list(map(show, arrays[name]))) for name in ("obs", "action")}
    log.assert_is(read(write(arrays, "log.csv")).episodes)


@each_format
def test_a_matrix_in_a_cell_keeps_its_shape(suffix):
    arrays = Log(width=6).arrays(*FLAGS)
    frames = arrays["obs"] = arrays["obs"].reshape(-1, 2, 3)
    assert_array_equal(read(write(arrays, f"log{suffix}")).episodes.observations[0], frames[0])


@pytest.mark.parametrize("marks", [("episode_id", "terminated"), FLAGS], ids="+".join)
@pytest.mark.parametrize("place", ["last", "first"])
def test_a_row_with_an_observation_alone_ends_or_starts_its_episode(place, marks):
    log = Log()
    header, *steps = log.table(*marks)
    rows = [header]
    for episode, frames in enumerate(log.frames):
        rest = [row[3:] for row, owner in zip(steps, log.columns["episode_id"], strict=True) if owner == episode]
        blank = [episode if name == "episode_id" else "" for name in header[3:]]
        rest = [*rest, blank] if place == "last" else [blank, *rest]
        rows += [[*frame, *others] for frame, others in zip(frames.tolist(), rest, strict=True)]
    log.assert_is(read(write_csv(rows)).episodes, complete=True)


def test_other_names_are_mapped_and_the_rest_is_reported_as_ignored():
    log = Log()
    header = ["Temp 1", "temp 2", "level", "u0", "u1", "gain", "Batch", "tripped", "state", "temp_1_next"]
    path = write_csv(
        [header, *([*row, "on", 0] for row in log.table("episode_id", "terminated")[1:])], before="Plant\n"
    )
    found = read(
        path, observation=["temp*", "LEVEL"], action="u*", reward="gain", episode="batch", terminated="tripped"
    )
    log.assert_is(found.episodes)
    assert (list(found.table.observation), found.columns["ignored"]) == (header[:3], ["state", "temp_1_next"])


def test_columns_about_the_action_are_not_actions_and_each_simulator_counts_its_own_episodes():
    found = text(
        "env_id,episode,state_10,state_2,action_x,action_log_prob / 0,0,1,2,.5,9 / 1,0,3,4,.5,9 / 0,0,5,6,.5,9"
    )
    assert (found.columns["action"], list(found.table.observation), found.has_rewards) == (
        ["action_x"],
        ["state_2", "state_10"],
        False,
    )
    assert found.episodes.lengths.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("obs obs2 act", {"observation": "obs", "next_observation": "obs2"}),
        ("obs1 obs2 act", {"observation": "obs1 obs2"}),
        ("s a s'", {"observation": "s", "next_observation": "s'"}),
        ("state state_ action", {"observation": "state", "next_observation": "state_"}),
        ("state_before state_after action", {"observation": "state_before", "next_observation": "state_after"}),
        (
            "obs_1 obs_2 obs_next_2 obs_next_1 a",
            {"observation": "obs_1 obs_2", "next_observation": "obs_next_1 obs_next_2"},
        ),
        ("obs_prime_rate obs_next_order action", {"observation": "obs_prime_rate obs_next_order"}),
        (
            "obs action_0 action_distance action_dist_inputs",
            {"observation": "obs", "action": "action_0 action_distance"},
        ),
        ("obs action eps episode T time", {"observation": "obs", "episode": "episode", "time": "time"}),
    ],
)
def test_names_that_look_alike(header, expected):
    roles = {role: " ".join(found) for role, found in assign_roles(header.split(), {}, "log").items()}
    assert roles == {"action": roles["action"]} | expected


@pytest.mark.parametrize("ids", [False, True], ids=["seconds since the reset", "workers at the same time"])
def test_time_that_starts_over_after_an_end_flag_sorts_nothing(ids):
    log = Log()
    arrays = log.arrays(*FLAGS) | {"time": log.columns["step"] + log.rng.random(log.lengths.sum()) / 2}
    log.assert_is(read(write(arrays | ({"episode": log.columns["episode_id"] % 3} if ids else {}), "log.csv")).episodes)


def test_the_conventions_of_other_libraries():
    log = Log()
    arrays = {name: array[:, None] for name, array in log.arrays("terminated").items()}
    log.assert_is(read(write(arrays | {"episode_ends": log.lengths.cumsum()}, "log.npz")).episodes)
    assert text("state,action,next_state,done / 1,0,2,0 / 2,0,None,1 / 5,0,6,0").episodes.lengths.tolist() == [2, 1]
    with pytest.raises(UserError, match=r"observation\.image holds binary"):
        read(write({"observation.image": np.array([b"x"]), "action": np.array([0])}, "log.parquet"))


def test_an_empty_label_is_no_typo(capsys):
    _warn_of_typos(["", "open"], "action")
    assert not capsys.readouterr().err


def test_labels_that_may_be_typos_are_pointed_out(capsys):
    text("obs,action / 1,open / 1,Open. / 1,shut / 1,#REF!")
    assert "a separate action: #REF!, Open., open." in capsys.readouterr().err
    assert text("obs,action / grün,.5 / gru\u0308n,.5 / rot,.5 / rot.,.5").table.categories == {
        0: ("grün", "rot", "rot.")
    }
    assert "a separate category: rot, rot.." in capsys.readouterr().err


@each_format
@pytest.mark.parametrize("labels", [[0, 2, 7], ["None", "öffnen", "007"], [0.1, 0.25, 3.0]], ids=str)
def test_labels_come_back_as_typed(labels, suffix):
    arrays = Log().arrays(*FLAGS)
    arrays["action"] = np.resize(labels, len(arrays["reward"]))
    assert repr(read(write(arrays, f"log{suffix}")).episodes.actions.tolist()) == repr(arrays["action"].tolist())


@pytest.mark.parametrize(
    ("mark", "limit", "ends", "expected"),
    [
        ("done", None, None, "xxxx"),
        ("done", 3, None, ".x.x"),
        ("done", 3, "terminated", "xxxx"),
        ("done", None, "truncated", "...."),
        ("episode", 3, None, ".x.."),  # the simulator's limit shows it; the last may have been cut
        ("episode", 9, "terminated", "xxxx"),
        ("episode", 3, "truncated", "...."),
    ],
)
def test_assumptions_about_ambiguous_ends_are_reported_and_can_be_changed(mark, limit, ends, expected):
    marks = {"done": "0010100101", "episode": "aaabbcccdd"}[mark]
    found = text(f"obs,action,reward,{mark} / " + " / ".join(f"1,0,1,{it}" for it in marks), limit=limit, ends=ends)
    assert found.episodes.lengths.tolist() == [3, 2, 3, 2]
    assert "".join(".x"[ended] for ended in found.episodes.ends_terminated.tolist()) == expected
    assert found.episodes.terminated.sum() == expected.count("x")
    assert any("env.ends=truncated" in note for note in found.notes) == (ends is None)


@pytest.mark.parametrize("role", FLAGS)
def test_done_can_also_be_mapped(role):
    log = Log()
    log.assert_is(read(write_csv(log.table("done")), **{role: "done"}).episodes, ended=role == "terminated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("obs,action,reward", "no row with an action"),
        ("1,2,3 / 4,5,6", "has no header: row 1 holds values"),
        ("x,y / 4,5", "no column with a name like observation.*env.columns.observation="),
        ("obs,move,reward / 1,2,3", "no column with a name like action.*it has obs, move, reward"),
        ("obs,action,reward,Reward / 1,2,3,4", "reward, Reward for one reward"),
        ("obs_0,OBS_0,action / 1,2,3", "a name twice"),
        ("Title /  / obs,action,reward / 1,0,1 /  / x,0,1", "row 6, column obs, has 'x', but a number is needed"),
        ("obs,action,reward / 1,0,1 / ,0,1", "row 3, column obs, is NaN or empty"),
        ("obs,action,reward / 1,0,1 / 1,0,inf", "row 3, column reward, is inf"),
        ("obs,action,reward / 1,0,1 / 1,,1 / 1,0,1", "row 3, column action, is NaN or empty"),
        ("obs,action,reward / 1,0,1 / 1,0", "row 3, has 2 cells, but the header has 3"),
        ("obs,action,reward / 1,5,0,1", "has 4 cells.*quotes"),
        ("obs;action;reward / 1,234;0;1", "'1,234'.*decimals or thousands"),
        ("obs;action;reward / 1,5;0;1.234", "'1.234', but other cells have decimal commas"),
        ("obs,action,reward / 1,0,(2.5) / 1,0,3", r"'\(2.5\)', but a number is needed"),
        ("obs;action / [1,5 2,5];0", "need decimal points"),
        ("obs,action / 1,0 / 1,#VALUE! / 1,1", "'#VALUE!', but a number is needed"),
        ("obs,action,done / 1,0,2", "row 2, column done, is 2, but a flag must be"),
        ("obs,action,episode / 1,0,a / 1,0,", "row 3, column episode, is empty"),
        ("obs,action / [1 2],0 / [1 2 3],0", "row 3, column obs, has 3 numbers, but the first row has 2"),
        ("obs,action / [1 ... 2],0", "NumPy has left out entries"),
        ("obs,action,episode / 1,0,a / 2,,a / 3,0,a", "A row with no action must be its episode's last"),
        ("obs,action,time / 1,0,01/02/2026 / 1,0,02/02/2026", "row 2, column time.*env.time_format"),
        ("obs,action,step / 1,0,0 / 1,0,2 / 1,0,1 / 1,0,2 / 1,0,1", "repeats values and also runs backwards"),
        ("obs,action,T / " + " / ".join(f"{i},0,{i * 7 % 31}" for i in range(31)), "not in that of the time column"),
        (
            "obs,action / " + " / ".join(f"1,0.{i}{'x' * (i == 5)}" for i in range(31)),
            "row 7, column action, has '0.5x'",
        ),
    ],
)
def test_bad_input_is_named(content, message):
    with pytest.raises(UserError, match=f"(?s){message}"):
        text(content)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_windows_encodings_give_the_same_text(encoding):
    found = read(write_csv([["obs_°C", "action"], [1, "öffnen"], [2, "zu"]], encoding=encoding))
    assert found.table.observation == ("obs_°C",) and found.episodes.actions.tolist() == ["öffnen", "zu"]


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_nothing_is_unpickled():
    np.savez("log.npz", obs=np.array([Trap()]), action=[0])
    with pytest.raises(UserError, match="obs holds Python objects"):
        read("log.npz")
    assert not Path("ran").exists()


@pytest.mark.parametrize("suffix", [".parquet", ".npz"])
def test_a_truncated_file_is_named(suffix):
    path = Path(write(Log().arrays(), f"log{suffix}"))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match="cannot be read"):
        read(path)


@each_format
def test_data_beyond_the_free_memory_is_refused_with_its_size(suffix, monkeypatch):
    monkeypatch.setattr("rrl.data.blocks.free_bytes", lambda: 1000)
    with pytest.raises(UserError, match=r"needs about .* GB of memory"):
        read(write(Log().arrays(), f"log{suffix}"))


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean", "width"),
    [
        ("npz-sb-pendulum", 100, 20_000, -149.87, 3),
        ("csv-coach-acrobot", 30, 9_804, -326.23, 6),
        ("csv-bonsai-noreward", 100, 5_000, 0, 4),
    ],
)
def test_the_real_files_need_no_mapping(name, episodes, steps, mean, width):
    found = read(shared(name)).episodes
    assert (len(found.lengths), len(found.rewards), found.observations.shape[1]) == (episodes, steps, width)
    assert found.returns.mean() == pytest.approx(mean, abs=0.005)
