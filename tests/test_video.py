import os
import signal
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import psutil
import pytest

from pyrl.errors import RunError
from pyrl.utils.video import VideoWriter
from tests.runs import REPOSITORY, survivors


def test_frames_come_back_as_h264_with_even_sides(tmp_path):
    path = tmp_path / "vidéo, one" / "0.mp4"
    with VideoWriter(path, fps=20) as video:
        for level in (0, 100, 200):
            video.add(np.full((31, 47, 3), level, np.uint8))
    details, *frames = imageio_ffmpeg.read_frames(str(path))
    assert (details["codec"], details["size"], details["fps"]) == ("h264", (48, 32), 20)
    assert details["pix_fmt"].startswith("yuv420p")
    assert [frame[0] for frame in frames] == pytest.approx([0, 100, 200], abs=4)


def test_an_error_in_the_block_leaves_no_file(tmp_path):
    with pytest.raises(ValueError, match="uint8 frame"), VideoWriter(tmp_path / "0.mp4", fps=20) as video:
        video.add(np.zeros((16, 16, 3), np.uint8))
        video.add(np.zeros((8, 8, 3), np.uint8))
    assert list(tmp_path.iterdir()) == []


def test_the_encoders_complaint_reaches_the_user(tmp_path):
    with pytest.raises(RunError, match="ffmpeg says: .+"), VideoWriter(tmp_path / "0.what", fps=20) as video:
        video.add(np.zeros((16, 16, 3), np.uint8))
    assert list(tmp_path.iterdir()) == []


def test_killing_a_filming_simulators_group_leaves_no_file_and_no_encoder(tmp_path):
    code = """
import tests.toys
from pyrl.sim.make import make_env
from pyrl.sim.vec.eval_worker import VideoConfig, EvalWorker
player = EvalWorker([make_env(dict(env_name="Reach-v9"))])
player.begin(0, VideoConfig(32, 20), False)
input("filming\\n")
"""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=REPOSITORY, env=env, start_new_session=True, **pipes
    ) as player:
        assert player.stdout.readline() == b"filming\n"
        (encoder,) = psutil.Process(player.pid).children()
        # A stuck encoder, which would not notice that its input has ended.
        encoder.suspend()
        os.killpg(player.pid, signal.SIGKILL)
    assert survivors([encoder]) == [] and list(tmp_path.iterdir()) == []
