import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import rrl
from helpers import QUICK, SEED, as_rows, play, record, result_of, shared, write_hdf5
from rrl.data.sources.generate import swing_up


@pytest.fixture
def inspect(rrl_command, monkeypatch):
    def run(*arguments, probing=False):
        with monkeypatch.context() as patch:
            if not probing:
                patch.setattr("rrl.commands.inspect.measure_memory", lambda *given: ({}, None))
                patch.setattr("rrl.commands.inspect.draw_data", lambda *given: None)
            status, out, err = rrl_command("inspect", "json=true", f"seed={SEED}", *arguments)
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return run


def pendulum_rows(episodes=20, act=None):
    return as_rows(play(gym.make("Pendulum-v1"), episodes, act))


@pytest.mark.learning
def test_memory_helps_on_pendulum_with_the_velocity_hidden(inspect):
    found = inspect(f"env.dataset={write_hdf5('data.h5', **pendulum_rows(40))}", "env.observe=[0,1]", probing=True)
    assert 1 <= found["memory_steps"] <= 4
    assert found["memory_helps"] and found["warnings"] == [] and Image.open("inspect.png").width > 500


@pytest.mark.slow
@pytest.mark.learning
def test_with_nothing_hidden_memory_does_not_help_and_a_deterministic_behaviour_is_found(inspect):
    found = inspect(f"env.dataset={write_hdf5('expert.h5', **pendulum_rows(60, swing_up))}", probing=True)
    assert found["memory_helps"] is False and ["nearly deterministic" in it for it in found["warnings"]] == [True]


@pytest.mark.learning
def test_a_cue_that_only_the_reward_shows_is_found(inspect):
    cue = write_hdf5("cue.h5", **as_rows(play(gym.make("toy_envs:Cue-v0"), 300)))
    found = inspect(f"env.dataset={cue}", probing=True)
    errors = found["memory"]["reward"]
    assert 5 <= found["memory_steps"] <= 8
    assert errors["with_history"] < 0.1 and errors["without_history"] > 0.4


def test_the_figures_of_a_small_table_whose_names_stay_text(inspect, rrl_command):
    Path("log.csv").write_text(
        "episode,obs_$\\x$,note,action,reward,done\n1,2,a,up,1,0\n1,4,b,up,2,1\n2,3,c,$\\y$,7,0\n"
    )
    found = inspect("env.dataset=log.csv", probing=True)
    assert [found[key] for key in ("episodes", "steps", "return_mean", "state_shape", "action_type")] == [
        2,
        3,
        5,
        [1],
        "discrete",
    ]
    assert found["lengths"] == {"min": 1, "mean": 1.5, "max": 2} and found["action_counts"] == {"$\\y$": 1, "up": 2}
    assert found["ends"] == {"terminated": 1, "truncated": 1, "with_final_observation": 0}
    assert found["ranges"]["reward"]["max"] == 7 and found["columns"]["ignored"] == ["note"]
    status, out, _ = rrl_command("inspect", "env.dataset=log.csv", "out=a/b.png")
    assert status == 0 and "too small" in out and "env.ends=truncated" in out and Path("a/b.png").exists()


def set_at(array, index, value):
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("observations", lambda it: set_at(it, (7, 2), np.nan), ["row 7, column 2 (counting from 0), is NaN"]),
        ("rewards", lambda it: set_at(it, 9, np.inf), ["rewards, row 9"]),
        (
            "observations",
            lambda it: set_at(it, (..., 2), 5),
            ["constant, so nothing can be learned of their effect: observation[2]"],
        ),
        ("actions", lambda it: 2 * it, ["actions lie outside"]),
        ("actions", lambda it: it + 10, ["100% of the data's actions lie outside"]),
        ("timeouts", lambda it: set_at(it, slice(3000), False), ["with no end flag"]),
        ("timeouts", lambda it: np.arange(len(it)) % 50 == 49, ["go on with no jump"]),
        ("timeouts", lambda it: np.roll(it, 1), ["with no end flag", "go on with no jump"]),
    ],
)
def test_each_fault_gets_its_warning_and_no_other(name, change, expected, inspect):
    rows = pendulum_rows()
    path = write_hdf5("data.h5", **rows | {name: change(rows[name])})
    warnings = inspect(f"env.dataset={path}", "env.id=Pendulum-v1")["warnings"]
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected)), warnings


def test_a_log_without_rewards_is_inspected_and_training_says_what_is_missing(inspect, rrl_command):
    Path("log.csv").write_text("obs,action,profit\n1,0,5\n,1,5\n2,1,5\n")
    found = inspect("env.dataset=log.csv")
    assert (
        found["return_mean"] is None
        and "row 3, column obs" in found["warnings"][0]
        and "no reward" in found["warnings"][1]
    )
    Path("log.csv").write_text("obs,action,profit\n1,0,5\n3,1,5\n2,1,5\n")
    status, _, err = rrl_command("train", *QUICK, "env.dataset=log.csv")
    assert status == 2 and "algo=cql needs rewards" in err and "unused columns are: profit" in err
    run = rrl.train([*QUICK, "env.dataset=log.csv", "env.columns.reward=profit"])
    assert result_of(run)["dataset"]["return_mean"] == 15
    assert rrl_command("resume", f"run={run}", "train.steps=6")[0] == 0


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("minari-door-human/D4RL/door/human-v2", [25, 6729, 802.81]),
        ("d3rlpy1-cartpole/cartpole_v1.1.0.h5", [1582, 99_866, 63.13]),
        ("csv-bonsai-noreward/cartpole_at_st.csv", [100, 5000, None]),
    ],
)
def test_the_real_files(name, figures, inspect):
    found = inspect(f"env.dataset={shared(name)}")
    assert [found[key] for key in ("episodes", "steps", "return_mean")] == pytest.approx(figures, abs=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the data"),
        (["env.dataset=log.csv", "out=log.csv"], "must end in .png"),
        (["env.dataset=log.csv", "env.columns.rewrd=x"], "Did you mean reward?"),
        (["env.dataset=log.csv", "env.columns.reward=acton"], "Did you mean action?"),
        (["env.dataset=log.csv", "env.observe=[obz]"], "Did you mean obs?"),
        (["env.dataset=log.csv", "env.ends=truncated"], "does not apply"),
        (["env=pendulum-mixed", "env.ends=truncated"], "for CSV, Parquet and NPZ"),
        (["env.dataset=log.csv", "train.steps=5"], "does not take train.steps"),
    ],
)
def test_a_mistake(arguments, message, rrl_command):
    Path("log.csv").write_text("obs,action,terminated\n1,0,0\n2,1,1\n")
    status, _, err = rrl_command("inspect", *arguments)
    assert status == 2 and message in err


def test_the_survey_is_printed_before_the_probe_trains(monkeypatch, capsys):
    printed = []
    monkeypatch.setattr(
        "rrl.commands.inspect.measure_memory", lambda *_: printed.append(capsys.readouterr().out) or ({}, None)
    )
    assert rrl.cli.main(["inspect", f"env.dataset={record('Pendulum-v1')}"]) == 0
    assert "state_shape" in printed[0] and "Ranges" in printed[0] and "Does memory help" in capsys.readouterr().out


def test_a_mean_counts_each_logged_observation_once(rrl_command):
    rows = [f"{row // 3},{9 * (row % 3 == 2)},{np.sin(row):.3f},{np.cos(row):.3f}" for row in range(60)]
    Path("log.csv").write_text("\n".join(["episode,obs,action,reward", *rows]))
    assert json.loads(rrl_command("inspect", "env.dataset=log.csv", "json=true")[1])["ranges"]["obs"]["mean"] == 3


@pytest.mark.parametrize(("stray_terminates", "mean"), [(False, 100), (True, 50.5)])
def test_stray_rows_between_episodes_do_not_count_in_the_mean_return(stray_terminates, mean, rrl_command):
    rng, is_stray = np.random.default_rng(0), np.arange(303) % 101 == 100
    frames = rng.normal(size=(304, 2))
    successors = np.where((is_stray | np.roll(is_stray, -1))[:, None], 7.0, frames[1:])
    columns = {"observations": frames[:-1], "next_observations": successors, "actions": rng.normal(size=(303, 1))}
    write_hdf5("log.hdf5", **columns, rewards=np.ones(303), terminals=is_stray & stray_terminates)
    report = json.loads(rrl_command("inspect", "env.dataset=log.hdf5", "json=true")[1])
    err = rrl_command("train", *QUICK, "algo=bc", "env.dataset=log.hdf5", "out=run")[2]
    assert report["return_mean"] == report["returns"]["mean"] == result_of("run")["dataset"]["return_mean"] == mean
    assert all(("3 of the 6 episodes" in text) != stray_terminates for text in (err, str(report["notes"])))
