"""A policy from a checkpoint, for use outside a run."""

import logging
import os
from pathlib import Path

from pyrl.compat.deferred_policy import DeferredPolicy
from pyrl.compat.weights import without_wrapper
from pyrl.config.load import ConfigSource, custom_imports, load_config, required_section
from pyrl.engine.checkpoints import Checkpoint, read_checkpoint
from pyrl.engine.restoring import changed_settings, restore_policy, warn_of_changes
from pyrl.errors import InputError, PyrlError
from pyrl.policies.actor import Policy, build_policy
from pyrl.sim.make import import_user_modules
from pyrl.sim.vec.jobs import describe_env
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import EnvSpec

logger = logging.getLogger(__name__)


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
    agent_cfg = required_section(cfg, "agent_cfg")

    def restored(spec: EnvSpec) -> Policy:
        return restore_policy(build_policy(agent_cfg, spec), stored, path)

    if isinstance(stored, Checkpoint):
        # The env is the checkpoint's own, whatever the config says.
        own_env = {**cfg, "env_cfg": stored.config.get("env_cfg")}
        policy = restored(stored.spec)
        warn_of_changes(changed_settings(stored, own_env, stored.spec, evaluating=False), path)
        return policy
    try:
        spec = describe_env(WorkerSetup(required_section(cfg, "env_cfg"), custom_imports(cfg)))
    except PyrlError as error:
        # Only shapes are needed from the env, and a robot's computer may have no simulator.
        state = without_wrapper(stored.state)
        if "actor.head.lb" not in state or "actor.head.ub" not in state:
            raise
        logger.warning(
            "The policy takes its shapes from the first observation, for want of an env: %s", error
        )
        return DeferredPolicy(
            restored, state["actor.head.lb"].tolist(), state["actor.head.ub"].tolist(), error
        )
    return restored(spec)
