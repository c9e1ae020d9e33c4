"""Registers pyrl's own wrappers."""

from pyrl.sim.wrappers import clouds, peg_offsets

__all__ = ["clouds", "peg_offsets"]
