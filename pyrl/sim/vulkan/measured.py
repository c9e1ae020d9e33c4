"""What `make gpu-check` has measured of the two cameras on this machine, which "auto" then follows."""

import json
import socket
from collections.abc import Mapping
from pathlib import Path

from pydantic import PositiveFloat, TypeAdapter, ValidationError

from pyrl.utils.files import state_folder, write_text


def speeds_path() -> Path:
    """A home folder may be shared by machines with other GPUs and cores."""
    return state_folder() / "cameras" / f"{socket.gethostname()}.json"


def keep_speeds(steps_a_second: Mapping[str, float]) -> None:
    write_text(speeds_path(), json.dumps(steps_a_second))


def measured_speeds() -> tuple[float, float] | None:
    """Training steps a second under Embree and under Vulkan, each at its best number of simulators."""
    try:
        speeds = TypeAdapter(dict[str, PositiveFloat]).validate_json(speeds_path().read_bytes())
        return speeds["embree"], speeds["vulkan"]
    except (OSError, ValidationError, KeyError):
        return None
