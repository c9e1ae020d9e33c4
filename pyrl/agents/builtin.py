"""Importing this registers pyrl's own agents."""

from pyrl.agents import bc, gail, ppo, sac  # noqa: F401
