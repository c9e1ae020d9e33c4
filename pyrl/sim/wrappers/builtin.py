"""Registers pyrl's own wrappers."""

from pyrl.sim.wrappers import peg_offsets, remember_points, thin_cloud

__all__ = ["peg_offsets", "remember_points", "thin_cloud"]
