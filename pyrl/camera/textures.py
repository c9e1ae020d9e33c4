"""Reads images as textures, once they are rendered, and samples them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pyrl.camera.caching import SizedCache
from pyrl.camera.scene import Texture
from pyrl.errors import InputError
from pyrl.spaces import Array

_LINEAR = np.linspace(0, 1, 256, dtype=np.float32)
_SRGB = np.where(_LINEAR <= 0.04045, _LINEAR / 12.92, ((_LINEAR + 0.055) / 1.055) ** 2.4).astype(np.float32)


@dataclass(frozen=True)
class TextureFile:
    """Call it for the texture. The meshes that name one image share one copy of it."""

    path: Path
    srgb: bool = False
    bilinear: bool = True

    def __call__(self) -> Texture:
        return _read(self)


_read: SizedCache[TextureFile, Texture] = SizedCache(
    lambda file: replace(load_texture(file.path, file.srgb), bilinear=file.bilinear),
    lambda texture: texture.texels.nbytes,
)


def load_texture(source: Any, srgb: bool = False, channel: str | None = None) -> Texture:
    """From a file, an array of bytes or a PIL image. A `channel`, such as "G", stands for all three."""
    try:
        image = Image.fromarray(source) if isinstance(source, np.ndarray) else source
        image = image if isinstance(image, Image.Image) else Image.open(image)
        if image.mode.startswith("I"):
            # Pillow would clip 16 bits of grey, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"The texture {source} cannot be read ({error}). Check the task's assets."
        ) from error
    alpha = np.asarray(image.getchannel("A"))[..., None]
    texels = np.asarray((image.getchannel(channel) if channel else image).convert("RGB"))
    return Texture(texels, _SRGB if srgb else _LINEAR, alpha=None if alpha.min() == 255 else alpha)


def sample_texture(texture: Texture, uv: Array) -> Array:
    """Linear values (channels, N) at the coordinates (2, N)."""
    height, width = texture.texels.shape[:2]
    position: Array = uv * np.array([[width], [height]], np.float32)
    position = position - 0.5 if texture.bilinear else np.floor(position)
    corner = np.floor(position)
    (across, down), (left, top) = position - corner, corner.astype(np.intp)
    texels = texture.texels.reshape(height * width, -1)

    def along_row(row: Array) -> Array:
        first, second = (
            texture.levels.take(texels.take(row % height * width + column % width, axis=0).T)
            for column in (left, left + 1)
        )
        return first + (second - first) * across

    upper = along_row(top)
    return upper + (along_row(top + 1) - upper) * down


def sample_alpha(texture: Texture, uv: Array) -> Array:
    """How opaque the texture is, (N,), at the coordinates (2, N)."""
    if texture.alpha is None:
        return np.ones(uv.shape[1], np.float32)
    return sample_texture(Texture(texture.alpha, _LINEAR, texture.bilinear), uv)[0]
