"""A user's own task and expert, as `custom_imports` brings them into every process."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np

from pyrl.registry import EXPERTS
from pyrl.sim.experts.base import Expert
from tests.toys import Reach

NAME = "NotedReach-v9"


class NotedReach(Reach):
    """Appends to the file `diary` the seed of each episode that it plays."""

    def __init__(self, diary=None, **options):
        super().__init__(**options)
        self.diary = diary

    def step(self, action):
        if self.diary and self.steps == 0:
            with Path(self.diary).open("a") as file:
                file.write(f"{self.episode_seed}\n")
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        self.episode_seed = seed
        return super().reset(seed=seed)


gym.register(NAME, NotedReach, max_episode_steps=12)


def towards_goal(state):
    return np.clip(4 * (state[2:4] - state[:2]), -1, 1)


@EXPERTS.register_module(name=NAME)
class ReachExpert(Expert):
    def act(self, obs):
        return towards_goal(obs["state"])


def write_raw(path, seeds=range(1, 9), spoiled=()):
    """A recording with actions and seeds alone. The `spoiled` episodes claim a success that they lack."""
    from tests.data.demo_samples import write_arrays

    env, arrays, listed = Reach(), {}, []
    for number, seed in enumerate(seeds):
        state, actions, done = env.reset(seed=seed)[0], [], False
        while not done:
            actions.append(towards_goal(state))
            state, _, done, _, _ = env.step(actions[-1])
        arrays[f"traj_{number}/actions"] = np.float32(actions) * (-1 if seed in spoiled else 1)
        arrays[f"traj_{number}/success"] = np.arange(len(actions)) == len(actions) - 1
        listed.append({"episode_id": number, "episode_seed": seed})
    write_arrays(path, arrays)
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": NAME}, "episodes": listed}))
    return path
