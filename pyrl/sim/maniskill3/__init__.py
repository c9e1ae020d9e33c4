"""The adapter for ManiSkill3."""
