"""Runs that are stopped, killed, broken and resumed."""

import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from tqdm import tqdm

import rrl
import toy_envs
from helpers import QUICK, assert_same_training, metrics_of, on_call, pendulum, record, result_of, sending
from processes import run_forked
from rrl.runs.folder import RunFolder
from rrl.training.loop import Loop
from rrl.training.sources import LoggedSource

SHORT = ["train.steps=20", "train.log_every=3", "train.checkpoint_every=5", "eval.every=10"]


def arguments(*overrides, env_id="toy_envs:Steady-v0"):
    if not Path("data.hdf5").exists():
        record(env_id, 3)
    return [*QUICK, f"env.id={env_id}", "env.dataset=data.hdf5", *SHORT, *overrides]


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
def test_200_updates_equal_100_and_a_resume_bit_for_bit(env_id, rrl_command):
    options = ["train.log_every=50", "eval.every=100", "train.checkpoint_every=1000", "algo.lagrange_threshold=1"]
    rrl.train(arguments(*options, "train.steps=200", "out=whole", env_id=env_id))
    rrl.train(arguments(*options, "train.steps=100", "out=halves", env_id=env_id))
    assert rrl_command("resume", "run=halves", "train.steps=200")[0] == 0
    assert_same_training("halves", "whole")
    assert metrics_of("halves") == metrics_of("whole")
    assert [row["step"] for row in metrics_of("whole")] == [50, 100, 150, 200]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("owner", "method", "call", "step"),
    [(LoggedSource, "sample", 7, 7), (toy_envs.Steady, "outcome", 3, 10), (toy_envs.Steady, "outcome", 25, 20)],
    ids=["in an update", "in an evaluation", "in the last evaluation"],
)
def test_a_signal_saves_and_the_run_goes_on_as_if_unbroken(number, owner, method, call, step, rrl_command, monkeypatch):
    rrl.train(arguments("out=whole"))
    handler = signal.getsignal(number)
    on_call(monkeypatch, owner, method, call, sending(number))
    status, _, err = rrl_command("train", *arguments("out=run"))
    assert status == 128 + number and "rrl resume run=" in err and signal.getsignal(number) == handler
    assert [result_of("run")[key] for key in ("status", "steps", "return_mean")] == ["interrupted", step, None]
    assert rrl_command("resume", "run=run")[0] == 0
    assert_same_training("run", "whole")
    assert metrics_of("run") == metrics_of("whole")


def test_kill_9_during_a_save_leaves_a_run_that_resumes(rrl_command):
    script = """
import os, signal, sys, torch, rrl
save = torch.save
def save_half(content, file):
    save(content, file)
    if content.get("progress", {}).get("step") == 15:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_half
rrl.train(sys.argv[1:])
"""
    Path("script.py").write_text(script)
    assert run_forked("script.py", *arguments("out=run")).returncode == -signal.SIGKILL
    assert (result_of("run")["status"], result_of("run")["steps"], metrics_of("run")[-1]["step"]) == ("running", 10, 15)
    rrl.load_policy("run")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 18, "td_l')
    assert rrl_command("resume", "run=run")[0] == 0
    assert_same_training("run", rrl.train(arguments("out=whole")))
    assert metrics_of("run") == metrics_of("whole")


def test_evaluation_does_not_disturb_training_but_the_seed_does():
    def weights(*overrides):
        return torch.load(rrl.train(arguments(*overrides)) / "policy.pt")["weights"]["head.0.weight"]

    assert torch.equal(weights("eval.every=1"), weights("eval.episodes=0"))
    assert not torch.equal(weights(), weights("seed=1"))


def test_a_run_leaves_its_callers_generator_and_threads_alone():
    given = pendulum("train.threads=2", "train.steps=1", "eval.episodes=0", "model=mlp")
    before = torch.get_rng_state()
    rrl.load_policy(rrl.train(given))
    assert torch.equal(torch.get_rng_state(), before) and torch.get_num_threads() == 1


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(rrl_command, monkeypatch):
    on_call(monkeypatch, LoggedSource, "sample", 14, lambda batch: replace(batch, rewards=batch.rewards * torch.nan))
    status, _, err = rrl_command("train", *arguments("out=run"))
    assert status == 1 and "diverged" in err and "update 10 is kept" in err
    result, checkpoint = result_of("run"), RunFolder("run").load_checkpoint()
    assert (result["status"], result["steps"], checkpoint["progress"]["step"]) == ("failed", 10, 10)
    assert all(tensor.isfinite().all() for tensor in checkpoint["learner"].values())
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


def test_a_simulator_that_breaks_fails_the_run_and_loses_no_training():
    with pytest.raises(RuntimeError, match="the simulator broke"):
        rrl.train(arguments("out=run", "env.kwargs.crash_at=5", "eval.every=7"))
    result = result_of("run")
    assert (result["status"], result["steps"], result["error"]) == ("failed", 7, "RuntimeError: the simulator broke")


def test_a_nan_from_the_simulator_is_named_and_reaches_no_file(rrl_command):
    status, _, err = rrl_command("train", *arguments("out=run", "env.kwargs.nan_at=4"))
    assert status == 2 and "NaN or infinity at step 4" in err
    assert "NaN," not in Path("run/result.json").read_text() and not Path("run/best.pt").exists()
    assert rrl_command("resume", "run=run", "eval.episodes=0")[0] == 0


def test_ctrl_c_that_also_ends_the_reader_of_the_output_still_saves(rrl_command, monkeypatch):
    def end_the_pipe(result):
        os.kill(os.getpid(), signal.SIGINT)
        raise BrokenPipeError

    on_call(monkeypatch, tqdm, "update", 7, end_the_pipe)
    assert rrl_command("train", *arguments("out=run"))[0] == 130
    assert (result_of("run")["status"], result_of("run")["steps"]) == ("interrupted", 7)


def test_best_holds_the_policy_of_the_best_evaluation(monkeypatch):
    returns = iter([1.0, 3.0, 2.0, 0.0])
    monkeypatch.setattr("rrl.evaluation.rollouts.outcomes", lambda *given: [(next(returns), 20, None)])
    run = rrl.train(arguments("eval.every=5", "train.steps=15"))
    assert result_of(run)["best"] == {"step": 10, "return_mean": 3.0} and result_of(run)["return_mean"] == 2.0
    then = rrl.train(arguments("eval.episodes=0", "train.steps=10"))
    assert_close(torch.load(run / "best.pt")["weights"], torch.load(then / "policy.pt")["weights"], rtol=0, atol=0)


def test_a_logged_figure_is_the_mean_since_the_row_before():
    each, pairs = (metrics_of(rrl.train(arguments("train.steps=4", f"train.log_every={n}"))) for n in (1, 2))
    assert pairs[1]["td_loss"] == pytest.approx((each[2]["td_loss"] + each[3]["td_loss"]) / 2)


def test_a_moved_run_with_moved_data_resumes_but_other_data_is_refused(rrl_command):
    shutil.move(rrl.train(arguments()), "moved")
    Path("data.hdf5").rename("original.hdf5")
    record("toy_envs:Steady-v0", 4)
    status, _, err = rrl_command("resume", "run=moved", "train.steps=25")
    assert status == 2 and "sha256 differs" in err and result_of("moved")["steps"] == 20
    assert rrl_command("resume", "run=moved", "train.steps=25", "env.dataset=original.hdf5")[0] == 0
    assert "over 3 episodes" in rrl_command("resume", "run=moved", "eval.episodes=3")[1]  # no updates are left
    assert [row["step"] for row in metrics_of("moved")] == [3, 6, 9, 10, 12, 15, 18, 20, 21, 24, 25]


def test_a_run_that_is_training_cannot_be_resumed(rrl_command):
    run = rrl.train(arguments())
    with RunFolder(run).locked():
        status, _, err = rrl_command("resume", f"run={run}", "train.steps=30")
    assert status == 2 and "still training" in err


def test_the_time_before_the_first_update_is_not_in_the_estimate(monkeypatch):
    now, rates = [1000.0], []
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(
        LoggedSource, "start", lambda *given: now.__setitem__(0, now[0] + 600)
    )  # as fitting a world does
    monkeypatch.setattr(LoggedSource, "before_update", lambda *given: now.__setitem__(0, now[0] + 1))

    def report(loop, original=Loop._report):
        shown = loop.bar.format_dict
        rates.append(shown["rate"] or shown["n"] / (shown["elapsed"] or 1))
        original(loop)

    monkeypatch.setattr(Loop, "_report", report)
    rrl.train(pendulum())
    assert rates[1:] == [1] * 4
