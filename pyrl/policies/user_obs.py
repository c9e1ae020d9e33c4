"""Checks the observations that a user hands to a policy, and gives them the types of training."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pyrl.errors import InputError
from pyrl.networks.inputs import POINT_KEYS
from pyrl.spaces import STATE, Array, ArraySpec, Obs

_BYTE_TOLERANCE = 1e-4


def per_point_keys(inputs: Mapping[str, ArraySpec]) -> list[str]:
    """The entries whose first axis counts points, and so may have any length."""
    return [key for key in POINT_KEYS if key in inputs] if "xyz" in inputs else []


def checked_obs(obs: Array | Mapping[str, Any], inputs: Mapping[str, ArraySpec]) -> Obs:
    """The entries of `inputs`, taken from a batch of observations."""
    given = _entries(obs)
    if missing := [key for key in inputs if key not in given]:
        raise InputError(
            f"The observation lacks {', '.join(missing)}. This policy needs a dict with: {', '.join(inputs)}."
        )
    point_keys = per_point_keys(inputs)
    arrays = {key: _checked_array(key, given[key], array, key in point_keys) for key, array in inputs.items()}
    _require_equal_sizes(arrays, 0, "batch size")
    _require_equal_sizes({key: arrays[key] for key in point_keys}, 1, "number of points")
    return arrays


def batch_of_one(obs: Obs, inputs: Mapping[str, ArraySpec]) -> Obs:
    """In the types and units that both `act` and an exported file take."""
    batch = {key: np.array(value)[None] for key, value in obs.items()}
    batch |= checked_obs(batch, inputs)
    if "xyz" in batch and "rgb" in batch and batch["rgb"].dtype == np.uint8:
        batch["rgb"] = batch["rgb"] / np.float32(255)
    return batch


def describe_batch(obs: Array | Mapping[str, Any]) -> dict[str, ArraySpec]:
    """The entries of a batch of observations, as an env that gave them would describe them."""
    return {
        key: ArraySpec(_as_array(key, value).shape[1:], "uint8" if key == "rgb" else "float32")
        for key, value in _entries(obs).items()
    }


def _entries(obs: Array | Mapping[str, Any]) -> dict[str, Any]:
    return dict(_flatten(obs)) if isinstance(obs, Mapping) else {STATE: obs}


def _flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _as_array(key: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The observation's {key} is not an array of numbers: {error}") from error


def _checked_array(key: str, value: Any, spec: ArraySpec, per_point: bool) -> Array:
    array = _as_array(key, value)
    fixed = spec.shape[1:] if per_point else spec.shape
    free = ["batch", "points"] if per_point else ["batch"]
    if (
        array.ndim != len(free) + len(fixed)
        or array.shape[len(free) :] != fixed
        or 0 in array.shape[: len(free)]
    ):
        wanted = ", ".join([*free, *map(str, fixed)])
        raise InputError(
            f"The observation's {key} has shape {array.shape}, but must be ({wanted}), and not empty. "
            "For a single observation, add the batch axis with [None]."
        )
    if array.dtype.kind not in "buif" or not np.isfinite(array).all():
        raise InputError(f"The observation's {key} must hold finite numbers only.")
    if key == "rgb" and (per_point or spec.dtype == "uint8"):
        return _colours(array, full_scale=1 if per_point and array.dtype.kind == "f" else 255)
    # Depth is stored in 16 bits to save memory, which is no reason to round a finer one.
    return np.ascontiguousarray(array, dtype="float32" if spec.dtype == "float16" else spec.dtype)


def _colours(array: Array, full_scale: int) -> Array:
    """Bytes, as in training, unless that would round the colours."""
    if array.min() < 0 or array.max() > full_scale:
        raise InputError(
            f"The observation's rgb runs from {array.min():g} to {array.max():g}, but must lie in "
            f"[0, {full_scale}]. Give colours as uint8, or those of a cloud as floats in [0, 1]."
        )
    levels = array * np.float32(255 // full_scale)
    rounded = np.rint(levels)
    if np.abs(levels - rounded).max() < _BYTE_TOLERANCE:
        return np.ascontiguousarray(rounded, dtype=np.uint8)
    return np.ascontiguousarray(array, dtype=np.float32)


def _require_equal_sizes(arrays: Obs, axis: int, what: str) -> None:
    if len({array.shape[axis] for array in arrays.values()}) > 1:
        sizes = ", ".join(f"{key} {array.shape[axis]}" for key, array in arrays.items())
        raise InputError(f"The observation's entries differ in their {what}: {sizes}. Make them equal.")
