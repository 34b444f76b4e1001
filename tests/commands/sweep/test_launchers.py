"""Sweeps whose jobs are real processes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import submitit

import rrl
from helpers import QUICK, assert_same_training, jobs_of, pendulum, record, result_of, wait_for
from processes import start_forked

JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def gated():
    """A job waits in its second evaluation, after a checkpoint, for as long as the file `gate` exists."""
    steps = ["eval.episodes=1", "eval.every=2", "train.checkpoint_every=2"]
    return [*QUICK, *steps, "env.id=toy_envs:Gate-v0", f"env.dataset={record('toy_envs:Steady-v0')}"]


@contextmanager
def at_the_gate(arguments, jobs):
    Path("gate").touch()
    sweep = start_forked("-m", "rrl", "train", "-m", *arguments)
    try:
        wait_for(lambda: len(list(Path().glob("waiting/*"))) == jobs or not sweep.is_alive())
        assert sweep.is_alive()
        yield sweep
    finally:
        with suppress(ProcessLookupError):
            os.killpg(sweep.pid, signal.SIGKILL)
        sweep.join()
        Path("gate").unlink(missing_ok=True)


@pytest.mark.slow
def test_joblib_jobs_share_a_generated_set_and_run_async_simulators():
    options = [*QUICK, "env=tmaze", "env.kwargs.length=3", "eval.num_envs=2"]
    jobs = jobs_of(rrl.train(["-m", *options, *JOBLIB, "seed=0,1", "env.vectorization=async"]))
    assert len({result_of(job)["dataset"]["sha256"] for job in jobs}) == len(list(Path().rglob("main_data.*"))) == 1
    assert [result_of(job)["threads"] for job in jobs] == [1, 1]
    assert_same_training(jobs[1], rrl.train([*options, "seed=1"]))


def test_a_killed_sweep_is_run_again(rrl_command, inline_jobs):
    """Only the sweep that is killed has real processes."""
    options = gated()
    rrl.train(["-m", *options, "env.kwargs.shuts=choice(false)", "out=sweep"])
    inline_jobs.clear()
    arguments = [*options, "env.kwargs.shuts=false,true", "out=sweep"]
    with at_the_gate(arguments, 1):
        pass
    done, cut = jobs_of("sweep")
    assert [(result_of(job)["status"], result_of(job)["steps"]) for job in (done, cut)] == [
        ("finished", 4),
        ("running", 2),
    ]
    assert rrl_command("train", "-m", *arguments)[0] == 0 and inline_jobs == [cut.name]
    assert_same_training(cut, done)


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_jobs_save_and_end_with_their_sweep(number, workers):
    """Ctrl-C reaches the whole group, and the kill only the sweep's own process."""
    options = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={workers}", "+hydra.job.env_set.MARK=7", "out=sweep"]
    with at_the_gate([*gated(), *options, "seed=0,1,2", "train.steps=100000"], workers) as sweep:
        others = psutil.Process(sweep.pid).children(recursive=True)
        assert sum(process.environ().get("MARK") == "7" for process in others if not process.children()) == workers
        (os.killpg if number == signal.SIGINT else os.kill)(sweep.pid, number)
        Path("gate").unlink()
        sweep.join(120)
        assert sweep.exitcode == (130 if number == signal.SIGINT else -9)
        wait_for(lambda: not any(map(_lives, others)))
    assert [result_of(job)["status"] for job in jobs_of("sweep")] == ["interrupted"] * workers


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_submitit_runs_the_jobs_and_a_killed_one_fails_alone(rrl_command):
    Path("broken").write_text("kill")
    options = [*QUICK, f"env.dataset={record('toy_envs:Steady-v0')}", "eval.episodes=8", "eval.num_envs=1"]
    swept = "env.id=toy_envs:Fragile-v0,toy_envs:Steady-v0"
    status, out, _ = rrl_command("train", "-m", *options, swept, "hydra/launcher=submitit_local", "out=sweep")
    killed, spared = map(result_of, jobs_of("sweep"))
    assert status == 1 and "killed by signal 9" in out and killed["status"] == "failed"
    assert (spared["status"], spared["return_mean"]) == ("finished", 100)


def test_slurm_gets_the_launchers_keys_and_a_lost_job_fails_alone(rrl_command, monkeypatch, inline_jobs):
    """submitit writes its real batch script. Only `sbatch` and the wait for each job are stood in for."""
    Path("bin").mkdir()
    for name, script in {"sbatch": 'cp "$1" script.sh; echo "Submitted batch job 7"', "srun": ""}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")

    def results(job):
        if job.job_id == "7_0":
            raise RuntimeError("its node was lost")
        submission = job.submission()
        requeued = submission.function.checkpoint(*submission.args)  # as after a pre-emption
        return [requeued.function(*requeued.args)]

    monkeypatch.setattr(submitit.Job, "results", results)
    keys = [f"hydra.launcher.{it}" for it in ("partition=long", "mem_gb=3", "array_parallelism=1", "timeout_min=9")]
    status, out, _ = rrl_command("train", "-m", *pendulum("seed=0,1", "out=s"), "hydra/launcher=submitit_slurm", *keys)
    assert status == 1 and "its node was lost" in out
    assert [result_of(job)["status"] for job in jobs_of("s")] == ["failed", "finished"]
    options = {"--partition=long", "--mem=3GB", "--array=0-1%1", "--time=9", "--job-name=rrl"}
    assert options <= set(Path("script.sh").read_text().split())


def test_any_other_hydra_launcher_places_the_jobs(monkeypatch, inline_jobs):
    """Hydra's own basic launcher stands in for one that rrl does not know."""
    monkeypatch.setattr("rrl.commands.sweep.launchers.SERIAL", "another name")
    jobs = jobs_of(rrl.train(["-m", *pendulum("seed=0,1")]))
    assert inline_jobs == [job.name for job in jobs] and [result_of(job)["status"] for job in jobs] == ["finished"] * 2


def test_the_jobs_server_leaves_cuda_alone_since_that_would_not_survive_its_forks():
    spies = "; ".join(f"torch.cuda.{it} = lambda: os._exit(3)" for it in ("is_available", "device_count", "init"))
    script = f"import os, torch; {spies}; from rrl.commands.sweep.job import serve; serve(1)"
    assert subprocess.run([sys.executable, "-c", script], stdin=subprocess.DEVNULL, timeout=120).returncode == 0
