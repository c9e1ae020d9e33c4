"""A policy for which there is no env to ask for the observation's shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from pyrl.errors import InputError
from pyrl.policies.actor import Policy
from pyrl.policies.user_obs import describe_batch
from pyrl.spaces import Array, EnvSpec


class DeferredPolicy(Policy):
    """Becomes the policy that `build` makes for the first observation that fits its weights."""

    def __init__(
        self, build: Callable[[EnvSpec], Policy], low: Sequence[float], high: Sequence[float], cause: object
    ) -> None:
        nn.Module.__init__(self)
        self._build, self._bounds, self._cause = build, (tuple(low), tuple(high)), str(cause)

    def __getattr__(self, name: str) -> Any:
        if name in ("spec", "inputs", "actor", "normalizer") and "spec" not in vars(self):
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
            Policy.__init__(self, built.actor, built.spec, built.normalizer)
            self.eval()
        return super().act(obs)
