"""Downloads, against a loopback server that imitates the Hugging Face hub and D4RL's host."""

import fcntl
import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import gymnasium as gym
import pytest

from helpers import QUICK, as_rows, play, record, result_of, unused_url, write_hdf5, write_minari
from processes import run_forked
from rrl.core.errors import UserError
from rrl.data.sources import d4rl

REPO, COMMIT = "farama-minari/mujoco", "c" * 40
D4RL_FILE = "hopper_medium_replay-v2.hdf5"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlparse(self.path).path)
        body = server.files.get(path.split(f"/resolve/{COMMIT}")[-1].lstrip("/"))
        if path == f"/api/datasets/{REPO}/revision/main":
            siblings = [{"rfilename": name} for name in server.files]
            body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith(f"/api/datasets/{REPO}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in server.files.items()
            ]
            body = json.dumps(tree).encode()
        if self.headers.get("Authorization") == "Bearer hf_expired":
            return self.send_error(401)
        if server.busy:
            self.send_response(server.busy.pop(0))
            self.send_header("Retry-After", server.retry_after)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        if body is None:
            return self.send_error(404)
        asked = self.headers.get("Range") if server.ranges else None
        start = int(asked.removeprefix("bytes=").split("-")[0]) if asked else 0
        if start >= len(body):
            return self.send_error(416)
        self.send_response(206 if asked else 200)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        if self.command == "GET":
            server.starts.append(start)
            self.wfile.write(body[start:][: server.cuts.pop(0) if server.cuts else None])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `files`. Each of `cuts` ends one answer after that many bytes; `starts` records the offsets sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cuts, server.starts, server.ranges = {}, [], [], True
        server.busy, server.retry_after = [], "0"  # the statuses of the next answers
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("RRL_D4RL_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def content(server):
    server.files[D4RL_FILE] = record("Pendulum-v1").read_bytes()
    return server.files[D4RL_FILE]


def fetch():
    return d4rl.fetch_d4rl("hopper-medium-replay-v2").read_bytes()


def train_cheetah(**variables):
    """In a new process, as the hub's client reads its settings on import."""
    arguments = ["algo=cql", "env=halfcheetah-medium", "env.kwargs.max_episode_steps=20", *QUICK]
    return run_forked("-m", "rrl", "train", *arguments, **variables)


def serve_cheetah(server):
    """Returns the folder that the set is downloaded to."""
    env = gym.make("HalfCheetah-v5", max_episode_steps=30)
    folder = write_minari("mujoco/halfcheetah/medium-v0", env, play(env, 2))
    server.files |= {f"halfcheetah/medium-v0/data/{file.name}": file.read_bytes() for file in folder.iterdir()}
    shutil.rmtree("minari")
    Path("MUJOCO_LOG.TXT").unlink(missing_ok=True)
    return folder


def test_an_expired_token_does_not_hide_a_public_set_and_is_named_for_any_other(server):
    serve_cheetah(server)
    hub = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": server.url, "HF_TOKEN": "hf_expired"}
    done = run_forked("-m", "rrl", "train", "env.dataset=private/arm/mine-v0", **hub)
    assert done.returncode == 2 and "refuses your Hugging Face token" in done.stderr and "hf_exp" not in done.stderr
    done = train_cheetah(**hub)
    assert done.returncode == 0 and "needs none" in done.stderr, done.stderr


def test_the_minari_preset_runs_from_download_to_evaluation_and_repairs_a_truncated_copy(server):
    folder = serve_cheetah(server)
    for name in ("mujoco/halfcheetah/medum-v0", "mujoko/halfcheetah/medium-v0"):
        done = run_forked("-m", "rrl", "train", f"env.dataset={name}", HF_HUB_OFFLINE="0", HF_ENDPOINT=server.url)
        assert done.returncode == 2 and f"{name} does not exist" in done.stderr and "network" not in done.stderr
    server.busy += [429, 503]
    done = train_cheetah(HF_HUB_OFFLINE="0", HF_ENDPOINT=server.url)
    assert done.returncode == 0 and not server.busy, done.stderr
    result = result_of(next(Path("runs").iterdir()))
    assert (result["dataset"]["steps"], result["env_id"], result["episodes"]) == (60, "HalfCheetah-v5", 2)
    assert result["normalized_score"] is None and "normalised" not in done.stdout  # D4RL's scale is not borrowed
    assert not Path("MUJOCO_LOG.TXT").exists()

    whole = (folder / "main_data.hdf5").read_bytes()
    os.truncate(folder / "main_data.hdf5", 5000)
    assert train_cheetah(HF_HUB_OFFLINE="0", HF_ENDPOINT=server.url).returncode == 0
    assert (folder / "main_data.hdf5").read_bytes() == whole
    assert (folder.parent / ".damaged-0" / "main_data.hdf5").read_bytes() == whole[:5000]


@pytest.mark.parametrize("offline", ["0", "1"], ids=["server down", "offline"])
def test_a_failed_minari_download_says_where_to_put_the_files(offline):
    done = train_cheetah(HF_HUB_OFFLINE=offline, HF_ENDPOINT=unused_url())
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 2
    assert str(Path("minari/mujoco/halfcheetah/medium-v0/data").absolute()) in done.stderr
    assert "rrl train algo=cql env=halfcheetah-medium-local" in done.stderr


def test_the_d4rl_preset_runs_from_download_to_a_normalised_score(server, rrl_command):
    rows = as_rows(play(gym.make("HalfCheetah-v5", max_episode_steps=30), 2))
    server.files["halfcheetah_medium-v2.hdf5"] = write_hdf5("cheetah.hdf5", **rows).read_bytes()
    arguments = ["train", "algo=cql", "env=halfcheetah-medium-v2", "env.kwargs.max_episode_steps=20", *QUICK]
    status, out, _ = rrl_command(*arguments, "out=run")
    result = result_of("run")
    assert status == 0 and "D4RL's halfcheetah scale" in out and "HalfCheetah-v4" in out
    assert result["normalized_score"] == pytest.approx(100 * (result["return_mean"] + 280.178953) / 12415.178953)
    assert rrl_command(*arguments)[0] == 0
    assert server.starts == [0]  # the second run used the cache


def test_a_failed_d4rl_download_says_where_to_put_the_file(rrl_command):
    status, _, err = rrl_command("train", "env=halfcheetah-medium-v2")
    assert status == 2 and len(err.splitlines()) == 2
    assert f"put halfcheetah_medium-v2.hdf5 in {Path('d4rl').absolute()}" in err
    assert "env=halfcheetah-medium-local" in err and "-local" not in rrl_command("train", "env=hopper-medium-v2")[2]


def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(d4rl, "TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("RRL_D4RL_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(UserError, match="timed out"):
            fetch()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_connection_is_resumed(server, content, ranges):
    server.cuts, server.ranges = [1000, 3000], ranges
    assert fetch() == content
    assert server.starts == ([0, 1000, 4000] if ranges else [0, 0, 0])


def test_a_download_that_stalls_fails_and_the_next_run_continues_it(server, content):
    server.cuts = [1000, 0]
    with pytest.raises(UserError, match="cut"):
        fetch()
    assert not Path("d4rl", D4RL_FILE).exists()
    assert fetch() == content and server.starts[-1] == 1000


@pytest.mark.parametrize(("name", "kept"), [(D4RL_FILE, 5000), (f"{D4RL_FILE}.part", None)])
def test_what_another_attempt_left_in_the_cache_is_completed(content, name, kept):
    Path("d4rl").mkdir()
    Path("d4rl", name).write_bytes(content[:kept])
    assert fetch() == content


def test_an_error_page_is_not_cached_as_data(server):
    server.files[D4RL_FILE] = b"<html>Down for maintenance</html>"
    with pytest.raises(UserError, match="not a whole HDF5 file"):
        fetch()
    assert not list(Path("d4rl").glob("hopper*"))


def test_a_busy_server_is_asked_again_when_it_says(server, content, monkeypatch):
    monkeypatch.setattr("rrl.data.sources.retry.time.sleep", (waits := []).append)
    for server.busy, server.retry_after in (([429], "3600"), ([503] * 5, "soon")):
        with pytest.raises(UserError, match="Could not download"):
            fetch()
    server.busy, server.retry_after = [429, 503], "7"
    assert fetch() == content and waits == [1, 2, 4, 8, 7, 7]


def test_a_file_that_another_process_has_locked_is_named_so_and_left_alone(server, content, rrl_command):
    env = gym.make("Pendulum-v1")
    files = [
        d4rl.fetch_d4rl("hopper-medium-replay-v2"),
        write_minari("me/swing-v0", env, play(env, 1)) / "main_data.hdf5",
    ]
    files.append(Path("data.hdf5"))
    for file, name in zip(files, ("hopper-medium-replay-v2", "me/swing-v0", "data.hdf5"), strict=True):
        with file.open("rb") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            status, _, err = rrl_command("train", f"env.dataset={name}")
        assert status == 2 and "locked by another process" in err and file.exists()
    assert server.starts == [0]
