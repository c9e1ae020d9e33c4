"""Decodes the images and videos of a data set, whose headers must agree with the set's metadata."""

import io
import math
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import imageio_ffmpeg
import numpy as np
from PIL import Image

from pyrl.data.data_sets.data_set import AGAIN, require_file
from pyrl.errors import InputError
from pyrl.spaces import Array, ArraySpec

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Decoders pad a frame to whole blocks.
_PADDING = 128


def decode_image(
    content: bytes | memoryview, entry: ArraySpec, formats: Sequence[str] = ("JPEG", "PNG")
) -> Array:
    """(H, W, channels). Raises a ValueError or an OSError where the content is not that."""
    height, width, channels = entry.shape
    with Image.open(io.BytesIO(content), formats=tuple(formats)) as image:
        if image.size != (width, height):
            raise ValueError(f"an image is {image.height} x {image.width}, and not {height} x {width}")
        if entry.dtype == "float32":
            # TensorFlow Datasets keeps the four bytes of each float as the channels of a PNG.
            return np.asarray(image).view("<f4").reshape(entry.shape)
        if entry.dtype == "uint8" and image.mode[0] in "IF":
            raise ValueError(
                "an image has more than 8 bits a channel, as depth does, so leave this entry out"
            )
        is_colour = entry.dtype == "uint8" and image.mode != _MODES.get(channels, image.mode)
        pixels = np.asarray(image.convert(_MODES[channels]) if is_colour else image)
    return pixels.astype(entry.dtype, copy=False).reshape(entry.shape)


def image_size(content: bytes | memoryview) -> tuple[int, int]:
    with Image.open(io.BytesIO(content), formats=("JPEG", "PNG")) as image:
        return image.height, image.width


def encode_png(pixels: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


class VideoFrames:
    """Decodes forward from one seek, which costs a small part of seeking to each frame."""

    def __init__(self, path: Path, stream: IO[bytes], messages: IO[bytes], shape: Sequence[int], first: int):
        self._path, self._stream, self._messages, self._shape = path, stream, messages, tuple(shape)
        self._header = f"P6\n{shape[1]} {shape[0]}\n255\n".encode()
        self._number = first - 1
        self._last: Array | None = None

    def take(self, numbers: Sequence[int]) -> Array:
        """The frames of these numbers, which never fall, in this call or from one to the next."""
        frames = np.empty((len(numbers), *self._shape), np.uint8)
        for frame, number in zip(frames, numbers, strict=True):
            before = self._number
            while self._number < number and self._read(frame):
                self._number += 1
            # Sets whose timestamps begin at one frame, and not at 0, end one frame after their video.
            if self._number < number - 1 or (self._number == before and self._last is None):
                raise self._failure(f"it ends before frame {number}")
            if self._number == before:
                frame[:] = self._last
            self._last = frame
        return frames

    def _read(self, frame: Array) -> bool:
        header = self._stream.read(len(self._header))
        if header and header != self._header:
            width, height = (header + self._stream.read(16)).split()[1:3]
            raise InputError(
                f"{self._path} has frames of {int(height)} x {int(width)}, where the set's metadata says "
                f"{self._shape[0]} x {self._shape[1]}. Correct the metadata."
            )
        if not header and self._messages.seek(0, io.SEEK_END):
            raise self._failure("")
        return bool(header) and self._stream.readinto(frame.data) == frame.nbytes  # type: ignore[attr-defined]

    def _failure(self, otherwise: str) -> InputError:
        self._messages.seek(0)
        said = self._messages.readline(300).decode(errors="replace").rpartition("] ")[2].strip(" .\n")
        return InputError(f"{self._path} is damaged: {said or otherwise}. {AGAIN}")


@contextmanager
def open_video(path: Path, shape: Sequence[int], fps: float, first: int, last: int) -> Iterator[VideoFrames]:
    """Frame n is the one at n / `fps` seconds."""
    require_file(path)
    pixels = math.prod(side + _PADDING for side in shape[:2])
    # Naming the container keeps a playlist in an .mp4's clothes from opening other files or addresses.
    source = f"-f mov -protocol_whitelist file -threads 1 -max_pixels {max(pixels, 4096 * 4096)}"
    seek = f"-ss {(first - 0.25) / fps:.6f}" if first else ""
    frames = f"-an -filter_threads 1 -vf fps={fps}:eof_action=pass -frames:v {last - first + 1}"
    output = "-threads 1 -pix_fmt rgb24 -c:v ppm -f image2pipe -"
    command = [
        imageio_ffmpeg.get_ffmpeg_exe(),
        *f"-nostdin -loglevel error -xerror {source} {seek} -i".split(),
        f"file:{path}",
        *f"{frames} {output}".split(),
    ]
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as decoder,
    ):
        try:
            assert decoder.stdout is not None
            yield VideoFrames(path, decoder.stdout, messages, shape, first)
        finally:
            decoder.kill()
