"""Puts the checkpoint that a job starts from into an agent or a policy."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyrl.agents.base import Agent
from pyrl.compat.weights import load_reference_policy
from pyrl.config.schema import Cfg
from pyrl.config.text import differences
from pyrl.engine.checkpoints import Checkpoint, ReferenceCheckpoint
from pyrl.engine.job import Start
from pyrl.errors import InputError
from pyrl.networks.weights import load_weights
from pyrl.policies.actor import Policy
from pyrl.spaces import EnvSpec, with_unset_changes

logger = logging.getLogger(__name__)

# As the env itself reports them, which shows a changed default or another choice of "auto" too.
_REPORTED_BY_THE_ENV = (
    *("env_name", "control_mode", "obs_mode", "obs_frame", "n_points", "n_goal_points"),
    *("camera_backend", "camera_cfgs", "extra_wrappers"),
)


class PartialCheckpoint(ReferenceCheckpoint):
    """What is left after `--resume-keys-map` dropped entries. Training starts the rest afresh."""


def restore_agent(agent: Agent, start: Start) -> None:
    with _naming(start.source):
        if isinstance(start.checkpoint, Checkpoint):
            agent.load_state_dict(start.checkpoint.agent)
        elif start.checkpoint is not None:
            agent.load_reference_state(
                start.checkpoint.state, isinstance(start.checkpoint, PartialCheckpoint)
            )
    if start.checkpoint is not None and not start.continues:
        agent.begin_new_run()


def restore_policy(policy: Policy, checkpoint: Checkpoint | ReferenceCheckpoint, source: object) -> Policy:
    with _naming(source):
        if isinstance(checkpoint, Checkpoint):
            load_weights(policy, checkpoint.agent.get("policy", {}), "the policy")
        else:
            load_reference_policy(policy, checkpoint.state)
    return policy.eval()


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
    now = _env_and_policy(cfg, evaluating)
    # What the run's own evaluations changed in the env is no news.
    trained, scored = (differences(_env_and_policy(checkpoint.config, e), now) for e in (False, evaluating))
    return reported | {
        key: values
        for key, values in scored.items()
        if key in trained and ".".join(key.split(".")[:2]) not in reported
    }


def changed_identity(checkpoint: Checkpoint, spec: EnvSpec) -> dict[str, list[Any]]:
    both = with_unset_changes(checkpoint.spec.identity), with_unset_changes(spec.identity)
    pairs = {f"env_cfg.{key}": [identity.get(key) for identity in both] for key in _REPORTED_BY_THE_ENV}
    return {key: pair for key, pair in pairs.items() if None not in pair and pair[0] != pair[1]}


def _env_and_policy(cfg: Cfg, evaluating: bool) -> Cfg:
    agent_cfg, eval_cfg = cfg.get("agent_cfg") or {}, (evaluating and cfg.get("eval_cfg")) or {}
    env_cfg = {"type": "gym", **(cfg.get("env_cfg") or {}), **(eval_cfg.get("env_cfg") or {})}
    actor_cfg = {
        key: value for key, value in (agent_cfg.get("actor_cfg") or {}).items() if key != "optim_cfg"
    }
    policy = {"actor_cfg": actor_cfg, "obs_norm": agent_cfg.get("obs_norm", False)}
    return {"env_cfg": env_cfg, "agent_cfg": policy}


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
