"""The policy that `actor_cfg` describes: one network and a head, with no memory."""

from torch import Tensor

import pyrl.networks.builtin  # noqa: F401
from pyrl.config.schema import Cfg
from pyrl.networks.actor_critic import build_actor
from pyrl.networks.inputs import TensorObs, keys_read
from pyrl.policies.base import Policy, State
from pyrl.spaces import EnvSpec


class ActorPolicy(Policy):
    def __init__(self, actor_cfg: Cfg, spec: EnvSpec) -> None:
        super().__init__(spec)
        self.actor = build_actor(actor_cfg, spec)
        used = keys_read(self.actor, spec.obs)
        self.inputs = {key: array for key, array in spec.obs.items() if key in used}

    def step(self, obs: TensorObs, state: State, deterministic: bool) -> tuple[Tensor, State]:
        distribution = self.actor.distribution(self.normalize(obs))
        return distribution.mode() if deterministic else distribution.sample(), state
