"""The training loop, evaluation, checkpoints and metrics."""
