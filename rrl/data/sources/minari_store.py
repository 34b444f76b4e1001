"""The local folder of Minari sets. A missing set is downloaded or generated, and moved in only once complete."""

import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from filelock import FileLock
from huggingface_hub import HfApi, get_token
from minari.storage import get_dataset_path
from minari.storage.remotes import DEFAULT_REMOTE, get_cloud_storage

from rrl.core import UserError, first_line, print_note, require, suggest
from rrl.core.storage import DISK_FULL, naming
from rrl.data.readers.hdf5 import is_complete_hdf5
from rrl.data.readers.minari_set import METADATA
from rrl.data.sources.generate import HALFCHEETAH_LOCAL, RECIPES, generate_dataset, local_alternative, recipe_for
from rrl.data.sources.retry import BUSY, response_of, with_retries

TIMEOUT = 8.0  # seconds for the hub's first answer


def is_stored(dataset_id: str) -> bool:
    return _is_complete(get_dataset_path(dataset_id) / "data")


def fetch_minari(dataset_id: str) -> Path:
    """The set's `data` folder."""
    if not dataset_id.startswith("rrl/"):
        return ensure_dataset(dataset_id, lambda _: _download(dataset_id), resumes=True)
    if not recipe_for(dataset_id) and not is_stored(dataset_id):
        raise UserError(f"rrl generates no {dataset_id}. {suggest(dataset_id, [*RECIPES, HALFCHEETAH_LOCAL])}")
    return ensure_dataset(dataset_id, lambda staged: generate_dataset(dataset_id, staged))


def ensure_dataset(dataset_id: str, write: Callable[[Path], None], resumes: bool = False) -> Path:
    """The set's `data` folder. If it is missing, `write` creates it in a staging folder, and it is moved into place."""
    folder = get_dataset_path(dataset_id) / "data"
    if _is_complete(folder):
        return folder
    staging = _staging(dataset_id)
    staging.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{staging}.lock"):
        if not _is_complete(folder):  # another run may have made it meanwhile
            staged = staging / dataset_id / "data"
            if not resumes:
                shutil.rmtree(staged, ignore_errors=True)  # a killed run may have left it behind
            try:
                with naming(staged):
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
    """Minari skips hidden folders, so it never sees an incomplete set."""
    return get_dataset_path() / ".rrl-partial" / dataset_id.replace("/", "--")


def _is_complete(folder: Path) -> bool:
    """False for an interrupted download. Arrow sets have a folder for each episode."""
    return (folder / METADATA).is_file() and (is_complete_hdf5(folder / "main_data.hdf5") or (folder / "0").is_dir())


def _set_aside(folder: Path) -> None:
    """Rename a damaged set instead of deleting it, because it may be the user's only copy."""
    names = (folder.with_name(f".damaged-{number}") for number in itertools.count())
    aside = folder.rename(next(name for name in names if not name.exists()))
    print_note(f"The copy in {folder} was incomplete; it is now in {aside}")


def _download(dataset_id: str) -> None:
    """Files that an earlier attempt finished stay in the staging folder, and are not fetched again."""
    staging, folder = _staging(dataset_id), get_dataset_path(dataset_id) / "data"
    try:
        kind, owner = os.environ.get("MINARI_REMOTE", DEFAULT_REMOTE).split("://", 1)
        # The hub is asked first, because the download itself retries a dead server for a long time.
        token = _find_on_hub(owner, dataset_id) if kind == "hf" else None
        print_note(f"Downloading {dataset_id}")
        with_retries(lambda: get_cloud_storage(token=token).download_dataset(dataset_id, staging))
        if not _is_complete(staging / dataset_id / "data"):
            shutil.rmtree(staging)
            raise OSError("the server has no complete set of that name")
    except UserError:
        raise
    except Exception as error:  # the hub client, its HTTP library and Minari each raise their own error types
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        state = "is truncated or damaged" if folder.exists() else "is not on this machine"
        versions = sorted(folder.parent.parent.glob(f"{folder.parent.name.rpartition('-v')[0]}-v*/data"))
        if others := [version.parent.name for version in versions if version != folder]:
            state += f" (only {', '.join(others)})"
        problem = f"{dataset_id} {state}, and could not be downloaded ({first_line(error)})"
        remedy = f"{local_alternative(dataset_id)}or put main_data.hdf5 and {METADATA} in {folder}"
        when = "the server is less busy" if response_of(error)[0] in BUSY else "the network is back"
        raise UserError(f"{problem}.\nRun again when {when}, {remedy}") from error


def _find_on_hub(owner: str, dataset_id: str) -> Literal[False] | None:
    """Raises unless the hub has the set. Returns the client's `token`: None for the user's own, or False for none."""
    group = dataset_id.split("/")[0]
    status, files = _list_files(f"{owner}/{group}", token=None)
    # The hub refuses an expired token even for a public set, which needs none.
    if is_refused := status == 401 and bool(get_token()):
        files = _list_files(f"{owner}/{group}", token=False)[1]
    paths = [f"{group}/{file}" for file in files]
    sets = {path.partition("/data/")[0] for path in paths if "/data/" in path}
    refusal = "The hub refuses your Hugging Face token. Renew it with `hf auth login`, or unset HF_TOKEN."
    if dataset_id not in sets:
        require(sets or not is_refused, f"{refusal} Without it, there is no public Minari set {dataset_id}.")
        problem = f"The Minari set {dataset_id} does not exist, on the server or whole on this machine"
        raise UserError(f"{problem}. {suggest(dataset_id, sets) if sets else 'Check its name.'}")
    if is_refused:
        print_note(f"{refusal} This set is public, and needs none.")
    return False if is_refused else None


def _list_files(repository: str, token: Literal[False] | None) -> tuple[int, list[str]]:
    """The HTTP status, and the repository's files."""
    try:
        found = with_retries(lambda: HfApi(token=token).dataset_info(repository, revision="main", timeout=TIMEOUT))
    except Exception as error:
        if (status := response_of(error)[0]) in (401, 404):  # with no token, an unknown name gets 401
            return status, []
        raise
    return 200, [file.rfilename for file in found.siblings or ()]
