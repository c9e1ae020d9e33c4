"""Imports SAPIEN and ManiSkill2. Import them from here, so that neither Vulkan nor torch is needed."""

import importlib
import sys
import types
import warnings
from typing import Any

from pyrl.sim.maniskill2.linking import prepare_sapien_import

_SOFT_BODY_PACKAGE = "mani_skill2.envs.mpm"


def _import_rigid_body_tasks() -> None:
    """The soft-body package, which imports torch, is left for a later `import` to load."""
    prepare_sapien_import()
    if "mani_skill2.envs" in sys.modules:
        return
    sys.modules[_SOFT_BODY_PACKAGE] = types.ModuleType(_SOFT_BODY_PACKAGE)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(pkg_resources|declare_namespace)")
            importlib.import_module("mani_skill2.envs")
    finally:
        del sys.modules[_SOFT_BODY_PACKAGE]


def import_soft_body_tasks() -> None:
    importlib.import_module(_SOFT_BODY_PACKAGE)


_import_rigid_body_tasks()
sapien: Any = importlib.import_module("sapien.core")
sapien_env: Any = importlib.import_module("mani_skill2.envs.sapien_env")
registration: Any = importlib.import_module("mani_skill2.utils.registration")
agents: Any = importlib.import_module("mani_skill2.agents.base_agent")
base_controller: Any = importlib.import_module("mani_skill2.agents.base_controller")
controllers: Any = importlib.import_module("mani_skill2.agents.controllers")
panda: Any = importlib.import_module("mani_skill2.agents.robots.panda")
