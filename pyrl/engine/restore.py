"""Puts a checkpoint into an algorithm or a policy, and says what has changed since it was written."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pyrl.agents.base import Algorithm
from pyrl.agents.build import build_policy, find_algorithm, parse_agent_cfg
from pyrl.compat.checkpoint import ReferenceCheckpoint, load_reference_algorithm
from pyrl.compat.config import history_keys
from pyrl.compat.deferred_policy import policy_for_env
from pyrl.compat.weights import load_reference_policy
from pyrl.config.load import ConfigSource, custom_imports, load_config, required_section
from pyrl.config.schema import Cfg, no_effect
from pyrl.config.text import differences
from pyrl.engine.checkpoint import Checkpoint, RunProgress, read_checkpoint
from pyrl.errors import InputError
from pyrl.networks.pretrained import architectures_from
from pyrl.networks.weights import load_weights
from pyrl.policies.actor import ActorPolicy
from pyrl.policies.base import Policy
from pyrl.registry import AGENTS, entries
from pyrl.sim.make import import_user_modules
from pyrl.spaces import EnvSpec, with_unset_changes

logger = logging.getLogger(__name__)

# As the env itself reports them, which shows a changed default or another choice of "auto" too.
_REPORTED_BY_THE_ENV = (
    *("env_name", "control_mode", "obs_mode", "obs_frame", "n_points", "n_goal_points"),
    *("camera_backend", "camera_cfgs", "extra_wrappers", "point_sampling"),
)
# A head's tensors that set its spread, and the keys that they start from.
_SPREAD_KEYS = {"log_std": "init_log_std", "noise_std": "noise_std"}


@dataclass(frozen=True)
class Start:
    """Where a run begins."""

    progress: RunProgress
    checkpoint: Checkpoint | ReferenceCheckpoint | None = None
    source: Path | None = None
    # The checkpoint's own run goes on, rather than a new one starting from its weights.
    continues: bool = False

    @property
    def continued(self) -> Checkpoint | None:
        return self.checkpoint if self.continues and isinstance(self.checkpoint, Checkpoint) else None


def stored_architectures(checkpoint: object) -> AbstractContextManager[None]:
    return architectures_from(checkpoint.agent.get("policy") if isinstance(checkpoint, Checkpoint) else None)


def restore_algorithm(algorithm: Algorithm, start: Start) -> None:
    if start.checkpoint is None:
        return
    configured = _spread(algorithm.policy)
    with _naming(start.source):
        if isinstance(start.checkpoint, Checkpoint):
            algorithm.load_state_dict(start.checkpoint.agent)
        else:
            load_reference_algorithm(algorithm, start.checkpoint)
    if not start.continues:
        replaced = [name for name, value in _spread(algorithm.policy).items() if value != configured[name]]
        no_effect(
            *(f"agent_cfg.actor_cfg.head_cfg.{_SPREAD_KEYS[name]}" for name in replaced),
            because="the checkpoint's spread is used. To use the config's, add --resume-keys-map "
            "'actor.head.(log|noise)_std=None'",
            cfg={"agent_cfg": dict(algorithm.cfg)},
        )
        algorithm.begin_new_run()


def _spread(policy: Policy) -> dict[str, Any]:
    head = policy.actor.head.state_dict() if isinstance(policy, ActorPolicy) else {}
    return {name: head[name].tolist() for name in _SPREAD_KEYS if name in head}


def restore_policy(policy: Policy, checkpoint: Checkpoint | ReferenceCheckpoint, source: object) -> Policy:
    with _naming(source):
        if isinstance(checkpoint, Checkpoint):
            load_weights(policy, checkpoint.agent.get("policy", {}), "the policy")
        else:
            load_reference_policy(policy, checkpoint.state)
    return policy.eval()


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
    algorithm, agent_cfg = _policy_builder(required_section(cfg, "agent_cfg"), stored, path)

    def restored(spec: EnvSpec) -> Policy:
        parsed, _ = parse_agent_cfg(algorithm, history_keys(cfg, algorithm) | dict(agent_cfg), spec)
        with stored_architectures(stored):
            policy = restore_policy(build_policy(algorithm, parsed, spec), stored, path)
        env_cfg = (stored.config if isinstance(stored, Checkpoint) else cfg).get("env_cfg") or {}
        policy.relative_poses = bool(env_cfg.get("relative_poses"))
        return policy

    if not isinstance(stored, Checkpoint):
        return policy_for_env(restored, cfg, stored)
    policy = restored(stored.spec)
    # The env is the checkpoint's own, whatever the config says.
    own_env = {**cfg, "env_cfg": stored.config.get("env_cfg")}
    warn_of_changes(changed_settings(stored, own_env, stored.spec, evaluating=False), path)
    return policy


class _ActorAlone(Algorithm):
    class Config(Algorithm.Config):
        actor_cfg: Cfg


def _policy_builder(agent_cfg: Cfg, stored: Any, path: Path) -> tuple[type[Algorithm], Cfg]:
    """A policy that `actor_cfg` describes is built without its algorithm, which need not be installed."""
    if not isinstance(stored, Checkpoint) or stored.agent.get("has_plain_actor", True):
        return _ActorAlone, {key: agent_cfg[key] for key in ("actor_cfg", "obs_norm") if key in agent_cfg}
    if (name := agent_cfg.get("type")) not in list(entries(AGENTS)):
        raise InputError(
            f"The policy in {path} is built by {name}, which is not registered. Import the module that "
            "defines it first, or give a config whose custom_imports names it: a checkpoint runs no code."
        )
    return find_algorithm(agent_cfg), agent_cfg


def warn_of_changes(changes: dict[str, list[Any]], source: object) -> None:
    """Trying a policy on another task is legitimate, but must not happen unnoticed."""
    for key, (trained, now) in changes.items():
        logger.warning("%s was trained with %s=%r, but it is now %r.", source, key, trained, now)


def warn_of_other_bounds(checkpoint: Checkpoint, spec: EnvSpec, source: object) -> None:
    """A head keeps the bounds among its weights, so that it goes on acting as it was trained to."""
    trained, now = ((each.action_low, each.action_high) for each in (checkpoint.spec, spec))
    if trained != now and len(trained[0]) == len(now[0]):
        logger.warning(
            "%s keeps its actions between %s and %s, though the bounds are now %s and %s.",
            source,
            *trained,
            *now,
        )


def changed_settings(
    checkpoint: Checkpoint, cfg: Cfg, spec: EnvSpec, evaluating: bool
) -> dict[str, list[Any]]:
    """The keys of the env and the policy that differ from the checkpoint's, each with both values."""
    reported = changed_identity(checkpoint, spec)
    stored, base_cfg = checkpoint.config, (cfg.get("agent_cfg") or {}).get("base_cfg")
    if base_cfg and not checkpoint.agent.get("policy", {}).get("is_trained"):
        # The checkpoint gives only the policy that a residual corrects.
        cfg = {**cfg, "agent_cfg": base_cfg}
        stored = {**stored, "agent_cfg": stored["agent_cfg"].get("base_cfg", stored["agent_cfg"])}
    settings = partial(_env_and_policy, has_plain_actor=checkpoint.agent.get("has_plain_actor", True))
    now = settings(cfg, evaluating)
    # What the run's own evaluations changed in the env is no news.
    trained, scored = (differences(settings(stored, e), now) for e in (False, evaluating))
    return reported | {
        key: values
        for key, values in scored.items()
        if key in trained and ".".join(key.split(".")[:2]) not in reported
    }


def changed_identity(checkpoint: Checkpoint, spec: EnvSpec) -> dict[str, list[Any]]:
    both = with_unset_changes(checkpoint.spec.identity), with_unset_changes(spec.identity)
    pairs = {f"env_cfg.{key}": [identity.get(key) for identity in both] for key in _REPORTED_BY_THE_ENV}
    return {key: pair for key, pair in pairs.items() if None not in pair and pair[0] != pair[1]}


def _env_and_policy(cfg: Cfg, evaluating: bool, has_plain_actor: bool) -> Cfg:
    agent_cfg, eval_cfg = cfg.get("agent_cfg") or {}, (evaluating and cfg.get("eval_cfg")) or {}
    env_cfg = {"type": "gym", **(cfg.get("env_cfg") or {}), **(eval_cfg.get("env_cfg") or {})}
    actor_cfg = {
        key: value for key, value in (agent_cfg.get("actor_cfg") or {}).items() if key != "optim_cfg"
    }
    policy = {"actor_cfg": actor_cfg, "obs_norm": agent_cfg.get("obs_norm", False)}
    if not has_plain_actor:
        # Any key of its own may shape a user's policy.
        common = {"demo_replay_cfg", "optim_cfg", *Algorithm.Config.model_fields}
        policy = {key: value for key, value in agent_cfg.items() if key not in common} | policy
    return {"env_cfg": env_cfg, "agent_cfg": policy}


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
