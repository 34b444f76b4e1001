"""Records a video of one episode. Frames are streamed to ffmpeg, so memory use does not grow with its length."""

import ctypes.util
import importlib.util
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rrl.core import UserError, first_line, install_line, require
from rrl.data.corrupt import Corruption
from rrl.deploy.policy import Exploration, Policy
from rrl.training.play.player import Player

FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264", "macro_block_size": 2},  # video players need an even width and height
    ".gif": {"codec": "gif", "pix_fmt_out": "rgb8", "quality": None, "macro_block_size": 1},
}
DEFAULT_FPS = 30


def prepare(path: Path) -> None:
    """Checks `path` and sets up headless rendering. Call it first: MuJoCo picks its backend when it is imported."""
    require(path.suffix.lower() in FORMATS, f"video must end in {' or '.join(FORMATS)}, not {path.name!r}.")
    require(not path.exists(), f"{path} exists. Remove it, or name another file.")
    require(importlib.util.find_spec("imageio_ffmpeg"), f"A video needs ffmpeg. Install it: {install_line('video')}")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        libraries = [name for name in ("OSMesa", "EGL") if ctypes.util.find_library(name)]
        os.environ.setdefault("MUJOCO_GL", libraries[0].lower() if libraries else "disable")


def record_video(policy: Policy, env: gym.Env, seed: int, path: Path, corruption: Corruption | None = None) -> None:
    """`env` must have `render_mode=rgb_array`."""
    import imageio_ffmpeg

    frames = _frames(Player(policy, [env], iter(()), False, corruption), env, seed)
    first = next(frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"fps": env.metadata.get("render_fps") or DEFAULT_FPS, **FORMATS[path.suffix.lower()]}
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as folder:
        size, partial = first.shape[1::-1], Path(folder, f"video{path.suffix}")
        with closing(imageio_ffmpeg.write_frames(str(partial), size, ffmpeg_log_level="error", **options)) as writer:
            writer.send(None)
            for count, frame in enumerate(itertools.chain([first], frames), 1):  # noqa: B007
                require(frame.shape == first.shape, "The simulator's pictures change size, so they make no video.")
                writer.send(frame)
        written = 0
        with suppress(RuntimeError):  # ffmpeg's failure to write is not reported
            written = imageio_ffmpeg.count_frames_and_secs(str(partial))[0]
        require(written == count, f"ffmpeg could not write all of {path}. Check that its disk has room.")
        partial.replace(path)


def _frames(player: Player, env: gym.Env, seed: int) -> Iterator[np.ndarray]:
    """`[H, W, 3]` uint8 images: one after the reset, and one after each step."""
    player.start({0: seed})
    yield _render(env)
    while player.step(Exploration()):
        yield _render(env)


def _render(env: gym.Env) -> np.ndarray:
    try:
        frame = np.asarray(env.render())
    except Exception as error:
        remedy = "Without a display, MuJoCo needs OSMesa (libosmesa6) or EGL." if "mujoco" in sys.modules else ""
        raise UserError(f"The simulator could not draw itself: {first_line(error)}. {remedy}".strip()) from error
    require(frame.ndim == 3 and frame.shape[2] in (3, 4), "The simulator's render() gives no RGB image to record.")
    return np.ascontiguousarray(frame[..., :3], dtype=np.uint8)
