"""A policy from a checkpoint, for use outside a run."""

import os
from pathlib import Path

from pyrl.config.load import ConfigSource, custom_imports, load_config, required_section
from pyrl.engine.checkpoints import Checkpoint, read_checkpoint
from pyrl.engine.restoring import restore_policy
from pyrl.errors import InputError
from pyrl.networks.policy import Policy, build_policy
from pyrl.sim.imports import import_user_modules
from pyrl.sim.jobs import describe_env
from pyrl.sim.worker import WorkerSetup


def load_policy(checkpoint: str | os.PathLike[str], config: ConfigSource | None = None) -> Policy:
    path = Path(checkpoint).expanduser()
    stored = read_checkpoint(path)
    if config is not None:
        cfg = load_config(config)
        import_user_modules(custom_imports(cfg))
    elif isinstance(stored, Checkpoint):
        # Its custom_imports are not followed: a checkpoint must not be able to run code.
        cfg = dict(stored.config)
    else:
        raise InputError(
            f"{path} is a ManiSkill2-Learn checkpoint, which does not describe its network. "
            "Give its config too: a path, or a dict with agent_cfg and env_cfg."
        )
    if isinstance(stored, Checkpoint):
        spec = stored.spec
    else:
        spec = describe_env(WorkerSetup(required_section(cfg, "env_cfg"), custom_imports(cfg)))
    return restore_policy(build_policy(required_section(cfg, "agent_cfg"), spec), stored, path)
