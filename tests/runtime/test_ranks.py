"""Two real ranks on gloo, which run `on_two_ranks.py`."""

import socket
from pathlib import Path

import torch
from torch.testing import assert_close

from helpers import assert_same_training, metrics_of, result_of
from on_two_ranks import CASES, gradient_after_update
from processes import run_forked


def test_two_ranks_are_one_run(fixed_noise):
    """One test, as starting the ranks takes most of its time."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    script = Path(__file__).parents[1] / "on_two_ranks.py"
    done = run_forked("-m", "torch.distributed.run", "--nproc-per-node=2", *address, script, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))

    assert_close(first["gradients"], second["gradients"], rtol=0, atol=0)
    assert_close(first["gradients"], [gradient_after_update(*case) for case in CASES], rtol=1e-4, atol=1e-6)
    assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert first["statuses"] == second["statuses"] == [0, 143, 0, 0, 0, 0, 2]
    assert first["written"] and not second["written"]

    assert_same_training("stopped", "whole")
    assert_same_training("online-longer", "online-whole")
    assert result_of("whole")["ranks"] == 2 and [row["step"] for row in metrics_of("stopped")] == [2, 4, 6]
    assert "have different settings" in done.stderr


def test_torchrun_takes_no_sweep(rrl_command, monkeypatch):
    for name, value in (("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")):
        monkeypatch.setenv(name, value)
    status, _, err = rrl_command("train", "-m", "seed=0,1")
    assert status == 2 and "takes no -m" in err
