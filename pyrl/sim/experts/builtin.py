"""Registers pyrl's own experts. None of these modules imports a simulator until an expert is made."""

from pyrl.sim.experts import maniskill2, maniskill3

__all__ = ["maniskill2", "maniskill3"]
