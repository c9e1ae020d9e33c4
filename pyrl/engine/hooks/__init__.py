"""Hooks: the interface, and the loggers, diagnosis and curriculum that are written against it."""
