"""Builds the golden agents' networks, and small ones of our own."""

import json
from dataclasses import dataclass

import numpy as np
import torch

from pyrl.agents import build
from pyrl.agents.bc import BC
from pyrl.compat.weights import load_reference_policy, load_reference_weights
from pyrl.networks.actor_critic import build_critic
from pyrl.policies.base import Policy
from pyrl.spaces import ArraySpec, EnvSpec

GOLDEN_NAMES = [
    "pointnet_dapg",
    "impala_ppo",
    "frameminers_dapg",
    "tiny_dapg",
    "state_ppo",
    "state_sac",
    "pointnet_bc",
]
CLOUD = {
    "xyz": (40, 3),
    "rgb": (40, 3),
    "state": (30,),
    "frame_related_states": (4, 3),
    "to_frames": (2, 4, 4),
}
IMAGES = {"rgb": (6, 40, 48), "depth": (2, 40, 48), "state": (5,)}


def make_spec(shapes, low=(-1.0, -1.0), high=(1.0, 1.0), num_choices=None):
    types = {"rgb": "uint8", "depth": "float16"}
    obs = {key: ArraySpec(tuple(shape), types.get(key, "float32")) for key, shape in shapes.items()}
    if num_choices:
        return EnvSpec(obs, num_choices=num_choices)
    return EnvSpec(obs, tuple(low), tuple(high))


def random_obs(spec, count, seed=0):
    rng = np.random.default_rng(seed)

    def sample(array):
        shape = (count, *array.shape)
        return rng.integers(0, 256, shape) if array.dtype == "uint8" else rng.normal(size=shape)

    return {key: sample(array).astype(array.dtype) for key, array in spec.obs.items()}


def as_tensors(obs):
    return {key: torch.from_numpy(value) for key, value in obs.items()}


def mlp(*widths, **options):
    return dict(type="LinearMLP", mlp_spec=list(widths), norm_cfg=None) | options


def pointnet(**options):
    return dict(type="PointNet", feat_dim="pcd_all_channel", mlp_spec=[8, 16], feature_transform=[]) | options


def visuomotor(visual_nn_cfg, outputs="action_shape", inputs="16 + agent_shape"):
    return dict(type="Visuomotor", visual_nn_cfg=visual_nn_cfg, mlp_cfg=mlp(inputs, 16, outputs))


def agent_cfg(nn_cfg, head_cfg=None, **options):
    head_cfg = head_cfg or dict(type="GaussianHead", predict_std=False)
    return dict(actor_cfg=dict(type="ContinuousActor", nn_cfg=nn_cfg, head_cfg=head_cfg), **options)


def build_policy(cfg, spec):
    """The policy of any built-in agent depends on these two keys alone."""
    keys = {key: cfg[key] for key in ("actor_cfg", "obs_norm") if key in cfg}
    return build.build_policy(BC, build.parse_agent_cfg(BC, keys, spec)[0], spec)


@dataclass
class GoldenAgent:
    description: dict
    state: dict
    arrays: dict
    policy: Policy

    @classmethod
    def load(cls, folder, name):
        description = json.loads((folder / f"{name}.json").read_text())
        shapes = description["obs_shape"]
        shapes = shapes if isinstance(shapes, dict) else {"state": shapes}
        shapes = {key: np.atleast_1d(shape).tolist() for key, shape in shapes.items()}
        spec = make_spec(shapes, description["action_low"], description["action_high"])
        state = torch.load(folder / f"{name}.ckpt", weights_only=True)["state_dict"]
        policy = build_policy(description["agent_cfg"], spec)
        load_reference_policy(policy, state)
        with np.load(folder / f"{name}_io.npz") as arrays:
            return cls(description, state, dict(arrays), policy)

    @property
    def obs(self):
        if "obs" in self.arrays:
            return {"state": self.arrays["obs"]}
        return {key[4:]: value for key, value in self.arrays.items() if key.startswith("obs/")}

    def critic(self, prefix="critic"):
        cfg = self.description["agent_cfg"]
        critic = build_critic(
            cfg["critic_cfg"],
            self.policy.spec,
            share_with=self.policy.actor if cfg.get("shared_backbone") else None,
            takes_actions=cfg["type"] == "SAC",
        )
        load_reference_weights(critic, self.state, prefix)
        return critic
