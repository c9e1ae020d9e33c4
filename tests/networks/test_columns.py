"""Choosing an MLP's inputs by name, and the names that envs give to the parts of their state."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

from pyrl.errors import InputError
from pyrl.networks.actor_critic import build_critic
from pyrl.registry import WRAPPERS
from pyrl.sim.make import make_env
from pyrl.spaces import ArraySpec, EnvSpec
from tests import toys  # noqa: F401
from tests.agents.helpers import CLOUD_SPEC, STATE_SPEC, agent_cfg, mlp, network, random_obs
from tests.networks.helpers import build_policy

NAMED = replace(CLOUD_SPEC, state_names={"qpos": (0, 2), "goal": (2, 3)})


def chosen(columns, count, features=8):
    cfg = network(NAMED, 1)
    cfg["visual_nn_cfg"]["mlp_spec"] = [8, features]
    cfg["mlp_cfg"] = mlp(count, 1, columns=columns)
    critic = build_critic(dict(type="ContinuousCritic", nn_cfg=cfg), NAMED, takes_actions=True)
    return critic.values[0].backbone.final_mlp.columns.tolist()


@pytest.mark.parametrize("width", [8, 16])
def test_names_follow_a_wider_encoder(width):
    columns = ["features[:2]", "goal", "qpos[-1]", "state[0]", "action", 3]
    assert chosen(columns, 8, width) == [0, 1, width + 2, width + 1, width, width + 3, width + 4, 3]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["gaol"], "columns names 'gaol'.*Did you mean 'goal'"),
        (["qpos[2]"], "qpos has 2 numbers"),
        (["qpos[1:5]"], "qpos has 2 numbers"),
        (["features"], "mlp_spec.0 is 1, but columns names 8"),
    ],
)
def test_a_name_that_does_not_fit_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        chosen(columns, 1)


@pytest.mark.parametrize("spec", [CLOUD_SPEC, STATE_SPEC], ids=["cloud", "vectors"])
def test_a_policy_asks_only_for_what_its_action_depends_on(spec):
    cfg, own = agent_cfg("BC", spec, obs_norm=True), set(spec.obs)
    spec = replace(spec, obs=spec.obs | {key: ArraySpec((2,), "float32") for key in ("hint", "visual_state")})
    if "xyz" not in own:
        cfg["actor_cfg"]["nn_cfg"]["columns"] = ["state"]
    policy, obs = build_policy(cfg, spec), random_obs(spec, 9, torch.Generator().manual_seed(0))
    policy.normalizer.update(obs)
    assert set(policy.inputs) == own
    np.testing.assert_array_equal(policy.act({key: obs[key].numpy() for key in own}), policy(obs).detach())


@WRAPPERS.register_module(force=True)
class Privileged(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Dict(
            **env.observation_space, privileged=gym.spaces.Box(0, 9, (3,))
        )

    def observation(self, obs):
        return obs | {"privileged": np.full(3, 7, np.float32)}


def test_an_entry_that_joins_the_state_keeps_its_name_in_a_checkpoint():
    spec = make_env(dict(env_name="Reach-v9", points=4, extra_wrappers=dict(type="Privileged"))).spec
    assert EnvSpec.from_dict(spec.to_dict()).state_names == {"privileged": (0, 3), "env_state": (3, 8)}


@pytest.mark.maniskill2
@pytest.mark.parametrize(
    "keys",
    [
        dict(obs_mode="state"),
        dict(obs_mode="rgbd"),
        dict(obs_mode="pointcloud", extra_wrappers=dict(type="Privileged")),
    ],
    ids=lambda keys: keys["obs_mode"],
)
def test_maniskill2_names_every_number_of_its_state(keys):
    env = make_env(dict(env_name="PickCube-v0", camera_backend="embree", **keys))
    names, state = env.spec.state_names, env.reset(3)["state"]
    assert sorted(column for span in names.values() for column in range(*span)) == list(range(len(state)))
    np.testing.assert_array_equal(state[slice(*names["agent/qpos"])], env.native.agent.robot.get_qpos())
    if "extra_wrappers" in keys:
        assert state[slice(*names["privileged"])].tolist() == [7, 7, 7]
    env.close()


def test_stacking_clouds_is_refused_with_the_way_to_remember_points():
    name, count = ("FrameStack", "num_stack")
    if not hasattr(gym.wrappers, name):
        name, count = "FrameStackObservation", "stack_size"
    with pytest.raises(InputError, match="stacks point clouds.*obs_steps.*RememberPoints"):
        make_env(dict(env_name="Reach-v9", points=40, extra_wrappers={"type": name, count: 2}))
