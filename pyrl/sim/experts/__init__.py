"""Scripted policies that record demonstrations. They read the simulator's true state."""
