"""The policy: all that is needed to act, and nothing that is only needed to learn."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import pyrl.networks.builtin  # noqa: F401
from pyrl.config.schema import Cfg, check_value, invalid, key_path
from pyrl.networks.actor_critic import ContinuousActor, build_actor
from pyrl.networks.inputs import TensorObs, keys_read
from pyrl.networks.running_stats import ObsNormalizer
from pyrl.policies.user_obs import checked_obs
from pyrl.spaces import Array, EnvSpec


class Policy(nn.Module):
    def __init__(
        self, actor: ContinuousActor, spec: EnvSpec, normalizer: ObsNormalizer | None = None
    ) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.actor = actor
        self.spec = spec
        used = keys_read(actor, spec.obs)
        # The observation entries that the action depends on.
        self.inputs = {key: array for key, array in spec.obs.items() if key in used}

    def normalize(self, obs: TensorObs) -> TensorObs:
        return obs if self.normalizer is None else self.normalizer(obs)

    def forward(self, obs: TensorObs) -> Tensor:
        """The deterministic action."""
        return self.actor(self.normalize(obs))

    @torch.no_grad()
    def choose(self, obs: TensorObs, sample: bool = False) -> Tensor:
        distribution = self.actor.distribution(self.normalize(obs))
        return distribution.sample() if sample else distribution.mode()

    def act(self, obs: Array | Mapping[str, Any]) -> Array:
        """Deterministic actions for a batch of NumPy observations; a plain array is the state.

        A cloud may have any number of points, with colours as floats in [0, 1] or as bytes.
        """
        device = next(self.parameters()).device
        tensors = {
            key: torch.tensor(value, device=device) for key, value in checked_obs(obs, self.inputs).items()
        }
        was_training = self.training
        try:
            return self.eval().choose(tensors).cpu().numpy()
        finally:
            self.train(was_training)


def build_policy(agent_cfg: Cfg, spec: EnvSpec) -> Policy:
    """An untrained policy on the CPU. Of `agent_cfg` it reads only `actor_cfg` and `obs_norm`."""
    # An agent that is being built from a config is already inside that section.
    section = "" if key_path("") else "agent_cfg."
    if "actor_cfg" not in agent_cfg:
        raise invalid(f"{section}actor_cfg", "is missing. Add it to the config.")
    actor = build_actor(agent_cfg["actor_cfg"], spec, f"{section}actor_cfg")
    if not check_value(agent_cfg.get("obs_norm", False), bool, key_path(f"{section}obs_norm")):
        return Policy(actor, spec)
    normalizer = ObsNormalizer(spec)
    if not normalizer.widths:
        raise invalid(
            f"{section}obs_norm", "is True, but this env's observation has no vector. Set it to False."
        )
    return Policy(actor, spec, normalizer)
