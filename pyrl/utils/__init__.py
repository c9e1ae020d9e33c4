"""Files, processes, logs, progress, seeds and video: what any layer may use."""
