"""H.264 videos that play in a browser, written a frame at a time."""

import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType

import imageio_ffmpeg
import numpy as np

from pyrl.errors import RunError
from pyrl.spaces import Array
from pyrl.utils.files import write_bytes
from pyrl.utils.processes import memory_file


class VideoWriter:
    """`with VideoWriter(path, fps) as video: video.add(frame)`.

    When the block succeeds, the video is in `content`, and at `path` if there is one. Until then it is in a
    file with no name, so a killed process leaves nothing behind.
    """

    def __init__(self, path: Path | None, fps: float) -> None:
        self.content: bytes | None = None
        self._path = path
        self._fps = fps
        self._encoder: subprocess.Popen[bytes] | None = None
        self._shape: tuple[int, ...] = ()
        self._cleanup = ExitStack()

    def __enter__(self) -> "VideoWriter":
        return self

    def add(self, frame: Array) -> None:
        """Append a picture of shape (H, W, 3) in bytes."""
        encoder = self._encoder or self._start(frame.shape)
        if frame.shape != self._shape or frame.dtype != np.uint8:
            raise ValueError(f"Expected a uint8 frame of {self._shape}, got {frame.dtype} of {frame.shape}.")
        assert encoder.stdin is not None
        # If the encoder has died, leaving the block reports why.
        with suppress(BrokenPipeError):
            encoder.stdin.write(frame.tobytes())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._cleanup.__exit__(kind, error, trace)

    def _start(self, shape: tuple[int, ...]) -> "subprocess.Popen[bytes]":
        self._shape = (*shape[:2], 3)
        self._encoded, self._messages = (
            self._cleanup.enter_context(os.fdopen(memory_file("pyrl-video"), "rb")) for _ in range(2)
        )
        output = self._encoded.fileno()
        self._encoder = subprocess.Popen(
            self._command(f"/dev/fd/{output}"),
            stdin=subprocess.PIPE,
            stderr=self._messages,
            pass_fds=[output],
        )
        self._cleanup.push(self._finish)
        return self._encoder

    def _command(self, output: str) -> list[str]:
        height, width, _ = self._shape
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        # yuv420p, the only format that every browser plays, needs even sides.
        filters = "-filter_threads 1 -vf pad=ceil(iw/2)*2:ceil(ih/2)*2"
        codec = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -threads 1 -movflags +faststart"
        container = self._path.suffix[1:] if self._path else "mp4"
        options = f"-loglevel error -y {source} {filters} {codec} -f {container}".split()
        return [imageio_ffmpeg.get_ffmpeg_exe(), *options, output]

    def _finish(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._encoder is not None
        self._encoder.communicate()
        if kind is not None:
            return
        if self._encoder.returncode != 0:
            self._messages.seek(0)
            cause = self._messages.read().decode(errors="replace").strip()
            raise RunError(f"Could not write {self._path or 'a video'}. ffmpeg says: {cause}")
        self.content = self._encoded.read()
        if self._path is not None:
            write_bytes(self._path, self.content)
