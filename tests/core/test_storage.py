"""Damaged files, failed writes, and other people's run folders."""

import io
import itertools
import json
import re
import resource
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import rrl
from helpers import QUICK, ROOT, config_of, pendulum, result_of, slow
from processes import run_forked
from rrl.core import UserError
from rrl.runs import RunFolder
from worlds import TASK, lagged_log

pytestmark = pytest.mark.usefixtures("no_world_pictures")
STORED = ROOT / "tests" / "stored"
OPENERS = {
    "v3-bc/policy.pt": lambda path: rrl.load_policy(path).network().state_dict(),
    "v3-bc/checkpoint.pt": lambda path: RunFolder(path.parent).load_checkpoint(),
    "v4-task/policy.pt": lambda path: rrl.load_policy(path).network().state_dict(),
    "v1-world/world.pt": lambda path: (
        (world := rrl.load_world(path)).model.state_dict(),
        vars(world.log),
        world.report,
    ),
}
DAMAGES = {
    "flipped": lambda data, at, rng: data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :],
    "zeroed": lambda data, at, rng: (data[:at] + bytes(size := 1 << int(rng.integers(13))) + data[at + size :])[
        : len(data)
    ],
    "truncated": lambda data, at, rng: data[:at],
}


def flat(content):
    if isinstance(content, dict | list | tuple):
        return [it for part in (content.items() if isinstance(content, dict) else content) for it in flat(part)]
    return [(content.shape, content.numpy().tobytes()) if isinstance(content, torch.Tensor) else content]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", OPENERS)
def test_a_damaged_file_is_refused_in_one_line_or_opens_as_the_whole_one(name, damage):
    data, whole, rng = (STORED / name).read_bytes(), flat(OPENERS[name](STORED / name)), np.random.default_rng(0)
    path, refused, directory = Path(Path(name).name), 0, zipfile.ZipFile(STORED / name).start_dir
    for at in [*rng.integers(len(data), size=140), *rng.integers(directory, len(data), size=60)]:
        path.write_bytes(DAMAGES[damage](data, at, rng))
        try:
            assert flat(OPENERS[name](path)) == whole, at
        except UserError as error:
            assert "\n" not in str(error) and path.name in str(error)
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("change", [{"hidden_size": 10**6}, {"num_layers": 10**6}, {"head_sizes": [10**6] * 2}])
def test_a_policy_that_declares_more_than_it_holds_is_refused_before_it_is_built(change):
    stored = torch.load(STORED / "v3-bc/policy.pt")
    torch.save(stored | {"model": stored["model"] | change}, "policy.pt")
    with pytest.raises(UserError, match="damaged") as refusal:
        rrl.load_policy("policy.pt")
    assert "larger than its weights" in str(refusal.value.__cause__)


def test_a_compressed_archive_is_refused_unread():
    with zipfile.ZipFile("policy.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("policy/data/0", bytes(1 << 20))
    with pytest.raises(UserError, match="damaged") as refusal:
        rrl.load_policy("policy.pt")
    assert "size" in str(refusal.value.__cause__)


def test_a_truncated_data_set_that_rrl_wrote_is_refused_in_one_line(rrl_command):
    run = rrl.train(TASK | {"algo": "bc", "train.steps": 1}, data=lagged_log(2))
    rrl_command("collect", f"run={run}", "env.id=toy_envs:Lagged-v0", "dataset=me/lagged-v0", "episodes=2")
    for file in (next(run.glob("data-*")), *Path("minari/me/lagged-v0/data").iterdir()):
        data = file.read_bytes()
        for share in (0, 0.3, 0.99):
            file.write_bytes(data[: int(share * len(data))])
            status, _, err = rrl_command("train", f"env.dataset={file}")
            assert status == 2 and len(err.splitlines()) == 1, err
        file.write_bytes(data)


def test_no_write_follows_a_link(rrl_command):
    run, victim = rrl.train(pendulum()), Path("victim").absolute()
    victim.write_text("my own")
    for name in (".report.csv.partial", ".result.json.partial", ".checkpoint.pt.partial"):
        (run / name).symlink_to(victim)
    assert rrl_command("report", f"runs={run}")[0] == rrl_command("resume", f"run={run}", "train.steps=5")[0] == 0
    assert victim.read_text() == "my own" and not list(run.glob(".*.partial"))


def commands():
    np.savez("log.npz", **lagged_log(4))
    task = ["env.dataset=log.npz", *(f"{key}={value}" for key, value in TASK.items())]
    rrl.train([*task, *QUICK, "algo=bc", "env.id=toy_envs:Lagged-v0", "out=run"])
    return {
        "train": ["train", *task, *QUICK, "algo=bc", "train.checkpoint_every=2", "train.log_every=3", "out=out"],
        "fit": ["fit", *task, "world.steps=1", "out=out"],
        "collect": ["collect", "run=run", "dataset=me/out-v0", "episodes=2"],
        "compare": ["compare", "runs=run", "world.steps=1", "out=out"],
        "report": ["report", "runs=run", "out=out"],
        "export": ["export", "run=run", "out=out/policy.onnx"],
    }


@pytest.mark.parametrize("name", ["train", "fit", "collect", slow("compare"), "report", slow("export")])
def test_each_write_may_fail_and_the_work_then_goes_on(name, rrl_command, monkeypatch):
    """The disk fills up as a file is opened for writing, and stays full. No file can then grow."""
    monkeypatch.setattr("rrl.evaluation.compare.judge.CLONE_UPDATES", 1)
    monkeypatch.setattr("rrl.commands.report.decision._draw", lambda stretch: "")
    command, real_open, limits = commands()[name], io.open, resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling(file, mode="r", *others, **options):
        is_ours = not isinstance(file, int) and Path(file).absolute().is_relative_to(Path.cwd())
        if set(mode) & set("wxa") and is_ours and next(writes) == failing:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        return real_open(file, mode, *others, **options)

    for failing in itertools.count():
        writes = itertools.count()
        for folder in ("out", "minari"):
            shutil.rmtree(folder, ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(io, "open", filling)
            patch.setattr("builtins.open", filling)
            try:
                status, _, err = rrl_command(*command)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        if next(writes) <= failing:
            break
        assert status == 2 and re.search(r"error: \S+ cannot be written to the disk at /.*\n\Z", err), err
        for file in Path().rglob("*.pt"):
            torch.load(file)
        status, _, err = rrl_command(*command)
        if "rrl resume" in err and status:
            status, _, err = rrl_command("resume", "run=out")
        assert status == 0 and (name != "train" or result_of("out")["status"] == "finished"), err
    assert status == 0 and failing >= {"train": 10, "export": 1}.get(name, 2)


@pytest.mark.parametrize("kilobytes", [60, 400])
def test_a_disk_that_fills_up_inside_a_data_set_gives_one_line(kilobytes):
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({kilobytes} << 10,) * 2)"
    Path("full.py").write_text(f"import resource, sys, rrl.cli; {limit}; sys.exit(rrl.cli.main())")
    done = run_forked("full.py", "train", "env=pendulum-mixed")
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and "disk" in done.stderr


@pytest.mark.parametrize("kept", [[], ["checkpoint.pt"], ["checkpoint.pt", "policy.pt"]])
def test_a_run_that_was_killed_during_its_first_save_goes_on(kept, rrl_command):
    run = rrl.train(pendulum("out=run"))
    for file in set(run.iterdir()) - {run / name for name in ("config.yaml", *kept)}:
        file.unlink()
    if kept:  # also as an earlier release left it
        assert rrl_command("resume", "run=run")[0] == 0
    else:
        (run / ".starting").touch()
        assert "Run its train command again" in rrl_command("resume", "run=run")[2]
        assert rrl_command("train", *pendulum("out=run"))[0] == 0
    assert result_of(run)["status"] == "finished" and not (run / ".starting").exists()


def test_a_stored_config_is_plain_bounded_data(rrl_command, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    config = rrl.train(pendulum("out=run")) / "config.yaml"
    texts = ["${oc.env:SECRET}", "\\${oc.env:SECRET}", "\\\\${oc.env:SECRET}"]
    settings = config_of("run")
    settings["env"]["observe_sets"] = {"texts": texts}
    config.write_text(yaml.safe_dump(settings))
    assert rrl_command("resume", "run=run", "train.steps=5")[0] == 0
    assert config_of("run")["env"]["observe_sets"] == {"texts": texts}
    aliases = "".join(f"a{at}: &a{at} [{', '.join([f'*a{at - 1}' if at else '0'] * 9)}]\n" for at in range(12))
    for content in (aliases, "[" * 100_000):
        config.write_text(content)
        assert "unreadable" in rrl_command("report", "runs=run")[1] and rrl_command("eval", "run=run")[0] == 2


@pytest.mark.parametrize(
    ("command", "imports"),
    [
        ("eval run=run", True),
        ("resume run=run", True),
        ("collect run=run dataset=me/set-v0 episodes=1", True),
        ("train train.init_from=run train.steps=1 online.enabled=false eval.episodes=1", True),
        ("eval run=run eval.method=fqe eval.updates=40", False),
    ],
)
def test_a_runs_module_is_imported_only_if_needed_and_after_a_note(command, imports, rrl_command, monkeypatch):
    config = rrl.train(pendulum("out=run")) / "config.yaml"
    config.write_text(config.read_text().replace("id: Pendulum-v1", "id: theirs:Pendulum-v1"))
    Path("theirs.py").write_text("import sys; print('their code ran', file=sys.stderr)")
    monkeypatch.syspath_prepend(Path.cwd())
    status, _, err = rrl_command(*command.split())
    sys.modules.pop("theirs", None)
    assert status == 0 and ("their code ran" in err) == imports
    assert not imports or err.index("Importing the module 'theirs'") < err.index("their code ran")


def test_text_files_that_do_not_fit_the_run_are_named(rrl_command):
    run = rrl.train(pendulum("out=run"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("hidden_size: 8", "hidden_size: 9"))
    for command in (["resume", "run=run"], ["train", "train.init_from=run", "train.steps=1"]):
        status, _, err = rrl_command(*command)
        assert status == 2 and "config.yaml" in err and "does not fit" in err
    (run / "result.json").write_text(json.dumps(result_of(run) | {"dataset": 3}))
    assert "result.json is damaged" in rrl_command("eval", "run=run")[2]


def test_a_video_that_does_not_fit_on_the_disk_is_not_kept():
    rrl.train(pendulum("out=run"))
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    Path("full.py").write_text(f"import resource, sys, rrl.cli; {limit}; sys.exit(rrl.cli.main())")
    done = run_forked("full.py", "eval", "run=run", "video=play.mp4")
    assert done.returncode == 2 and "disk" in done.stderr and not Path("play.mp4").exists()
