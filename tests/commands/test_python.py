"""`rrl.train`, `rrl.evaluate`, `rrl.inspect` and `rrl.export`, as a notebook calls them."""

import json
import pkgutil
import runpy
import shutil
from pathlib import Path

import gymnasium as gym
import hydra
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import rrl
from helpers import QUICK, ROOT, SEED, as_rows, assert_same_training, config_of, jobs_of, pendulum, play, result_of

SETTINGS = {"model.hidden_size": 8, "model.head_sizes": (16, 16), "train": {"batch_size": 4, "steps": np.int64(4)}}
SETTINGS |= {"device": "cpu", "eval.episodes": 2, "env": {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 20}}}


@pytest.fixture(scope="module")
def arrays():
    """The rows that `pendulum()` writes to its file."""
    return as_rows(play(gym.make("Pendulum-v1"), 2))


def frame_of(arrays):
    observations = pd.DataFrame(arrays["observations"]).add_prefix("obs_")
    others = {name: arrays[name] for name in ("rewards", "terminals", "timeouts")}
    return observations.assign(action=arrays["actions"][:, 0], note="text", **others)


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        lambda arrays: {name: torch.as_tensor(array) for name, array in arrays.items()},
        lambda arrays: {name: array.tolist() for name, array in arrays.items()},
        frame_of,
        lambda arrays: pa.table(frame_of(arrays)),
        lambda arrays: pd.DataFrame({name: list(array) for name, array in arrays.items()}, index=range(400, 0, -1)),
    ],
    ids=["arrays", "tensors", "lists", "pandas", "arrow", "vectors in cells"],
)
def test_data_in_memory_trains_as_its_file_does(convert, arrays):
    assert_same_training(rrl.train(SETTINGS, data=convert(arrays)), rrl.train(pendulum()))


def test_a_run_on_arrays_resumes_and_is_evaluated_after_it_has_moved(arrays, rrl_command):
    shutil.move(rrl.train(SETTINGS | {"out": Path("a b,c")}, data=arrays), "moved")
    assert rrl_command("resume", "run=moved", "train.steps=6")[0] == 0
    assert_same_training("moved", rrl.train(pendulum("train.steps=6")))
    assert rrl.evaluate("moved", {"eval.method": "fqe", "eval.updates": 40})["episodes"] == 2


@pytest.mark.slow
def test_a_sweep_on_arrays_finds_its_jobs_again_unless_the_data_differs(arrays, inline_jobs, rrl_command):
    command = ["-m", *QUICK, "seed=0,1", "out=sweep"]
    for data in (arrays, arrays, arrays | {"rewards": -arrays["rewards"]}):
        sweep = rrl.train(command, data=data)
    assert len(inline_jobs) == len(jobs_of(sweep)) == 4
    shutil.move(sweep, "moved")
    assert rrl_command("resume", f"run={jobs_of('moved')[0]}", "train.steps=5")[0] == 0
    assert len(jobs_of(rrl.train([*command, "out=moved"], data=arrays))) == len(inline_jobs) == 4


def test_text_in_a_dict_stays_text_and_labels_come_back():
    frame = pd.DataFrame({"Level (m), raw": np.arange(9.0), "valve": pd.Categorical(["open", "shut", "open"] * 3)})
    columns = {"observation": ["Level (m), raw"], "action": "valve"}
    run = rrl.train({"algo": {"name": "bc"}, "env.columns": columns, "train.steps": 1, "logger": "local"}, data=frame)
    policy = rrl.load_policy(run)
    assert columns.items() <= config_of(run)["env"]["columns"].items()
    assert policy.act([1.0], policy.initial_carry())[0] in ("open", "shut")


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ("env=pendulum-mixed", None, "as a dict"),
        (pd.DataFrame(), None, "go in data="),
        ({"observations": np.zeros((3, 2))}, None, "go in data="),
        ({}, {"obs": np.ma.masked_equal([1, -9], -9), "action": [0, 1]}, "obs has masked entries"),
        ({"seed": object()}, None, "must be a number, text"),
        ({"algo.gama": 1}, {}, "Did you mean algo.gamma"),
        ({"env.dataset": "a.csv"}, {}, "Give one of them"),
        ({}, "a.csv", "A path goes in env.dataset"),
        ({}, np.zeros((3, 2)), "dict of arrays or a data frame"),
        ({}, {"obs": [[1], [1, 2]], "action": [0, 1]}, "rows of obs differ in shape"),
        ({}, {"obs": {"a": [1, 2]}, "action": [0, 1]}, "no None or dict"),
        ({}, {"obs": [1, 2, 3, 4], "action": [0, 1]}, "one row a step"),
        ({}, {"x": [1, 2], "file": [0, 1], "action": [0, 1]}, "^data has no column with a name like observation"),
        ({}, pd.DataFrame({"obs": [1, "a"], "action": [0, 1]}), "cannot be read as a table"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(settings, data, message):
    with pytest.raises(ValueError, match=message):
        rrl.train(settings, data=data)
    assert not list(Path().iterdir())


def test_data_never_goes_into_a_folder_that_holds_a_run(arrays):
    before = set((run := rrl.train(pendulum())).iterdir())
    with pytest.raises(ValueError, match="already holds a run"):
        rrl.train(SETTINGS | {"out": run}, data=arrays)
    assert set(run.iterdir()) == before


def test_evaluate_and_inspect_return_what_the_commands_print(arrays, rrl_command, monkeypatch):
    monkeypatch.setattr("rrl.commands.inspect.measure_memory", lambda *given: ({}, None))
    monkeypatch.setattr("rrl.commands.inspect.draw_data", lambda *given: None)
    run = rrl.train(pendulum())
    assert rrl.evaluate(run) == json.loads(rrl_command("eval", f"run={run}", "json=true")[1])
    assert rrl.evaluate(run)["return_mean"] == result_of(run)["return_mean"]
    assert rrl.evaluate(run / "best.pt", {"eval.episodes": 3}) == rrl.evaluate(str(run), ["eval.episodes=3"])
    printed = json.loads(rrl_command("inspect", "env.dataset=data.hdf5", "json=true")[1])
    assert rrl.inspect({"env.dataset": "data.hdf5"}) == printed
    found = rrl.inspect({"env.observe": ["obs_0"]}, data=frame_of(arrays))
    assert (found["dataset"], found["state_shape"], found["returns"]) == ("data", [1], printed["returns"])


def test_no_module_hides_a_public_function():
    assert not {module.name for module in pkgutil.iter_modules(rrl.__path__)} & set(rrl.__all__)
    assert all(callable(getattr(rrl, name)) for name in rrl.__all__)


def test_a_hydra_application_can_call_rrl_and_keeps_its_own_config():
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        rrl.train(["--config-dir", "conf", *pendulum()])
        assert hydra.compose("mine") == {"answer": 42} and str(hydra.version.getbase()) == "1.3"
    assert not GlobalHydra.instance().is_initialized()


@pytest.mark.slow
@pytest.mark.learning
def test_the_example_script_goes_from_arrays_to_a_better_onnx_policy():
    logged, learned = runpy.run_path(str(ROOT / "examples" / "arrays_to_onnx.py"))["main"](Path("cart"), SEED)
    assert logged < -0.7 and learned > -0.35 and Path("cart/policy.onnx").exists()
