"""Registers pyrl's own experts. None of these modules imports a simulator until an expert is made."""

from pyrl.sim.experts import cubes, peg

__all__ = ["cubes", "peg"]
