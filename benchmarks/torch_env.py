"""A batched env in torch with the sizes of PickCube-v1's state, and a small part of its cost."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

NAME = "TorchSprings-v9"
HORIZON = 50
_JOINTS, _ACTIONS = 21, 7


class Springs:
    """Coupled, damped joints. One episode in 50 succeeds at each step, so every step has a partial reset."""

    single_action_space = gym.spaces.Box(-1, 1, (_ACTIONS,), np.float32)

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.num_envs = num_envs
        self._state = torch.zeros(num_envs, 2 * _JOINTS, device=device)
        self._motors = torch.randn(_ACTIONS, _JOINTS, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict[str, Tensor]]:
        rows = options["env_idx"] if options else slice(None)
        self._state[rows] = torch.randn_like(self._state[rows])
        return self._state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        positions, speeds = self._state.chunk(2, 1)
        speeds += 0.05 * (actions @ self._motors - positions - speeds)
        positions += 0.05 * speeds
        rewards = 1 - positions.norm(dim=1).tanh()
        success = torch.rand_like(rewards) < 1 / HORIZON
        return self._state, rewards, success, torch.zeros_like(success), {"success": success}

    def close(self) -> None:
        pass


gym.register(NAME, vector_entry_point=Springs, max_episode_steps=HORIZON)
