"""Against the real wandb client, offline, and TensorBoard's own reader."""

import json
import os
import shutil
import struct
from pathlib import Path
from unittest.mock import Mock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import rrl
from helpers import (
    assert_same_training,
    config_of,
    diverge_at_batch_size,
    jobs_of,
    metrics_of,
    pendulum,
    result_of,
    unused_url,
)
from processes import run_forked
from rrl.runs import trackers

BLOCK, HEADER = 32_768, 7


@pytest.fixture(autouse=True)
def no_lingering_service():
    yield
    wandb.teardown()


def records(run, kind):
    """From the client's files, which are LevelDB logs of protocol buffers."""
    found = []
    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb")):
        data, at, message = path.read_bytes(), HEADER, b""
        while at < len(data):
            if (left := BLOCK - at % BLOCK) < HEADER:
                at += left
                continue
            size, part = struct.unpack_from("<HB", data, at + 4)
            message, at = message + data[at + HEADER : at + HEADER + size], at + HEADER + size
            if part in (1, 4):  # whole, or the last piece
                found, message = [*found, Record.FromString(message)], b""
    return [getattr(record, kind) for record in found if record.WhichOneof("record_type") == kind]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run):
    rows = [values(record.item) for record in records(run, "history")]
    return [{"step": row["_step"]} | {key: it for key, it in row.items() if key[0] != "_"} for row in rows]


def test_wandb_has_one_run_for_each_job_with_its_config_metrics_and_summary(inline_jobs):
    sweep = rrl.train(["-m", *pendulum("logger=wandb", "logger.project=mine", "seed=0,1", "train.log_every=2")])
    ids = set()
    for job in jobs_of(sweep):
        (run,) = records(job, "run")
        config = values(run.config.update)
        assert (run.project, run.run_group, run.display_name) == ("mine", sweep.name, job.name)
        assert {key: config[key] for key in config_of(job)} == config_of(job)
        assert history(job) == metrics_of(job) and len(history(job)) == 2
        summary = values(item for record in records(job, "summary") for item in record.update)
        assert (summary["status"], summary["return_mean"]) == ("finished", result_of(job)["return_mean"])
        ids.add(run.run_id)
    assert len(ids) == 2


def test_a_resumed_run_is_the_same_wandb_run(rrl_command, monkeypatch):
    monkeypatch.setattr(wandb, "init", init := Mock(wraps=wandb.init))
    run = rrl.train(pendulum("logger=wandb"))
    assert rrl_command("resume", f"run={run}", "train.steps=8")[0] == 0
    assert [it.run_id for it in records(run, "run")] == [config_of(run)["logger"]["id"]] * 2
    assert [call.kwargs["resume"] for call in init.call_args_list] == ["allow"] * 2
    assert history(run) == metrics_of(run)


def test_a_crash_is_reported_to_wandb(rrl_command, monkeypatch):
    diverge_at_batch_size(monkeypatch, 3)
    assert rrl_command("train", *pendulum("logger=wandb", "train.batch_size=3", "out=run"))[0] == 1
    assert [it.exit_code for it in records("run", "exit")] == [1]


def test_with_no_login_and_no_stdin_wandb_records_offline(monkeypatch):
    """The client is told to be online here, so its server is a closed port of this machine."""
    Path("home").mkdir()
    for name in [name for name in os.environ if name.startswith(("WANDB", "NETRC"))]:
        monkeypatch.delenv(name)
    Path("script.py").write_text("import os, sys, rrl.cli; sys.stdin.close(); os.close(0); sys.exit(rrl.cli.main())")
    variables = {"HOME": str(Path("home").absolute()), "WANDB_BASE_URL": unused_url(), "WANDB_ERROR_REPORTING": "false"}
    done = run_forked("script.py", "train", *pendulum("logger=wandb", "out=run"), **variables)
    assert done.returncode == 0 and "wandb records offline" in done.stderr
    assert history("run") == metrics_of("run")


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_broken_tracker_costs_one_warning(method, rrl_command, monkeypatch):
    monkeypatch.setattr(trackers.TensorBoard, method, lambda *given: 1 / 0)
    status, _, err = rrl_command("train", *pendulum("logger=tensorboard", "train.log_every=1", "out=run"))
    assert status == 0 and err.count("tensorboard failed (division by zero)") == 1
    assert_same_training("run", rrl.train(pendulum()))


def test_tensorboard_reads_each_step_once_after_a_kill(rrl_command):
    run = rrl.train(pendulum("logger=tensorboard", "train.log_every=2"))
    shutil.copy(run / "checkpoint.pt", "early.pt")
    rrl_command("resume", f"run={run}", "train.steps=8")
    shutil.copy("early.pt", run / "checkpoint.pt")  # as if it had been killed before it saved
    rrl_command("resume", f"run={run}", "train.steps=10")
    reader = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("td_loss", "return_mean"):
        logged = {row["step"]: row[name] for row in metrics_of(run) if name in row}
        assert [event.step for event in reader.Scalars(name)] == list(logged)
        assert [event.value for event in reader.Scalars(name)] == pytest.approx(list(logged.values()))
