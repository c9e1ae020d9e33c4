"""Reading configs and checking their values."""
