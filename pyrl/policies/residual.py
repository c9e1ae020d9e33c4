"""A frozen chunked policy, whose every action a small network corrects by a bounded amount."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrl.config.schema import Cfg
from pyrl.networks.actor_critic import build_actor
from pyrl.networks.inputs import TensorObs
from pyrl.policies.base import Policy, State
from pyrl.policies.chunked import ChunkedPolicy
from pyrl.spaces import CRITIC_STATE, STATE, ArraySpec, name_spans


class ResidualPolicy(Policy):
    """To the actor, the base is part of the env: it sees the base's features and action, and acts in ±1."""

    reach: Tensor
    is_trained: Tensor

    def __init__(self, base: ChunkedPolicy, actor_cfg: Cfg, scale: float) -> None:
        super().__init__(base.spec)
        self.base, self.inputs = base.requires_grad_(False), base.inputs
        size = len(base.spec.action_low)
        widths = {"base_features": base.network.encoder.width, "base_action": size}
        obs = {STATE: ArraySpec((sum(widths.values()),), "float32")}
        self.learning_spec = replace(
            base.spec,
            obs=obs | {key: entry for key, entry in base.spec.obs.items() if key == CRITIC_STATE},
            action_low=(-1.0,) * size,
            action_high=(1.0,) * size,
            state_names=name_spans(widths),
        )
        self.actor = build_actor(actor_cfg, self.learning_spec)
        half_range = ((base.bounds[1] - base.bounds[0]) / 2).nan_to_num(posinf=1.0)
        self.register_buffer("reach", scale * half_range, persistent=False)
        # Until then it acts exactly as its base, so that the first score is the clone's.
        self.register_buffer("is_trained", torch.zeros(()))

    def initial_state(self, num_envs: int) -> State:
        return self.base.initial_state(num_envs)

    def step(self, obs: TensorObs, state: State, deterministic: bool) -> tuple[Tensor, State]:
        seen, state = self.see(obs, state)
        return self.corrected(seen, self.is_trained * self.residual(seen, deterministic)), state

    def see(self, obs: TensorObs, state: State) -> tuple[TensorObs, State]:
        """The observation of `learning_spec`, and the base's next state."""
        actions, state = self.base.step(obs, state, True)
        seen = {STATE: torch.cat([state["history"][:, -1], actions], dim=1)}
        return seen | {key: value for key, value in obs.items() if key == CRITIC_STATE}, state

    def residual(self, seen: TensorObs, deterministic: bool) -> Tensor:
        distribution = self.actor.distribution(self.normalize(seen))
        return distribution.mode() if deterministic else distribution.sample()

    def corrected(self, seen: TensorObs, residual: Tensor) -> Tensor:
        actions = seen[STATE][:, -len(self.reach) :] + self.reach * residual.clamp(-1, 1)
        return actions.clamp(self.base.bounds[0], self.base.bounds[1])
