"""Exports of policies with a history and action chunks, against `act` over an episode."""

import numpy as np
import pytest
import torch

from pyrl.agents.build import build_policy, find_algorithm, parse_agent_cfg
from pyrl.policies.base import Policy
from pyrl.policies.export import export_policy
from pyrl.spaces import ArraySpec, EnvSpec
from tests.policies.exported import Exported

STATE = {"state": ArraySpec((5,), "float32")}
OBSERVATIONS = {
    "state": STATE,
    "cloud": {"xyz": ArraySpec((16, 3), "float32"), "rgb": ArraySpec((16, 3), "uint8"), **STATE},
    "rgbd": {"rgb": ArraySpec((6, 32, 32), "uint8"), "depth": ArraySpec((2, 32, 32), "float16"), **STATE},
}
DATA_SET = {
    "observation.images.top": ArraySpec((32, 40, 3), "uint8"),
    "observation.state": ArraySpec((4,), "float32"),
}
CHUNK = dict(obs_steps=2, action_steps=4)
AGENTS = {
    "ChunkedBC": dict(hidden_sizes=[16], two_pass=True, execute_steps=3),
    "DiffusionPolicy": dict(
        unet_widths=[8], blocks_per_level=1, condition_size=8, diffusion_steps=20, execute_steps=2
    ),
    "ACT": dict(width=8, feedforward_size=8, num_heads=2, encoder_layers=1, decoder_layers=1, latent_size=2),
}
RESNET = dict(type="ResNet", depth=10, base_channels=16, num_stages=1, pooling="keypoints")
ONNX = [pytest.mark.slow, pytest.mark.onnx]


def chunked_policy(agent, spec):
    cfg = dict(type=agent, **CHUNK, **AGENTS[agent])
    if "xyz" not in spec.obs and any(len(entry.shape) == 3 for entry in spec.obs.values()):
        cfg["visual_nn_cfg"] = RESNET
    algorithm = find_algorithm(cfg)
    torch.manual_seed(0)
    return build_policy(algorithm, parse_agent_cfg(algorithm, cfg, spec)[0], spec).eval()


def random_obs(entries, rng, batch, points):
    obs = {}
    for key, entry in entries.items():
        shape = (batch, points, 3) if "xyz" in entries and key != "state" else (batch, *entry.shape)
        obs[key] = (
            rng.integers(256, size=shape, dtype=np.uint8) if entry.dtype == "uint8" else rng.random(shape)
        )
    return obs | {"rgb": obs["rgb"] / 255} if "xyz" in obs else obs


# Tracing takes seconds, so each kind of observation meets one method.
@pytest.mark.parametrize(
    ("agent", "observed", "suffix"),
    [
        ("ChunkedBC", "rgbd", ".pt2"),
        pytest.param("DiffusionPolicy", "state", ".onnx", marks=ONNX),
        pytest.param("ACT", "cloud", ".onnx", marks=ONNX),
    ],
)
def test_an_export_acts_as_the_policy_does_step_after_step(tmp_path, agent, observed, suffix):
    spec = EnvSpec(OBSERVATIONS[observed], (-9.0,) * 3, (9.0,) * 3)
    policy, rng, path = chunked_policy(agent, spec), np.random.default_rng(0), tmp_path / f"policy{suffix}"
    export_policy(policy, spec, path)
    for batch in (1, 3):
        exported, actions = Exported(path, batch), []
        policy.reset()
        for step in range(7):
            obs = random_obs(spec.obs, rng, batch, points=5 + step)
            actions.append(policy.act(obs))
            np.testing.assert_allclose(exported.act(obs), actions[-1], rtol=0, atol=1e-4)
        assert np.ptp(actions, axis=0).min() > 1e-3
    assert list(exported.description["inputs"]) == list(spec.obs)


class Counting(Policy):
    def initial_state(self, num_envs):
        return {"kept": torch.ones(num_envs), "total": torch.tensor([1.0, 2.0]).repeat(num_envs, 1)}

    def step(self, obs, state, deterministic):
        total = state["total"] + obs["observation.state"][:, :2] * obs["observation.images.top"][:, 0, 0, :1]
        return total, {"total": total, "kept": state["kept"]}


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=ONNX)])
def test_the_description_has_the_first_memory_and_a_data_sets_own_names(tmp_path, suffix):
    policy = Counting(EnvSpec(DATA_SET, (-9.0,) * 2, (9.0,) * 2))
    export_policy(policy, policy.spec, path := tmp_path / f"policy{suffix}")
    exported = Exported(path)
    assert exported.description["memory"]["total"] == {
        "input": "memory.total",
        "output": "next_memory.total",
        "shape": ["batch", 2],
        "dtype": "float32",
        "initial": [1, 2],
    }
    obs = {key: np.ones((1, *entry.shape)) for key, entry in DATA_SET.items()}
    assert list(exported.description["inputs"]) == list(DATA_SET)
    assert [exported.act(obs).tolist() for _ in range(2)] == [[[2, 3]], [[3, 4]]]
