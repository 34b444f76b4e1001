"""What a sweep decides. Its jobs run in the test's process; test_launchers.py has real ones."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import optuna
import pytest
import torch

import rrl
from helpers import (
    QUICK,
    assert_same_training,
    config_of,
    diverge_at_batch_size,
    jobs_of,
    on_call,
    pendulum,
    record,
    result_of,
    sending,
    slow,
)
from rrl.algos.cql import CQL
from rrl.commands.sweep import supervisor
from rrl.registry import choices
from rrl.runtime.device import device_for_slot

pytestmark = pytest.mark.usefixtures("inline_jobs")
SEARCH = ["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "algo.critic_lr=tag(log, interval(1e-4, 1e-2))"]


def statuses(sweep):
    return [result_of(job)["status"] for job in jobs_of(sweep)]


def test_each_job_is_the_run_that_its_values_give_alone(rrl_command):
    arguments = pendulum("model=glob([gru,ml*])", "model.head_sizes=[8],[4,4]", "out=sweep")
    arguments.insert(3, "-m")
    status, out, _ = rrl_command("train", *arguments)
    jobs = {(it["name"], len(it["head_sizes"])): job for job in jobs_of("sweep") for it in [config_of(job)["model"]]}
    assert status == 0 and sorted(jobs) == [("gru", 1), ("gru", 2), ("mlp", 1), ("mlp", 2)] and "1 of 1" in out
    assert_same_training(jobs["mlp", 2], rrl.train(pendulum("model=mlp", "model.head_sizes=[4,4]")))


@pytest.mark.slow
def test_eight_sweeps_in_one_second_share_no_folder_or_wandb_run(monkeypatch):
    monkeypatch.setattr("rrl.runs.folder.time.strftime", lambda *given: "one-second")
    monkeypatch.setattr("rrl.runs.trackers.BACKENDS", {"wandb": lambda *given: None})
    sweeps = [rrl.train(["-m", *pendulum("logger=wandb", "eval.episodes=0", "train.steps=1")]) for _ in range(8)]
    loggers = [config_of(job)["logger"] for sweep in sweeps for job in jobs_of(sweep)]
    assert len(set(sweeps)) == len({it["id"] for it in loggers}) == len({it["group"] for it in loggers}) == 8


@pytest.mark.parametrize(
    ("swept", "cause"),
    [
        ("algo.gamma=0.5,1.5,0.9", "algo.gamma must lie between 0 and 1"),
        ("model=gru,gur,mlp", "There is no model=gur"),
        ("env.dataset=data.hdf5,lost.hdf5,./data.hdf5", "lost.hdf5"),
        ("train.batch_size=2,3,5", "Training diverged"),
        ("env.kwargs.crash_at=50,5,60", "RuntimeError: the simulator broke"),
    ],
)
def test_the_second_of_three_jobs_fails_alone(swept, cause, rrl_command, inline_jobs, monkeypatch):
    diverge_at_batch_size(monkeypatch, 3)
    command = ["train", "-m", *QUICK, "env.id=toy_envs:Steady-v0", f"env.dataset={record('toy_envs:Steady-v0')}"]
    status, out, err = rrl_command(*command, swept, "out=sweep")
    assert status == 1 and cause in out and "1 of 3 jobs did not finish" in err
    assert sorted(statuses("sweep")) == ["failed", "finished", "finished"]
    (failed,) = (job for job in jobs_of("sweep") if result_of(job)["status"] == "failed")
    assert cause in result_of(failed)["error"]
    inline_jobs.clear()
    assert rrl_command(*command, swept, "out=sweep")[0] == 1 and set(inline_jobs) <= {failed.name}


def test_a_job_that_failed_before_training_starts_once_its_cause_is_gone(rrl_command):
    command = ["train", "-m", *pendulum("env.id=Pendulum-v1", "env.dataset=data.hdf5,later.hdf5", "out=sweep")]
    assert rrl_command(*command)[0] == 1
    status, _, err = rrl_command("resume", f"run={jobs_of('sweep')[1]}")
    assert status == 2 and "failed before training" in err
    shutil.copy("data.hdf5", "later.hdf5")
    assert rrl_command(*command)[0] == 0 and statuses("sweep") == ["finished"] * 2


def test_a_stopped_sweep_skips_what_is_finished_and_resumes_the_rest(rrl_command, monkeypatch, inline_jobs):
    command = ["train", "-m", *pendulum("seed=0,1", "out=sweep")]
    on_call(monkeypatch, CQL, "update", 6, sending(signal.SIGTERM))
    assert rrl_command(*command)[0] == 1
    assert [(result_of(job)["status"], result_of(job)["steps"]) for job in jobs_of("sweep")] == [
        ("finished", 4),
        ("interrupted", 2),
    ]
    assert rrl_command(*command, "train.threads=1")[0] == 0
    assert [name[:6] for name in inline_jobs] == ["seed-0", "seed-1", "seed-1"]
    assert_same_training(jobs_of("sweep")[1], rrl.train(pendulum("seed=1")))


def test_only_the_same_config_and_data_find_a_job_again(inline_jobs):
    first = rrl.train(["-m", *pendulum("out=sweep")])
    rrl.train(["-m", *pendulum("seed=0,1,1", "out=sweep")])
    assert len(inline_jobs) == 2
    rrl.train(["-m", *pendulum("algo.gamma=0.9", "out=sweep")])
    record("Pendulum-v1", 3)
    rrl.train(["-m", *pendulum("out=sweep")])
    assert len(set(inline_jobs)) == 4 and statuses(first) == ["finished"] * 4


def test_new_weights_to_start_from_make_a_new_job(inline_jobs):
    source = rrl.train(pendulum("out=source"))
    command = ["-m", *pendulum("train.init_from=source", "out=sweep")]
    rrl.train(command)
    rrl.train(command)
    assert len(inline_jobs) == 1
    shutil.rmtree(source)
    rrl.train(pendulum("out=source", "seed=1"))
    rrl.train(command)
    assert len(set(inline_jobs)) == 2


def test_a_users_sweep_file_needs_the_flag_only_if_it_has_lists(rrl_command):
    Path("mine/sweep").mkdir(parents=True)
    Path("mine/sweep/lists.yaml").write_text("# @package _global_\nhydra: {sweeper: {params: {seed: '0,1'}}}")
    Path("mine/sweep/plain.yaml").write_text("# @package _global_\nseed: 3")
    status, _, err = rrl_command("train", "--config-dir", "mine", *pendulum("sweep=lists"))
    assert status == 2 and "Add -m" in err
    assert config_of(rrl.train(["--config-dir", "mine", *pendulum("sweep=plain")]))["seed"] == 3


def test_odd_paths_are_swept_and_pasted_back(rrl_command):
    files = [record("Pendulum-v1", count, name).name for count, name in ((2, "é 1.hdf5"), (3, "b=2.hdf5"))]
    status, out, _ = rrl_command("train", "-m", *pendulum(f"env.dataset={','.join(files)}", "out=a b,c=é"))
    assert status == 0 and sorted(result_of(job)["dataset"]["episodes"] for job in jobs_of("a b,c=é")) == [2, 3]
    status, out, _ = rrl_command(*shlex.split(out.splitlines()[-1])[2:])
    assert status == 0 and all(name in out for name in files)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "seed=0,1", "algo.gama=1"], "Did you mean algo.gamma?"),
        (["-m", "seed=range(1000000000000)"], "at most 10,000 jobs"),
        (["-m", "seed=range(0)"], "no jobs"),
        (["-m", "algo.gamma=interval(0,1)"], "hydra/sweeper=optuna"),
        (["-m", "seed=0,1", "hydra/launcher=jobleb"], "jobleb"),
        (["-m", "seed=0,1", "logger=wandb", "logger.id=one"], "one wandb run"),
        (["-m", *SEARCH, "eval.episodes=0"], "a figure to maximise"),
        (["-m", *SEARCH, "eval.method=fqe", "algo.gamma=0.5,0.9"], "must fix algo.gamma"),
        (["-m", "seed=0,1", "env.dataset=lost.hdf5"], "lost.hdf5 does not exist"),
        (["-m", "algo.gamma=2,3", "model=gru,gur"], "must lie between 0 and 1"),
        (["-m", "train.threads=1,2"], "Give it one value"),
        (["-m", *SEARCH, "hydra.sweeper.direction=minimize"], "maximises"),
        (["-m", "seed=0,1", "hydra.launcher.n_jobs=2"], "hydra/launcher="),
        (["-m", "seed=0,1", "--cfg", "job"], "Leave out -m"),
        (["seed=0,1"], "rrl train -m"),
        (["hydra/launcher=joblib"], "Add -m"),
        (["sweep=memory"], "Add -m"),
    ],
)
def test_a_mistake_in_the_command_starts_no_job(arguments, message, rrl_command):
    status, _, err = rrl_command("train", *pendulum("out=sweep"), *arguments)
    assert status == 2 and message in err and not list(Path().glob("sweep/*/"))


@pytest.mark.parametrize("name", [slow(it) if it in ("d4rl", "minari", "popgym") else it for it in choices("sweep")])
def test_the_shipped_sweeps_plan_valid_jobs(name, monkeypatch, rrl_command):
    planned = []
    monkeypatch.setattr(
        "rrl.commands.sweep.run.launch", lambda config, jobs: planned.extend(jobs) or [None] * len(jobs)
    )
    status, _, err = rrl_command(
        "train", "-m", f"sweep={name}", "out=sweep", *["env=pendulum-mixed"] * (name == "search")
    )
    assert status == 1 and f"{len(planned)} of {len(planned)} jobs did not finish" in err
    assert len(planned) > 2 and not list(Path().glob("sweep/*/"))


def test_jobs_take_turns_on_the_gpus(monkeypatch):
    assert device_for_slot("cpu", 1) == "cpu"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    assert [device_for_slot("auto", slot) for slot in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert (device_for_slot("cuda", 1), device_for_slot("cuda:0", 1), device_for_slot("cpu", 1)) == (
        "cuda:1",
        "cuda:0",
        "cpu",
    )


def test_a_search_names_its_best_trial_and_goes_on_where_it_was(rrl_command, inline_jobs):
    command = ["train", "-m", *pendulum(*SEARCH, "hydra.sweeper.sampler.n_startup_trials=2")]
    assert rrl_command(*command, "hydra.sweeper.n_trials=3", "out=parts")[0] == 0
    status, out, _ = rrl_command(*command, "hydra.sweeper.n_trials=5", "out=parts")
    assert status == 0 and len(inline_jobs) == 5
    assert f"best  {max(jobs_of('parts'), key=lambda job: result_of(job)['return_mean']).absolute()}" in out
    rrl_command(*command, "hydra.sweeper.n_trials=5", "out=whole")
    assert inline_jobs[:5] == inline_jobs[5:]


def test_a_stored_study_resumes_its_cut_trial(rrl_command, monkeypatch):
    storage = f"sqlite:///{Path('study.db').absolute()}"
    command = ["train", "-m", *pendulum(*SEARCH, f"hydra.sweeper.storage={storage}", "hydra.sweeper.n_trials=2")]
    with monkeypatch.context() as patch:
        on_call(patch, supervisor, "run_process", 2, sending(signal.SIGTERM))
        assert rrl_command(*command, "out=sweep")[0] == 143
    assert rrl_command(*command, "out=sweep")[0] == 0
    study = optuna.load_study(study_name="rrl", storage=storage)
    values = {trial.params["algo.critic_lr"]: trial.value for trial in study.trials if trial.value is not None}
    assert values == {config_of(job)["algo"]["critic_lr"]: result_of(job)["return_mean"] for job in jobs_of("sweep")}
    assert len(values) == 3 and study.best_value == max(values.values())


@pytest.mark.slow
def test_a_search_with_no_simulator_maximises_the_fqe_value(rrl_command):
    logs = [*QUICK, f"env.dataset={record('toy_envs:Steady-v0', 12)}", "eval.method=fqe", "eval.updates=40"]
    status, out, err = rrl_command("train", "-m", *logs, *SEARCH, "hydra.sweeper.n_trials=2", "out=sweep")
    assert status == 0, err
    best = max(jobs_of("sweep"), key=lambda job: result_of(job)["fqe"]["value"])
    assert f"best  {best.absolute()}" in out and "FQE value" in out


def test_a_failed_trial_does_not_end_a_search(rrl_command):
    search = [*SEARCH[:2], "algo.gamma=interval(0.5,1.1)", "hydra.sweeper.n_trials=9", "train.steps=1"]
    assert rrl_command("train", "-m", *pendulum(*search, "out=sweep"))[0] == 1
    gammas = [config_of(job)["algo"]["gamma"] for job in jobs_of("sweep")]
    assert len(gammas) == 9 and statuses("sweep") == ["failed" if gamma > 1 else "finished" for gamma in gammas]


@pytest.mark.parametrize(("version", "jobs_run"), [(3, 1), (4, 2)])
def test_a_job_from_before_version_4_is_found_under_the_defaults_that_it_had(version, jobs_run, inline_jobs):
    earlier = "env: {light: true}\nalgo: {gamma: 0.99, num_repeat_actions: 10}"
    Path("old/env").mkdir(parents=True)
    Path("old/env/pendulum.yaml").write_text(f"# @package _global_\n{earlier}")
    command = ["-m", *pendulum("out=sweep")]
    (job,) = jobs_of(rrl.train([*command, "--config-dir", "old", "env=pendulum"]))
    (job / "result.json").write_text(json.dumps(result_of(job) | {"first_version": version}))
    rrl.train(command)
    assert len(inline_jobs) == jobs_run
