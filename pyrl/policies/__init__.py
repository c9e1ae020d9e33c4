"""Policies: all that is needed to act."""
