"""Drives stock ManiSkill2 with a file from `pyrl export CKPT policy.onnx --raw`. It needs no pyrl or torch.

python deploy_onnx.py policy.onnx --episodes 50
"""

import argparse
import json
from functools import reduce
from operator import getitem
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime


class OnnxPolicy:
    def __init__(self, path):
        self.description = json.loads(Path(f"{path}.json").read_text())
        # A single observation is too little work to share among threads.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.entries = list(self.description.get("memory", {}).values())
        self.reset()

    def reset(self):
        """Forget the history and the queued actions."""
        self.memory = {
            e["input"]: np.full((1, *e["shape"][1:]), e["initial"], e["dtype"]) for e in self.entries
        }

    def act(self, obs):
        obs = obs if isinstance(obs, dict) else {"state": obs}
        # An input's name is its path in the observation, such as agent/qpos.
        inputs = {
            name: np.atleast_1d(reduce(getitem, name.split("/"), obs)).astype(entry["dtype"])[None]
            for name, entry in self.description["inputs"].items()
        }
        actions, *memory = self.session.run(
            ["actions", *(e["output"] for e in self.entries)], inputs | self.memory
        )
        self.memory = dict(zip(self.memory, memory, strict=True))
        return actions[0]


def play(env, policy, seed):
    obs, _ = env.reset(seed=seed)
    policy.reset()
    while True:
        obs, _, terminated, truncated, info = env.step(policy.act(obs))
        if info["success"] or terminated or truncated:
            return bool(info["success"])


def main():
    import mani_skill2.envs  # noqa: F401

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100_000)
    args = parser.parse_args()
    policy = OnnxPolicy(args.policy)
    trained = policy.description["env"]
    options = {key: trained[key] for key in ("obs_mode", "control_mode", "camera_cfgs") if key in trained}
    env = gym.make(
        trained["env_name"], **options, **trained.get("task_arguments", {}), disable_env_checker=True
    )
    successes = sum(play(env, policy, args.first_seed + episode) for episode in range(args.episodes))
    print(f"{successes} of {args.episodes} episodes succeeded")


if __name__ == "__main__":
    main()
