"""`pyrl new`: a task, an expert and a config to start from."""

import argparse
import os
import re
import shlex
from pathlib import Path
from string import Template

from pyrl.cli.options import add_command, user_path
from pyrl.errors import InputError
from pyrl.utils.files import check_writable, short_path, write_text

_GYMNASIUM = {
    "task": '''\
"""Slide a puck to a goal and stop it there. Put your own task in its place."""

import gymnasium as gym
import numpy as np


class ${Name}Env(gym.Env):
    metadata = {"render_modes": ["rgb_array"]}

    # The constructor's arguments are keys of env_cfg.
    def __init__(self, tolerance: float = 0.1, render_mode=None):
        self.tolerance, self.render_mode = tolerance, render_mode
        vector = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = gym.spaces.Dict(position=vector, velocity=vector, goal=vector)
        self.action_space = gym.spaces.Box(-5.0, 5.0, (2,))

    def reset(self, *, seed=None, options=None):
        # Sample everything from self.np_random, so that a seed always gives the same episode.
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action):
        self.velocity = self.velocity + 0.1 * action
        self.position = self.position + 0.1 * self.velocity
        distance = np.linalg.norm(self.goal - self.position)
        success = bool(distance < self.tolerance and np.linalg.norm(self.velocity) < 0.3)
        # pyrl takes the success rate from info["success"].
        return self.observe(), -distance, success, False, {"success": success}

    def observe(self):
        entries = dict(position=self.position, velocity=self.velocity, goal=self.goal)
        return {key: value.astype(np.float32) for key, value in entries.items()}

    def render(self):
        frame = np.full((128, 128, 3), 255, np.uint8)
        for place, colour in ((self.goal, (0, 170, 0)), (self.position, (0, 0, 0))):
            x, y = np.clip(64 + 48 * place, 4, 124).astype(int)
            frame[y - 4 : y + 4, x - 4 : x + 4] = colour
        return frame


gym.register("${task}", ${Name}Env, max_episode_steps=40)
''',
    "expert": '''\
"""A scripted expert, which records the demonstrations."""

import numpy as np

from pyrl.registry import EXPERTS
from pyrl.sim.experts.base import Expert


@EXPERTS.register_module(name="${task}")
class ${Name}Expert(Expert):
    # It is disturbed while it is recorded, so that the demonstrations also show how to recover.
    noise = 0.2

    def act(self, obs):
        # An expert may read anything in the env, and not only what the policy sees.
        puck = self.native
        return np.clip(9 * (puck.goal - puck.position) - 5 * puck.velocity, -5, 5)
''',
    "config": """\
# Records demonstrations, clones them, and goes on with DAPG+PPO. `pyrl configs KEY` explains a key.
_base_ = "_base_/ppo_gymnasium"

custom_imports = dict(imports=["${name}_task", "${name}_expert"])
env_cfg = dict(env_name="${task}", tolerance=0.1)

agent_cfg = dict(
    gamma=0.9,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=40)),
    clone_cfg=dict(steps=500, lr=3e-3),
    # Low exploration noise and learning rate, so that PPO does not undo the cloned policy.
    actor_cfg=dict(head_cfg=dict(init_log_std=-2), optim_cfg=dict(lr=1e-4)),
)

train_cfg = dict(total_steps=4000, n_steps=1000, n_eval=2000, n_checkpoint=2000)
rollout_cfg = dict(num_procs=1, reset_each_iteration=True)
eval_cfg = dict(num=50, num_procs=1, num_videos=1)
""",
}

_MANISKILL2 = {
    "task": '''\
"""Hold the cube above a spot on the ground. Put your own scene, goal and reward in its place."""

import numpy as np
from mani_skill2.envs.pick_and_place.pick_cube import PickCubeEnv
from mani_skill2.utils.registration import register_env
from sapien.core import Pose


@register_env("${task}", max_episode_steps=100)
class ${Name}Env(PickCubeEnv):
    # The constructor's arguments are keys of env_cfg.
    def __init__(self, *args, height: float = 0.15, **kwargs):
        self.height = height
        super().__init__(*args, **kwargs)

    def _initialize_task(self):
        # Sample everything from self._episode_rng, so that a seed always gives the same episode.
        self.goal_pos = np.array([*self._episode_rng.uniform(-0.1, 0.1, 2), self.height])
        self.goal_site.set_pose(Pose(self.goal_pos))
''',
    "expert": '''\
"""A scripted expert, which records the demonstrations."""

import numpy as np

from pyrl.registry import EXPERTS
from pyrl.sim.experts.panda import Move, PandaExpert


@EXPERTS.register_module(name="${task}")
class ${Name}Expert(PandaExpert):
    # It is disturbed while it is recorded, so that the demonstrations also show how to recover.
    noise = 0.2
    hold_steps = 3

    def decide(self):
        # An expert may read anything in the env, and not only what the policy sees.
        cube = self.native.obj.pose.p
        if self.opening < 0.06 and np.linalg.norm(cube - self.hand.p) < 0.025:
            destination = self.native.goal_pos + self.hand.p - cube
            return Move(self.pointing_down(destination, heading=0.0), grip=-1.0)
        return self.reach(cube, heading=0.0, clearance=0.06, tolerance=0.016)
''',
    "config": """\
# Records demonstrations, clones them, and goes on with DAPG+PPO. `pyrl configs KEY` explains a key.
_base_ = "quickstart"

custom_imports = dict(imports=["${name}_task", "${name}_expert"])
env_cfg = dict(env_name="${task}", height=0.15)
""",
}
_TEMPLATES = {"gymnasium": _GYMNASIUM, "maniskill2": _MANISKILL2}


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    new = add_command(subparsers, "new", _new, "write a task, an expert and a config that run at once")
    new.add_argument("folder", type=user_path, metavar="NAME", help="the folder to write them to")
    new.add_argument(
        "--simulator", choices=list(_TEMPLATES), default="gymnasium", help="default: %(default)s"
    )


def _new(args: argparse.Namespace) -> None:
    folder: Path = args.folder
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,49}", folder.name):
        raise InputError(
            f"{str(folder)!r:.200} cannot name a task's modules. Begin with a letter, and use at most 50 "
            "letters, digits, hyphens and underscores, as in push_puck."
        )
    name = folder.name.replace("-", "_")
    camel = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
    # The prefix keeps a name such as pick_cube from taking the place of a registered task.
    words = {"name": name, "Name": camel, "task": f"My{camel}-v0"}
    files = {folder / f"{name}_{part}.py": text for part, text in _TEMPLATES[args.simulator].items()}
    for path in files:
        check_writable(path)
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and may hold your work. Choose another name.")
    for path, text in files.items():
        write_text(path, Template(text).substitute(words))
    print("Wrote:", *(f"  {short_path(path)}" for path in files), "Next:", sep="\n")
    print(f"  {shlex.join(['pyrl', 'run', short_path(folder / f'{name}_config.py')])}")
