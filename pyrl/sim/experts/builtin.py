"""Registers pyrl's own experts. None of these modules imports a simulator until an expert is made."""

from pyrl.sim.experts import cubes, maniskill3_cubes, peg

__all__ = ["cubes", "maniskill3_cubes", "peg"]
