"""Installed for real, rrl trains from another folder. Building needs the package index, for hatchling."""

from pathlib import Path

import pytest

from helpers import QUICK, ROOT, python, result_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source):
    if source == "wheel":
        built = python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        assert built.returncode == 0, built.stderr
    package = next(Path("dist").iterdir()) if source == "wheel" else f"git+{ROOT.as_uri()}"
    site = Path("site").absolute()
    installed = python("-m", "pip", "install", "--no-deps", "--target", site, package)
    assert installed.returncode == 0, installed.stderr

    where = python("-c", "from rrl.registry import CONFIG_DIR; print(CONFIG_DIR)", PYTHONPATH=str(site))
    assert Path(where.stdout.strip()) == site / "rrl" / "configs"
    done = python(site / "bin" / "rrl", "train", "env=cartpole-mixed", "out=run", *QUICK, PYTHONPATH=str(site))
    assert done.returncode == 0, done.stderr
    assert result_of("run")["status"] == "finished"
