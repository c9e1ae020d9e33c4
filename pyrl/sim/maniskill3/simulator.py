"""Imports SAPIEN 3 and ManiSkill3. Import them from here, so that they find a Vulkan driver."""

import gc
import importlib
import warnings
from typing import Any

from pyrl.errors import InputError
from pyrl.sim.vulkan.choice import offer_bundled_driver

offer_bundled_driver()
try:
    with warnings.catch_warnings():
        # SAPIEN brings a Vulkan loader of its own, and says so in every process.
        warnings.filterwarnings("ignore", message="Failed to find system libvulkan")
        sapien: Any = importlib.import_module("sapien")
        sapien_env: Any = importlib.import_module("mani_skill.envs.sapien_env")
except ImportError as error:
    raise InputError(
        f"ManiSkill3 is installed, but cannot be imported: {error}. Its OpenCV needs libGL and GLib (on "
        "Debian, libgl1 and libglib2.0-0), and it cannot share an environment with ManiSkill2."
    ) from error
registration: Any = importlib.import_module("mani_skill.utils.registration")
assets: Any = importlib.import_module("mani_skill.utils.assets")
camera: Any = importlib.import_module("mani_skill.sensors.camera")
structs: Any = importlib.import_module("mani_skill.utils.structs")
kinematics: Any = importlib.import_module("mani_skill.agents.controllers.utils.kinematics")
vector: Any = importlib.import_module("mani_skill.vector.wrappers.gymnasium")

# Rebuilding a scene runs a full collection, which would spend most of its time on what the imports made.
gc.freeze()
