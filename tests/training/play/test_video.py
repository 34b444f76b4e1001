from pathlib import Path

import imageio_ffmpeg
import pytest

import rrl
from helpers import QUICK, pendulum, record


@pytest.mark.parametrize("name", ["my films/-a.mp4", "b.GIF"])
def test_a_video_has_each_frame_of_an_episode_and_changes_no_return(name, rrl_command):
    command = ["eval", f"run={rrl.train(pendulum('env.kwargs.max_episode_steps=7'))}", "json=true"]
    status, out, _ = rrl_command(*command, f"video={name}")
    assert status == 0 and out == rrl_command(*command)[1]
    details, *frames = imageio_ffmpeg.read_frames(
        str(Path(name).absolute()), output_params=["-fps_mode", "passthrough"]
    )
    assert details["size"] == (500, 500) and len(frames) == 8 and frames[0] != frames[-1]
    assert "exists" in rrl_command(*command, f"video={name}")[2]


def test_what_cannot_be_recorded_is_refused(rrl_command):
    run = rrl.train([*QUICK, "env.id=toy_envs:Steady-v0", f"env.dataset={record('toy_envs:Steady-v0')}"])
    for name, message in (("a.mp4", "renders no images"), ("a.txt", "must end in")):
        status, _, err = rrl_command("eval", f"run={run}", f"video={name}")
        assert status == 2 and message in err and not Path(name).exists()
