"""Puts the checkpoint that a job starts from into an agent or a policy."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyrl.agents.base import Agent
from pyrl.engine.checkpoints import Checkpoint, ReferenceCheckpoint
from pyrl.engine.job import Start
from pyrl.errors import InputError
from pyrl.networks.policy import Policy
from pyrl.networks.reference_names import load_reference_policy
from pyrl.networks.weights import load_weights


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


def restore_policy(policy: Policy, checkpoint: Checkpoint | ReferenceCheckpoint, source: object) -> Policy:
    with _naming(source):
        if isinstance(checkpoint, Checkpoint):
            load_weights(policy, checkpoint.agent.get("policy", {}), "the policy")
        else:
            load_reference_policy(policy, checkpoint.state)
    return policy.eval()


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
