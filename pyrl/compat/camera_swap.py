"""Makes stored IMPALA weights take their two cameras in the other order."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Size, Tensor

from pyrl.errors import InputError

# Two colour images, then two depth images.
_SWAPPED_CHANNELS = [3, 4, 5, 0, 1, 2, 7, 6]


def with_cameras_swapped(content: Any, source: str) -> Any:
    """A copy of a checkpoint's content. Tensors are copied, so a shared encoder is swapped only once."""
    shapes = set(_stem_shapes(content))
    if not shapes or any(shape[1] != len(_SWAPPED_CHANNELS) for shape in shapes):
        found = f"one of {max(shape[1] for shape in shapes)} channels" if shapes else "none"
        raise InputError(
            f"{source} must hold an IMPALA encoder for two RGB-D cameras (8 channels), but holds {found}. "
            "Give a checkpoint of an RGB-D agent."
        )

    def swap(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: swap(entry) for key, entry in value.items()}
        # Optimizer state may have no name, but no other tensor has the stem's shape.
        return value[:, _SWAPPED_CHANNELS] if isinstance(value, Tensor) and value.shape in shapes else value

    return swap(content)


def _stem_shapes(content: Any) -> Iterator[Size]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        if isinstance(value, Tensor) and value.ndim == 4 and str(key).endswith("stem.weight"):
            yield value.shape
        yield from _stem_shapes(value)
