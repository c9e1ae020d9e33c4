"""Follows a recorded hand path again, faster and from new starts, with no knowledge of the task."""
