"""Many runs at once: sweeps, and the scoring of finished runs."""
