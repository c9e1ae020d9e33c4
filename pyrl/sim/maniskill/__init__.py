"""What the back ends of ManiSkill2 and ManiSkill3 have in common."""
