"""Storage for rollouts, replay and demonstrations."""
