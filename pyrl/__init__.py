"""Robot manipulation policies from demonstrations plus reinforcement learning."""

__version__ = "0.1.0"
