"""Demonstration files in every layout that pyrl knows. Nothing here imports torch or a simulator."""
