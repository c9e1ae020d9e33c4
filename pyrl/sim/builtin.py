"""Registers pyrl's own back ends. None of these modules imports its simulator."""

import pyrl.sim.gymnasium.backend
import pyrl.sim.maniskill2.backend
import pyrl.sim.maniskill3.backend
import pyrl.sim.multitask  # noqa: F401
