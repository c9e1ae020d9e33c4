"""Observation wrappers for `env_cfg.extra_wrappers`."""
