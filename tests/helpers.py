"""Small data, learners and runs for the tests."""

import functools
import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
import warnings
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
import yaml
from minari.data_collector import EpisodeBuffer
from torch.testing import assert_close

from rrl.algos.common.learner import make_learner
from rrl.config.arguments import parse
from rrl.config.check import check
from rrl.config.compose import Composer
from rrl.config.resolve import resolve
from rrl.data.actions import ContinuousActions, DiscreteActions, MultiDiscreteActions
from rrl.data.episodes import Episodes
from rrl.data.replay.logged import ReplayBuffer
from rrl.data.scales import measure_scales
from rrl.data.spec import Batch, Spec
from rrl.registry import MEMORIES
from rrl.runs.folder import RunFolder
from rrl.training.sources import LoggedSource
from rrl.training.task import Task

ROOT = Path(__file__).resolve().parent.parent
SEED = int(os.environ.get("RRL_TEST_SEED", 0))  # of the tests marked `learning`; see `make test-seeds`
MODELS = ["lstm", "gru", "mingru", "transformer", "mlp"]
CPU = torch.device("cpu")
CONTINUOUS = Spec((3,), None, ContinuousActions((2,), (-1.0, -1.0), (1.0, 1.0)))
DISCRETE = Spec((3,), None, DiscreteActions((0, 1, 2, 3)))
BRANCHED = Spec((3,), None, MultiDiscreteActions((3,), (0, 0, 0), (7, 8, 5)))
SPECS = [pytest.param(CONTINUOUS, id="continuous"), pytest.param(DISCRETE, id="discrete")]
SMALL = ["model.hidden_size=8", "model.head_sizes=[16,16]", "train.batch_size=4", "device=cpu"]
QUICK = [*SMALL, "train.steps=4", "eval.episodes=2"]


def shared(name):
    """A real data file, where the folder of them lies beside the clone."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the clone")
    return path


def unused_url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


def random_episodes(spec, lengths=(5, 12, 1, 9), seed=0, terminate=True):
    """With `terminate`, every other episode terminates."""
    rng, lengths = np.random.default_rng(seed), np.array(lengths)
    steps, size = lengths.sum(), spec.actions.size
    terminated = np.zeros(steps, dtype=bool)
    terminated[np.cumsum(lengths)[::2] - 1] = terminate
    observations = rng.normal(3, 2, (steps + len(lengths), *spec.observation_shape)).astype(np.float32)
    if isinstance(spec.actions, MultiDiscreteActions):
        actions = rng.integers(spec.actions.counts, size=(steps, len(spec.actions.counts)))
    else:
        actions = rng.integers(size, size=steps) if spec.discrete else rng.uniform(-1, 1, (steps, size))
    return Episodes(
        observations=observations,
        actions=actions,
        rewards=rng.normal(1, 2, steps),
        terminated=terminated,
        lengths=lengths,
        complete=np.ones(len(lengths), dtype=bool),
    )


@functools.cache
def _checked(overrides):
    return check(Composer().compose(parse([*SMALL, *overrides])))


def config_for(spec, *overrides, longest=12):
    """The resolved config of an offline run."""
    config = _checked(("online.enabled=false", *overrides))
    return resolve(config, replace(Task(spec, CPU).info(), longest_logged=longest))


def build(spec, *overrides, episodes=None, device=CPU):
    """A small learner, and a replay with slices of 4 steps after 3 of burn-in."""
    episodes = episodes or random_episodes(spec)
    config = config_for(spec, "train.seq_len=4", "train.burn_in=3", *overrides, longest=int(episodes.lengths.max()))
    torch.manual_seed(SEED)
    learner = make_learner(spec, measure_scales(episodes, spec), config.model, config.algo, device)
    return learner, ReplayBuffer(episodes, spec, config.train.slice_steps, config.train.burn_in, device)


def everything(replay):
    return replay.slices(torch.arange(replay.num_windows))


def each_tensor(batch, change):
    return Batch.combine(change, batch)


def in_float64(spec, *options, every=3):
    """A learner whose target network, if any, differs from its critic, and one in `every` of its slices."""
    learner, replay = build(spec, *options)
    for weight in learner.target.parameters() if hasattr(learner, "target") else ():
        weight.add_(0.1 * torch.randn(weight.shape))
    batch = each_tensor(everything(replay), lambda t: t[::every].double() if t.is_floating_point() else t[::every])
    assert batch.terminated[batch.mask].any()
    return learner.double(), batch


def gradients(learner, loss):
    """By parameter name; only those that `loss` moves."""
    named = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), retain_graph=True, allow_unused=True)
    return {name: grad for name, grad in zip(named, found, strict=True) if grad is not None}


def play(env, episodes, act=None, seed=0):
    """Minari buffers of a simulator under `act(observation)`, or under random actions."""
    env.action_space.seed(seed)
    buffers = []
    for episode in range(episodes):
        observations, steps = [env.reset(seed=seed + episode)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = act(observations[-1]) if act else env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        columns = map(np.array, zip(*steps, strict=True))
        named = dict(zip(("actions", "rewards", "terminations", "truncations"), columns, strict=True))
        buffers.append(EpisodeBuffer(observations=np.array(observations), **named))
    return buffers


def as_rows(buffers):
    def joined(name, part=slice(None)):
        return np.concatenate([getattr(buffer, name)[part] for buffer in buffers])

    return {
        "observations": joined("observations", slice(-1)),
        "actions": joined("actions"),
        "rewards": joined("rewards"),
        "terminals": joined("terminations"),
        "timeouts": joined("truncations"),
    }


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            if array is not None:
                file[name] = array
    return Path(path).absolute()


def slow(*values):
    """A case of a parametrised test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def record(env_id, episodes=2, path="data.hdf5", act=None, **changes):
    """An HDF5 file of play in a simulator; `changes` replace or remove arrays."""
    return write_hdf5(path, **as_rows(play(gym.make(env_id), episodes, act)) | changes)


def write_minari(dataset_id, env, buffers, metadata=None, **options):
    """Through Minari's own writer. Returns the set's `data` folder."""
    with warnings.catch_warnings(action="ignore"):
        folder = minari.create_dataset_from_buffers(dataset_id, buffers, env, **options).storage.data_path
    file = folder / "metadata.json"
    merged = json.loads(file.read_text()) | (metadata or {})
    file.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))
    return folder


def pendulum(*overrides):
    """Arguments for a moment's training on a Pendulum file in the working folder."""
    path = Path("data.hdf5").absolute()
    if not path.exists():
        record("Pendulum-v1")
    return [*QUICK, "env.id=Pendulum-v1", "env.kwargs.max_episode_steps=20", f"env.dataset={path}", *overrides]


def result_of(run):
    return json.loads(Path(run, "result.json").read_text())


def jobs_of(sweep):
    return sorted(path for path in Path(sweep).iterdir() if (path / "result.json").exists())


def config_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def metrics_of(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def python(*arguments, **variables):
    """A new interpreter, with these environment variables added."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=240)


def assert_same_training(run, other):
    ours, theirs = (RunFolder(folder).load_checkpoint() for folder in (run, other))
    for checkpoint in (ours, theirs):
        checkpoint["optimizer"] = checkpoint["optimizer"]["state"]
        checkpoint["policy"] = torch.load(Path(run if checkpoint is ours else other, "policy.pt"))["weights"]
    for part in ("learner", "optimizer", "rng", "policy"):
        assert_close(ours[part], theirs[part], rtol=0, atol=0)
    assert result_of(run)["return_mean"] == result_of(other)["return_mean"]
    assert result_of(run)["status"] == "finished"


def on_call(monkeypatch, owner, name, number, action):
    """Passes the result of that call of a method through `action`."""
    original, calls = getattr(owner, name), []

    def wrapped(*given):
        calls.append(1)
        return action(original(*given)) if len(calls) == number else original(*given)

    monkeypatch.setattr(owner, name, wrapped)


def diverge_at_batch_size(monkeypatch, size):
    """No accepted setting makes a few updates diverge, so batches of this size get rewards of NaN."""
    sample = LoggedSource.sample

    def spoiled(source, rows):
        batch = sample(source, rows)
        return replace(batch, rewards=batch.rewards * torch.nan) if rows == size else batch

    monkeypatch.setattr(LoggedSource, "sample", spoiled)


def sending(number):
    def send(result):
        os.kill(os.getpid(), number)
        return result

    return send


def fix_noise(monkeypatch):
    """Makes a draw depend only on its candidate and action axes, so that batches of any size can be compared."""

    def pattern(like):
        *_, count, size = like.shape
        return torch.arange(1, count * size + 1, dtype=like.dtype).reshape(count, size).expand(like.shape)

    monkeypatch.setattr(torch, "randn_like", lambda like: (1.7 * pattern(like)).sin())
    monkeypatch.setattr(torch, "rand_like", lambda like: (0.37 * pattern(like)) % 1)


def memory_of(name, inputs, width, layers, **options):
    kind, options = MEMORIES.get(name), ({"window": 4} if name == "transformer" else {}) | options
    return kind.module(inputs, kind.config(name=name, hidden_size=width, num_layers=layers, **options))


def write_sqlite(env_id, episodes):
    """Random play in `log.sqlite`, for the example plug-in's reader."""
    rows = as_rows(play(gym.make(env_id), episodes, seed=SEED))
    columns = {f"obs_{index}": column for index, column in enumerate(rows["observations"].T)}
    columns |= {"action": rows["actions"][:, 0]} | {name: rows[name] for name in ("rewards", "terminals", "timeouts")}
    with closing(sqlite3.connect("log.sqlite")) as database, database:
        database.execute(f"CREATE TABLE steps ({', '.join(columns)})")
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        database.executemany(f"INSERT INTO steps VALUES ({', '.join('?' * len(columns))})", values)
    return rows


class Page(HTMLParser):
    def __init__(self, path="runs/report.html"):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.texts.append(data)


def bounded_slope(learner, feature, action, noise):
    """The direction in which the trust region moves `action`, from central differences of the lowest Q head."""

    def q(point):
        return learner.critic.head(feature[None], point[None, None]).min()

    steps = 1e-6 * torch.eye(len(action)).double()
    slope = torch.stack([(q(action + step) - q(action - step)) / 2e-6 for step in steps])
    slope *= noise / learner.scales.reward_std
    return slope / (1 + slope @ slope).sqrt()


def expected_radius(learner, error):
    """The formula of docs/cql.md, at the default `algo.imitation`."""
    scales = learner.scales
    return 3 * min(1, scales.reward_headroom / 0.5) ** 4 + (error / scales.action_variance / 0.2) ** 4 + 0.001
