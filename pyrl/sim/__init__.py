"""Environments and the processes that run them."""
