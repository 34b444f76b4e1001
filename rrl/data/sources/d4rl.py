"""D4RL's MuJoCo files: their names, reference returns, cache and download."""

import os
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from rrl.core import UserError, first_line
from rrl.core.storage import DISK_FULL
from rrl.data import ScoreScale
from rrl.data.readers.hdf5 import is_complete_hdf5
from rrl.data.sources.generate import local_alternative
from rrl.data.sources.retry import with_retries

DEFAULT_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
TIMEOUT = 8.0  # seconds of silence from the server
SCALES = {
    "halfcheetah": ScoreScale("D4RL's halfcheetah scale", -280.178953, 12135.0),
    "hopper": ScoreScale("D4RL's hopper scale", -20.272305, 3234.3),
    "walker2d": ScoreScale("D4RL's walker2d scale", 1.629008, 4592.3),
}
_QUALITIES = ("random", "medium", "expert", "medium-replay", "medium-expert", "full-replay")
TASK_OF = {f"{task}-{quality}-v2": task for task in SCALES for quality in _QUALITIES}


def cached_path(name: str) -> Path:
    """Where D4RL's own package keeps the file of `name`."""
    folder = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()
    return folder / f"{name.removesuffix('-v2').replace('-', '_')}-v2.hdf5"


def fetch_d4rl(name: str) -> Path:
    """The file of `name`; downloaded if missing or truncated."""
    folder = (path := cached_path(name)).parent
    if is_complete_hdf5(path):
        return path
    url = f"{os.environ.get('RRL_D4RL_URL', DEFAULT_URL).rstrip('/')}/{path.name}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{path.name}.lock"):
            if not is_complete_hdf5(path):  # another run may have fetched it meanwhile
                _download(url, path)
    except (OSError, HTTPException, ValueError) as error:
        if getattr(error, "errno", None) in DISK_FULL:
            raise OSError(error.errno, error.strerror, str(path)) from error  # type: ignore[union-attr]
        remedy = f"set RRL_D4RL_URL to a mirror, {local_alternative(name)}or put {path.name} in {folder}"
        raise UserError(f"Could not download {url} ({first_line(error)}).\nRun again to continue, {remedy}") from error
    return path


def _download(url: str, path: Path) -> None:
    partial = path.with_name(f"{path.name}.part")
    partial.touch()
    while True:
        before = partial.stat().st_size
        try:
            with_retries(lambda: _resume(url, partial))
            break
        except (OSError, HTTPException):
            if partial.stat().st_size <= before:  # try again only while attempts make progress
                raise
    if not is_complete_hdf5(partial):
        partial.unlink()
        raise OSError("what the server sent is not a whole HDF5 file")
    partial.replace(path)


def _resume(url: str, partial: Path) -> None:
    """Download the bytes that `partial` still lacks, and append them."""
    have = partial.stat().st_size
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={have}-"} if have else {}), timeout=TIMEOUT)
    except HTTPError as error:
        if error.code == 416:  # Range Not Satisfiable: the file has no more bytes
            return
        raise
    have = have if response.status == 206 else 0  # a server may ignore the range and send it all
    total = have + int(length) if (length := response.headers.get("Content-Length")) else None
    progress = tqdm.wrapattr(response, "read", total=total, initial=have, desc=partial.stem)
    with response, progress as source, partial.open("ab" if have else "wb") as file:
        shutil.copyfileobj(source, file)
    if total is not None and partial.stat().st_size < total:
        raise ConnectionError("the connection was cut")
