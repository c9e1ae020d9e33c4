"""Stable-Baselines3's PPO on a pyrl config's env, with that config's sizes. It trains until it is ended."""

import argparse
import functools
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from pyrl.config.load import load_config
from pyrl.sim.make import make_env
from pyrl.sim.wrappers.wrapped_env import AsGymnasium


def main() -> None:
    # Imported here, since SubprocVecEnv's workers import this module again.
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--cfg-options", nargs="+", default=())
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--envs", type=int, required=True)
    args, _ = parser.parse_known_args()
    cfg = load_config(args.config, args.cfg_options)
    agent = cfg["agent_cfg"]
    is_cloud = cfg["env_cfg"]["obs_mode"] == "pointcloud"
    envs = SubprocVecEnv([functools.partial(_make, cfg["env_cfg"])] * args.envs)
    policy: dict[str, Any] = {"net_arch": {"pi": [256, 256], "vf": [256, 256]}, "log_std_init": -1}
    policy["activation_fn"] = torch.nn.ReLU
    if is_cloud:
        policy["features_extractor_class"] = _plain_pointnet()
    model = PPO(
        "MultiInputPolicy" if is_cloud else "MlpPolicy",
        VecNormalize(envs, norm_obs=agent["obs_norm"], gamma=agent["gamma"]),
        n_steps=int(cfg["train_cfg"]["n_steps"]) // args.envs,
        batch_size=agent["batch_size"],
        n_epochs=agent["num_epoch"],
        gamma=agent["gamma"],
        gae_lambda=agent["lmbda"],
        policy_kwargs=policy,
        device="cpu",
        seed=0,
    )
    args.work_dir.mkdir()
    while True:
        model.learn(int(cfg["train_cfg"]["n_steps"]), reset_num_timesteps=False)
        with (args.work_dir / "metrics.jsonl").open("a") as progress:
            progress.write(f'{{"step": {model.num_timesteps}}}\n')


def _make(env_cfg: dict[str, Any]) -> AsGymnasium:
    env = make_env(env_cfg)
    # As in pyrl's simulator processes.
    threadpool_limits(1)
    return AsGymnasium(env)


def _plain_pointnet() -> type:
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class PlainPointNet(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 512 + space["state"].shape[0])
            self.layers = nn.Sequential()
            for inputs, outputs in ((6, 64), (64, 128), (128, 512)):
                self.layers.extend([nn.Linear(inputs, outputs, bias=False), nn.LayerNorm(outputs), nn.ReLU()])

        def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
            points = torch.cat([obs["xyz"], obs["rgb"] / 255], dim=2)
            return torch.cat([self.layers(points).max(1).values, obs["state"]], dim=1)

    return PlainPointNet


if __name__ == "__main__":
    main()
