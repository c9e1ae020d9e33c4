"""What a Minari data set says about itself, read without Minari."""

from pathlib import Path
from typing import Any

from pyrl.data.formats.sidecar import parse_json, read_json

METADATA = "metadata.json"
HDF5_STEPS = "main_data.hdf5"
SPACES = ("observation_space", "action_space")


def main_file(folder: Path) -> Path | None:
    """The file that stands for the set in `folder`, if there is one. Arrow storage has no single other."""
    for data in (folder / "data", folder):
        if (data / HDF5_STEPS).is_file():
            return data / HDF5_STEPS
        if data.name == "data" and (data / METADATA).is_file() and (data / "0").is_dir():
            return data / METADATA
    return None


def task_of(metadata: Any, where: Path) -> str | None:
    task = parse_json(metadata.get("env_spec") or "{}", f"{where}: the metadata's env_spec").get("id")
    return task if isinstance(task, str) else None


def needs_translation(path: Path) -> bool:
    """Whether `path` is a Minari set whose stored rows are not yet what an env of its spaces gives pyrl."""
    if path.name == METADATA:
        return True
    beside = path.with_name(METADATA)
    if path.name != HDF5_STEPS or not beside.is_file():
        return False
    metadata = read_json(beside)
    if not all(metadata.get(key) for key in SPACES):
        return False
    obs, action = (parse_json(metadata[key], f"{beside}: {key}") for key in SPACES)
    counts_from_zero = action.get("type") == "Discrete" and not action.get("start")
    return not (_holds_vectors(obs) and (counts_from_zero or _is_vector(action)))


def _is_vector(space: Any) -> bool:
    shape = space.get("shape") if isinstance(space, dict) and space.get("type") == "Box" else None
    return isinstance(shape, list) and len(shape) == 1


def _holds_vectors(space: Any) -> bool:
    parts = space.get("subspaces") if isinstance(space, dict) else None
    return all(map(_holds_vectors, parts.values())) if isinstance(parts, dict) else _is_vector(space)
