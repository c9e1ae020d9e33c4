"""Pictures and point clouds of a scene."""

from typing import NamedTuple

from pyrl.camera.scene import Lens
from pyrl.spaces import Array


class View(NamedTuple):
    lens: Lens
    pose: Array


class Picture(NamedTuple):
    rgb: Array
    depth: Array
    labels: Array


class World:
    pass
