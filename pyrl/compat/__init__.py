"""All that knows ManiSkill2-Learn's names."""
