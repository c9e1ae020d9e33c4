"""The policy of a ManiSkill2-Learn checkpoint, which does not record the observation's shapes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from pyrl.compat.checkpoint import ReferenceCheckpoint
from pyrl.compat.weights import with_reference_names
from pyrl.config.load import custom_imports, required_section
from pyrl.config.schema import Cfg
from pyrl.errors import InputError, PyrlError
from pyrl.policies.actor import ActorPolicy
from pyrl.policies.base import Policy
from pyrl.policies.user_obs import describe_batch
from pyrl.sim.vec.jobs import describe_env
from pyrl.sim.vec.setup import WorkerSetup
from pyrl.spaces import Array, EnvSpec

logger = logging.getLogger(__name__)


def policy_for_env(build: Callable[[EnvSpec], Policy], cfg: Cfg, checkpoint: ReferenceCheckpoint) -> Policy:
    try:
        spec = describe_env(WorkerSetup(required_section(cfg, "env_cfg"), custom_imports(cfg)))
    except PyrlError as error:
        # Only shapes are needed from the env, and a robot's computer may have no simulator.
        state = with_reference_names(checkpoint.state)
        if "actor.head.lb" not in state or "actor.head.ub" not in state:
            raise
        logger.warning(
            "The policy takes its shapes from the first observation, for want of an env: %s", error
        )
        return DeferredPolicy(build, state["actor.head.lb"].tolist(), state["actor.head.ub"].tolist(), error)
    return build(spec)


class DeferredPolicy(ActorPolicy):
    """Becomes the policy that `build` makes for the first observation that fits its weights."""

    def __init__(
        self, build: Callable[[EnvSpec], Policy], low: Sequence[float], high: Sequence[float], cause: object
    ) -> None:
        nn.Module.__init__(self)
        self._build, self._bounds, self._cause = build, (tuple(low), tuple(high)), str(cause)

    def __getattr__(self, name: str) -> Any:
        if name in ("spec", "inputs", "actor", "normalizer", "_preprocessor") and "spec" not in vars(self):
            raise InputError(f"The policy's shapes are unknown, since its env cannot be built: {self._cause}")
        return super().__getattr__(name)

    def act(self, obs: Array | Mapping[str, Any]) -> Array:
        if "spec" not in vars(self):
            entries = describe_batch(obs)
            if not entries or any(not entry.shape or 0 in entry.shape for entry in entries.values()):
                raise InputError(
                    "Each entry of the observation must have a batch axis and some values. "
                    "For a single observation, add the batch axis with [None]."
                )
            built = self._build(EnvSpec(entries, *self._bounds))
            vars(self).update(vars(built))
        return super().act(obs)
