"""The local folder of Minari sets. A set that is missing is downloaded or generated, and appears whole."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi
from minari.storage import get_dataset_path
from minari.storage.remotes import DEFAULT_REMOTE, get_cloud_storage

from rrl.core import UserError, first_line, require, say, suggest
from rrl.data.readers.hdf5 import is_complete_hdf5
from rrl.data.readers.minari_set import METADATA
from rrl.data.sources.generate import HALFCHEETAH_LOCAL, RECIPES, generate_dataset, local_offer, recipe_for

TIMEOUT = 8.0  # seconds for the hub's first answer


def is_stored(dataset_id: str) -> bool:
    return _whole(get_dataset_path(dataset_id) / "data")


def fetch_minari(dataset_id: str) -> Path:
    """The set's `data` folder."""
    if not dataset_id.startswith("rrl/"):
        return ensure_dataset(dataset_id, lambda _: _download(dataset_id), resumes=True)
    require(
        recipe_for(dataset_id) or is_stored(dataset_id),
        f"rrl generates no {dataset_id}. {suggest(dataset_id, [*RECIPES, HALFCHEETAH_LOCAL])}",
    )
    return ensure_dataset(dataset_id, lambda staged: generate_dataset(dataset_id, staged))


def ensure_dataset(dataset_id: str, write: Callable[[Path], None], resumes: bool = False) -> Path:
    """The set's `data` folder. If it is absent, `write` makes it elsewhere, and it is moved into place."""
    folder = get_dataset_path(dataset_id) / "data"
    if _whole(folder):
        return folder
    staging = _staging(dataset_id)
    staging.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{staging}.lock"):
        if not _whole(folder):  # another run may have made it meanwhile
            staged = staging / dataset_id / "data"
            if not resumes:
                shutil.rmtree(staged, ignore_errors=True)  # a kill may have left it
            try:
                write(staged)
            except BaseException:
                if not resumes:
                    shutil.rmtree(staging, ignore_errors=True)
                raise
            if folder.exists():
                _set_aside(folder)
            folder.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged, folder)
        shutil.rmtree(staging, ignore_errors=True)
    return folder


def _staging(dataset_id: str) -> Path:
    """Minari skips hidden folders, so it never sees a set that is half there."""
    return get_dataset_path() / ".rrl-partial" / dataset_id.replace("/", "--")


def _whole(folder: Path) -> bool:
    """False for what a cut download leaves. Arrow sets have a folder for each episode."""
    return (folder / METADATA).is_file() and (is_complete_hdf5(folder / "main_data.hdf5") or (folder / "0").is_dir())


def _set_aside(folder: Path) -> None:
    """A damaged copy may still be somebody's only one."""
    names = (folder.with_name(f".damaged-{number}") for number in range(len(list(folder.parent.iterdir()))))
    aside = next(name for name in names if not name.exists())
    folder.rename(aside)
    say(f"The copy in {folder} was incomplete; it is now in {aside}")


def _download(dataset_id: str) -> None:
    """Files that an earlier attempt finished stay in the staging folder, and are not fetched again."""
    staging, folder = _staging(dataset_id), get_dataset_path(dataset_id) / "data"
    try:
        kind, owner = os.environ.get("MINARI_REMOTE", DEFAULT_REMOTE).split("://", 1)
        if kind == "hf":  # the download itself retries a dead server for a long time
            HfApi().dataset_info(f"{owner}/{dataset_id.split('/')[0]}", revision="main", timeout=TIMEOUT)
        say(f"Downloading {dataset_id}")
        get_cloud_storage().download_dataset(dataset_id, staging)
        if not _whole(staging / dataset_id / "data"):
            shutil.rmtree(staging)
            raise OSError("the server has no whole set of that name")
    except Exception as error:  # the hub client, its HTTP library and Minari each have their own
        state = "is cut or damaged" if folder.exists() else "is not on this machine"
        versions = sorted(folder.parent.parent.glob(f"{folder.parent.name.rpartition('-v')[0]}-v*/data"))
        if others := [version.parent.name for version in versions if version != folder]:
            state += f" (only {', '.join(others)})"
        raise UserError(
            f"{dataset_id} {state}, and could not be downloaded ({first_line(error)}).\n"
            f"Run again when the network is back, {local_offer(dataset_id)}"
            f"or put main_data.hdf5 and {METADATA} in {folder}"
        ) from error
