"""rrl and the example plug-in, installed into a new environment and used from another folder.

Installing needs the package index.
"""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from helpers import QUICK, ROOT, jobs_of, result_of, shared, write_sqlite
from logs import write_tank

pytestmark = pytest.mark.slow


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def programs(request, tmp_path_factory):
    """The `bin` folder of an environment with rrl and the example."""
    folder = tmp_path_factory.mktemp(request.param)
    package = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        package = next(folder.glob("*.whl"))
    venv.create(folder / "venv", with_pip=True)
    pip = folder / "venv" / "bin" / "pip"
    run(pip, "install", "--constraint", ROOT / "constraints.txt", package)
    run(pip, "install", "--constraint", ROOT / "constraints.txt", "rrl[onnx,sweeps]", ROOT / "examples" / "plugin")
    return pip.parent


def test_the_package_is_complete(programs):
    package = Path(run(programs / "python", "-c", "import rrl; print(rrl.__path__[0])").strip())
    assert package.is_relative_to(programs.parent) and (package / "py.typed").exists()
    listed = run(programs / "rrl", "--help")
    assert "halfcheetah-medium" in listed and "awr" in listed


def test_the_example_trains_resumes_sweeps_and_exports(programs):
    rrl = programs / "rrl"
    write_sqlite("Pendulum-v1", 2)
    options = [*QUICK, "algo=awr", "model=leaky", "env.id=Pendulum-v1", "env.dataset=log.sqlite"]
    run(rrl, "train", *options, "out=run")
    run(rrl, "resume", "run=run", "train.steps=6")
    assert result_of("run")["steps"] == 6
    run(rrl, "export", "run=run", "out=policy.onnx")
    assert Path("policy.onnx").exists()
    run(rrl, "train", "-m", *options, "seed=0,1", "hydra/launcher=joblib", "out=sweep")
    assert [result_of(job)["status"] for job in jobs_of(Path("sweep"))] == ["finished"] * 2
    run(rrl, "report", "runs=sweep")
    assert "2 of 2" in Path("sweep/report.html").read_text()


def test_cql_learns_from_an_experts_file(programs):
    data = shared("npz-sb-pendulum/expert_pendulum.npz")
    options = [f"env.dataset={data}", "env.id=Pendulum-v1", "env.observe=[0,1]", "eval.episodes=100", "out=run"]
    run(programs / "rrl", "train", "algo=cql", *options)
    assert result_of("run")["return_mean"] >= -200


def test_the_lowest_versions_that_are_allowed_train_and_export():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["onnx"]]
    lowest = [
        f"{it.name}=={bound.version}"
        for it in map(Requirement, listed)
        for bound in it.specifier
        if bound.operator == ">="
    ]
    venv.create("venv", with_pip=True)
    run("venv/bin/pip", "install", f"{ROOT}[onnx]", *lowest)
    run("venv/bin/rrl", "train", "env=pendulum-mixed", *QUICK, "out=run")
    run("venv/bin/rrl", "resume", "run=run", "train.steps=6")
    run("venv/bin/rrl", "export", "run=run", "guard=true")
    run("venv/bin/rrl", "train", f"env={write_tank()}", "algo=model_based", *QUICK, "world.steps=2", "train.steps=8")
    assert result_of("run")["steps"] == 6 and Path("run/policy.onnx").exists()
