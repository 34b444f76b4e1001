import gc
import os
from pathlib import Path

import pytest
import torch

from helpers import fix_noise, unused_url
from rrl.cli import main

# Set before the hub's client is imported: no test may leave this machine.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
torch.set_num_threads(1)


def pytest_collection_finish():
    """The imported libraries hold a million objects, which the garbage collector would otherwise scan many times."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, caches and seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-own"))
    monkeypatch.setenv("RRL_D4RL_URL", unused_url())
    monkeypatch.delenv("MINARI_REMOTE", raising=False)
    monkeypatch.setenv("COLUMNS", "120")  # and not the width of the terminal that pytest runs in
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def curves_on_request(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("rrl.training.loop.draw_curves", lambda *arguments: None)


@pytest.fixture
def rrl_command(capsys):
    """Runs the command in this process and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def inline_jobs(monkeypatch):
    """A sweep's jobs run in this process, which saves each the import of torch. Lists those that were started."""
    started = []

    def run(job):
        from rrl.commands.sweep.job import run_in_this_process  # after the variables above are set

        started.append(Path(job.folder).name)
        return run_in_this_process(job)

    monkeypatch.setattr("rrl.commands.sweep.supervisor.run_process", run)
    return started


@pytest.fixture
def fixed_noise(monkeypatch):
    fix_noise(monkeypatch)


@pytest.fixture
def no_world_pictures(monkeypatch):
    monkeypatch.setattr("rrl.training.world_fit.draw_fit", lambda *arguments: None)
