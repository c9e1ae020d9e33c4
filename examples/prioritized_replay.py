"""Prioritised experience replay (Schaul et al., 2016) as a replay buffer of your own.

Run it with `pyrl run examples/prioritized_replay_config.py`.
"""

from dataclasses import replace

import torch

import pyrl
from pyrl.registry import BUFFERS


@BUFFERS.register_module()
class PrioritizedReplay(pyrl.ReplayBuffer):
    """Samples a transition with a probability in proportion to (|TD error| + eps) ** alpha."""

    def __init__(self, capacity, spec, device, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6):
        super().__init__(capacity, spec, device)
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self.priorities = torch.ones(capacity, dtype=torch.float64)
        self.max_priority = 1.0

    def add(self, rollout: pyrl.Rollout) -> torch.Tensor:
        indices = super().add(rollout)
        # A new transition has no TD error yet, so it is made likely to be sampled soon.
        self.priorities[indices] = self.max_priority
        return indices

    def sample(self, count: int) -> pyrl.Batch:
        # One pass over the priorities. A sum tree would be faster for millions of transitions.
        totals = self.priorities[: len(self)].cumsum(0)
        indices = torch.searchsorted(totals, totals[-1] * torch.rand(count, dtype=torch.float64))
        # These weights correct the bias of the sampling: in full with beta=1.
        weights = self.priorities[indices] ** -self.beta
        weights = (weights / weights.max()).to(self.device, torch.float32)
        return replace(self.gather(indices), weights=weights, indices=indices)

    def update_priorities(self, indices: torch.Tensor, errors: torch.Tensor) -> None:
        priorities = (errors.detach().cpu().double() + self.eps) ** self.alpha
        self.priorities[indices.cpu()] = priorities
        self.max_priority = max(self.max_priority, priorities.max().item())

    def state_dict(self) -> dict:
        own = {"priorities": self.priorities[self.indices()], "max_priority": self.max_priority}
        return super().state_dict() | own

    def load_state_dict(self, state: dict) -> None:
        super().load_state_dict(state)
        # Both lists are oldest first, and a smaller buffer keeps only the latest transitions.
        saved = state["priorities"]
        self.priorities[self.indices()] = saved[len(saved) - len(self) :]
        self.max_priority = state["max_priority"]
