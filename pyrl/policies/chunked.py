"""A policy that reads a history of observations, predicts a chunk of actions, and takes them one by one."""

from typing import Any

import torch
from torch import Tensor, nn

from pyrl.networks.inputs import TensorObs
from pyrl.networks.obs_encoder import ObsEncoder, Scaler
from pyrl.policies.base import Policy, State
from pyrl.spaces import EnvSpec


class ChunkModel(nn.Module):
    """What a method adds. Features are (N, obs_steps, width), and chunks (N, action_steps, size), scaled."""

    def loss(self, features: Tensor, chunks: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        raise NotImplementedError

    def predict(self, features: Tensor, plan: Tensor | None) -> Tensor:
        """`plan` counts each episode's earlier predictions, and decides any noise. With None, sample."""
        raise NotImplementedError


class ChunkNetwork(nn.Module):
    def __init__(
        self, encoder: ObsEncoder, model: ChunkModel, action_size: int, origin_key: str | None
    ) -> None:
        super().__init__()
        self.encoder, self.model, self.actions = encoder, model, Scaler(action_size)
        self._origin_key = origin_key

    def origin(self, obs: TensorObs) -> Tensor | float:
        """What chunks are measured from, as (N, 1, size). Of a history, the newest step counts."""
        if self._origin_key is None:
            return 0.0
        entry = obs[self._origin_key]
        return (entry[:, None] if entry.ndim == 2 else entry[:, -1:])[..., : len(self.actions.scale)].float()

    def encode(self, obs: TensorObs, obs_steps: int) -> Tensor:
        """Of a batch of demonstrations, which has an axis for the history unless `obs_steps` is 1."""
        if obs_steps > 1:
            obs = {key: value.flatten(0, 1) for key, value in obs.items()}
        return self.encoder(obs).unflatten(0, (-1, obs_steps))


class ChunkedPolicy(Policy):
    """The history is kept as features, so each observation is encoded once, whatever its number of points."""

    normalizes_itself = True
    bounds: Tensor

    def __init__(self, spec: EnvSpec, network: ChunkNetwork, cfg: Any) -> None:
        super().__init__(spec)
        self.network, self.inputs = network, network.encoder.inputs
        self._obs_steps, self._past, self._execute = cfg.obs_steps, cfg.past_actions, cfg.steps_to_execute
        self._ensemble = cfg.temporal_ensemble
        self._queued = self._execute if self._ensemble is None else cfg.action_steps - self._past
        self.register_buffer("bounds", torch.tensor([spec.action_low, spec.action_high]))

    def initial_state(self, num_envs: int) -> State:
        state = {
            "history": torch.zeros(num_envs, self._obs_steps, self.network.encoder.width),
            "queue": torch.zeros(num_envs, self._queued, *self.spec.action.shape),
            "steps": torch.zeros(num_envs, dtype=torch.int64),
        }
        # How many predictions each queued action is the mean of.
        return state if self._ensemble is None else state | {"votes": torch.zeros(num_envs, self._queued, 1)}

    def step(self, obs: TensorObs, state: State, deterministic: bool) -> tuple[Tensor, State]:
        steps, queue = state["steps"], state["queue"]
        newest = self.network.encoder(obs)[:, None]
        # As in the samples, an episode's first observation stands in for those before it.
        history = torch.where(
            steps[:, None, None] == 0, newest, torch.cat([state["history"][:, 1:], newest], 1)
        )
        is_due = (steps % self._execute == 0)[:, None, None]
        planned = self._plan_if_due(history, steps // self._execute, queue, is_due, deterministic)
        planned = planned + self.network.origin(obs)
        following = {"history": history, "steps": steps + 1}
        if self._ensemble is None:
            queue = torch.where(is_due, planned, queue)
        else:
            queue = torch.where(is_due, queue.lerp(planned, self._share(state["votes"])), queue)
            following["votes"] = _advanced(state["votes"] + is_due)
        return queue[:, 0].clamp(self.bounds[0], self.bounds[1]), following | {"queue": _advanced(queue)}

    def _plan_if_due(
        self, history: Tensor, plan: Tensor, queue: Tensor, is_due: Tensor, deterministic: bool
    ) -> Tensor:
        shape = (self._queued, *self.spec.action.shape)

        def predicted(history: Tensor, plan: Tensor) -> Tensor:
            chunks = self.network.model.predict(history, plan if deterministic else None)
            return self.network.actions.undo(chunks[:, self._past : self._past + self._queued]).contiguous()

        # On a GPU, asking whether any env is due would cost more than replaying the CUDA graph.
        if self._execute == 1 or not queue.is_cpu:
            return predicted(history, plan)
        if not torch.compiler.is_compiling():
            return predicted(history, plan) if is_due.any() else queue
        # Both branches take their batch size from `history`, or an export would hold it to be unknown.
        return torch.cond(
            is_due.any(),
            lambda history, plan: predicted(history, plan.expand(history.shape[0])),
            lambda history, _: history.new_zeros(history.shape[0], *shape),
            (history, plan),
        )

    def _share(self, votes: Tensor) -> Tensor:
        """Of the newest prediction, where prediction i, counted from the oldest, weighs exp(-m i)."""
        earlier = torch.arange(self._queued, device=votes.device)
        total = ((-self._ensemble * earlier).exp() * (earlier <= votes)).sum(-1, keepdim=True)
        return (-self._ensemble * votes).exp() / total


def _advanced(queue: Tensor) -> Tensor:
    return torch.cat([queue[:, 1:], torch.zeros_like(queue[:, :1])], dim=1)
