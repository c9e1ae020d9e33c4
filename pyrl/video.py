"""H.264 videos that play in a browser, written a frame at a time."""

import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType

import imageio_ffmpeg
import numpy as np

from pyrl.errors import RunError
from pyrl.files import atomic_path
from pyrl.spaces import Array


class VideoWriter:
    """`with VideoWriter(path, fps) as video: video.add(frame)`. The file appears when the block succeeds."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path = Path(path)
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
        partial = self._cleanup.enter_context(atomic_path(self._path))
        self._messages = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # Its own session keeps Ctrl-C from killing the encoder under a process that stops cleanly.
        self._encoder = subprocess.Popen(
            self._command(partial), stdin=subprocess.PIPE, stderr=self._messages, start_new_session=True
        )
        self._cleanup.push(self._finish)
        return self._encoder

    def _command(self, output: Path) -> list[str]:
        height, width, _ = self._shape
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        # yuv420p, the only format that every browser plays, needs even sides.
        filters = "-filter_threads 1 -vf pad=ceil(iw/2)*2:ceil(ih/2)*2"
        codec = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -threads 1 -movflags +faststart"
        options = f"-loglevel error {source} {filters} {codec}".split()
        return [imageio_ffmpeg.get_ffmpeg_exe(), *options, str(output.absolute())]

    def _finish(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._encoder is not None
        self._encoder.communicate()
        if kind is None and self._encoder.returncode != 0:
            self._messages.seek(0)
            cause = self._messages.read().decode(errors="replace").strip()
            raise RunError(f"Could not write the video {self._path}. ffmpeg says: {cause}")
