"""The adapter for ManiSkill2 tasks."""
