"""Tiny Gymnasium envs with known answers, which can be told to fail. Simulator processes import this."""

import ctypes
import logging
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from pyrl.registry import WRAPPERS


class Reach(gym.Env):
    """Move a point to a goal. The observation is (position, goal, steps taken / 10).

    `fault` strikes at step `fault_at` of a process's life: every time, or only until `fault_file` exists.
    """

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(
        self, render_mode=None, delay=0.0, fault=None, fault_at=5, fault_file=None, points=0, warning=None
    ):
        if warning:
            logging.getLogger("pyrl.camera").warning(warning)
        self.render_mode, self.delay, self.points = render_mode, delay, points
        self.fault, self.fault_at, self.fault_file = fault, fault_at, fault_file
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float32)
        if points:
            xyz = gym.spaces.Box(-np.inf, np.inf, (points, 3), np.float32)
            rgb = gym.spaces.Box(0, 255, (points, 3), np.uint8)
            self.observation_space = gym.spaces.Dict(xyz=xyz, rgb=rgb, state=self.observation_space)
        self.lifetime = 0
        self.hoard = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.lifetime += 1
        self.steps += 1
        time.sleep(self.delay) if self.delay else None
        fault = self.strike() if self.lifetime == self.fault_at else None
        self.position = self.position + 0.25 * np.clip(action, -1, 1)
        distance = float(np.linalg.norm(self.goal - self.position))
        obs = self.observe() * np.nan if fault == "nan_obs" else self.observe()
        reward = np.nan if fault == "nan_reward" else -distance
        return obs, reward, distance < 0.15, False, {"success": distance < 0.15}

    def observe(self):
        state = np.array([*self.position, *self.goal, self.steps / 10], np.float32)
        if not self.points:
            return state
        xyz = np.append(self.goal - self.position, 0) + self.np_random.normal(0, 0.01, (self.points, 3))
        return {
            "xyz": xyz.astype(np.float32),
            "rgb": np.full((self.points, 3), 200, np.uint8),
            "state": state,
        }

    def render(self):
        frame = np.zeros((32, 32, 3), np.uint8)
        for channel, place in enumerate((self.position, self.goal)):
            frame[(*np.clip(place * 8 + 16, 0, 31).astype(int), channel)] = 255
        return frame

    def strike(self):
        if self.fault_file:
            try:
                Path(self.fault_file).touch(exist_ok=False)
            except FileExistsError:
                return None
        if self.fault == "raise":
            raise RuntimeError("the gripper fell off")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "leak":
            self.hoard.append(np.ones(50_000_000))
            time.sleep(2)
        if self.fault == "freeze":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        return self.fault


class MirroredReach(Reach):
    """It looks the same, but each action has the opposite effect."""

    def step(self, action):
        return super().step(-action)


class WiderReach(Reach):
    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)

    def observe(self):
        return np.append(super().observe(), np.float32(7))


for task in (Reach, MirroredReach, WiderReach):
    gym.register(f"{task.__name__}-v9", task, max_episode_steps=12)


@WRAPPERS.register_module()
class HideTheState(gym.ObservationWrapper):
    """The policy sees only the way to the goal."""

    def __init__(self, env):
        super().__init__(env)
        offset = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(offset=offset, critic_only_state=env.observation_space)

    def observation(self, state):
        return {"offset": state[2:4] - state[:2], "critic_only_state": state}


def step_once(env, item):
    env.reset(item)
    env.step(np.zeros(2))
    return item


def surroundings(env, item):
    variables = ("CUDA_VISIBLE_DEVICES", "DISPLAY", "OMP_NUM_THREADS")
    return (*map(os.environ.get, variables), "torch" in sys.modules)


def write_reach_demos(path, episodes=6, env_name="Reach-v9", **env_options):
    """Scripted demonstrations that head straight for the goal."""
    from pyrl.data.formats.writing import Episode, write_demos
    from pyrl.sim.make import make_env

    env = make_env(dict(env_name=env_name, **env_options))
    spec, sign = env.spec, -1 if env_name.startswith("Mirrored") else 1

    def play(seed):
        observations, actions, steps = [env.reset(seed)], [], []
        while not steps or not (steps[-1].terminated or steps[-1].truncated):
            state = observations[-1]["state"]
            actions.append(np.clip(4 * sign * (state[2:4] - state[:2]), -1, 1))
            steps.append(env.step(actions[-1]))
            observations.append(steps[-1].obs)
        obs = {key: np.stack([each[key] for each in observations]) for key in spec.obs}
        dones = np.array([step.terminated for step in steps])
        return Episode(
            obs, np.stack(actions), np.array([step.reward for step in steps]), dones, dones, seed=seed
        )

    write_demos(Path(path), spec, map(play, range(episodes)))
    return str(path)
