import os
from pathlib import Path

import pytest
import torch

from helpers import unused_url
from rrl.cli import main

# Set before the hub's client is imported: no test may leave this machine.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, caches and seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("RRL_D4RL_URL", unused_url())
    monkeypatch.delenv("MINARI_REMOTE", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def curves_on_request(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("rrl.runtime.loop.draw_curves", lambda *arguments: None)


@pytest.fixture
def rrl_command(capsys):
    """Runs the command in this process and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def fixed_noise(monkeypatch):
    """Makes a draw depend only on its candidate and action axes, so that batches of any size can be compared."""

    def pattern(like):
        *_, count, size = like.shape
        return torch.arange(1, count * size + 1, dtype=like.dtype).reshape(count, size).expand(like.shape)

    monkeypatch.setattr(torch, "randn_like", lambda like: (1.7 * pattern(like)).sin())
    monkeypatch.setattr(torch, "rand_like", lambda like: (0.37 * pattern(like)) % 1)
