"""One task in two forms: a plain Gymnasium env, and thousands of instances in torch tensors."""

import itertools

import gymnasium as gym
import numpy as np

NAME = "Slide-v9"
HORIZON = 8
ACTIONS = gym.spaces.Box(-1, 1, (2,), np.float32)


def listed_start(index, lifetime):
    """A start that both forms can work out, from an env's number and the steps that it has ever taken."""
    return (index * 37 + lifetime * 11) % 29 / 14 - 1, (index * 17 + lifetime * 5) % 23 / 11 - 1


def outcome(state):
    """The state is a position and the steps taken. The goal is the origin."""
    distance = abs(state[..., :2]).sum(-1)
    return -distance, distance < 0.2, {"success": distance < 0.2, "distance": distance}


class Slide(gym.Env):
    _built = itertools.count()
    action_space = ACTIONS
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, listed=False, fault=None):
        self.listed, self.index, self.lifetime = listed, next(self._built), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start = listed_start(self.index, self.lifetime) if self.listed else self.np_random.uniform(-1, 1, 2)
        self.state = np.array([*start, 0], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.lifetime += 1
        self.state += np.append(0.25 * action.clip(-1, 1), 1)
        reward, terminated, info = outcome(self.state)
        return self.state.copy(), reward, terminated, False, info


class BatchedSlide:
    """Like a GPU simulator, it returns its own buffers, and a reset overwrites them."""

    single_action_space = ACTIONS

    def __init__(self, num_envs, device, listed=False, fault=None):
        import torch

        self.torch, self.num_envs, self.listed, self.fault = torch, num_envs, listed, fault
        self.state = torch.zeros(num_envs, 4 if fault == "shape" else 3, device=device)
        self.rewards = torch.zeros(num_envs, device=device)
        self.terminated = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.lifetime = 0

    def reset(self, *, seed=None, options=None):
        torch, device = self.torch, self.state.device
        rows = options["env_idx"] if options else torch.arange(self.num_envs, device=device)
        self.state[rows], self.rewards[rows], self.terminated[rows] = 0, 0, False
        if self.listed:
            self.state[rows, :2] = torch.stack(listed_start(rows, self.lifetime), 1)
        else:
            self.state[rows, :2] = 2 * torch.rand(len(rows), 2, device=device) - 1
        return self.state.numpy() if self.fault == "numpy" else self.state, {}

    def step(self, actions):
        self.lifetime += 1
        self.state[:, :2] += 0.25 * actions.clamp(-1, 1)
        self.state[:, 2] += 1
        self.rewards[:], self.terminated[:], info = outcome(self.state)
        if self.fault == "nan" and self.lifetime == HORIZON:
            self.state[-1, 0] = np.nan
        return self.state, self.rewards, self.terminated, self.torch.zeros_like(self.terminated), info

    def close(self):
        pass


gym.register(NAME, Slide, vector_entry_point=BatchedSlide, max_episode_steps=HORIZON)
