"""Every config under configs/, and the user's five-GPU one, is valid, plans and builds its agent."""

import logging
from dataclasses import replace

import gymnasium as gym
import pytest

import pyrl
from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm
from pyrl.config.load import load_config, shipped_folder
from pyrl.engine.config import check_for_training
from pyrl.engine.plan import RankPlan, check_sizes_fit, make_plan
from pyrl.sim.gymnasium.backend import GymnasiumBackend
from pyrl.sim.make import find_backend, make_env
from pyrl.sim.settings import EnvSettings
from pyrl.spaces import CRITIC_STATE
from tests.networks.helpers import CLOUD, IMAGES, make_spec
from tests.runs import parsed

SHIPPED = sorted(path for path in shipped_folder().rglob("*.py") if "_base_" not in path.parts)
SHAPES = {"state": {"state": (51,)}, "pointcloud": CLOUD, "rgbd": IMAGES}
PANDA_BOUNDS = (-1.0,) * 7, (1.0,) * 7


def panda_spec(env_cfg):
    shapes = SHAPES[env_cfg["obs_mode"] if env_cfg else "state"]
    privileged = {CRITIC_STATE: (51,)} if env_cfg and env_cfg.get("critic_state") else {}
    return make_spec(shapes | privileged, *PANDA_BOUNDS)


def built(path, ranks=1):
    env_cfg = load_config(path).get("env_cfg")
    name = env_cfg and EnvSettings.from_cfg(env_cfg).env_name
    is_cheap = name in gym.registry and isinstance(find_backend(name), GymnasiumBackend)
    spec = make_env(env_cfg).spec if is_cheap else panda_spec(env_cfg)
    config = parsed(path, spec=spec)
    check_for_training(config)
    plan = make_plan(config, [RankPlan(cores=2)] * ranks)
    check_sizes_fit(config, plan)
    teacher = pyrl.Policy(replace(spec, obs={"state": spec.obs.get(CRITIC_STATE, spec.obs["state"])}))
    context = Context(spec, has_demos=config.demos is not None, policies={"teacher": teacher})
    return config, plan, build_algorithm(config.algorithm, config.agent, context)


def with_needs(path):
    return pytest.param(path, marks=[pytest.mark.mujoco] * ("inverted_pendulum" in path.stem))


@pytest.mark.parametrize(
    "path", list(map(with_needs, SHIPPED)), ids=lambda path: str(path.relative_to(shipped_folder()))
)
def test_a_shipped_config_builds_with_no_idle_key(path, caplog):
    with caplog.at_level(logging.INFO, "pyrl"):
        config, plan, agent = built(path)
    assert plan.totals.total_steps == config.train.total_steps
    assert config.demos is not None or not agent.needs_demos
    assert "no effect" not in caplog.text
    for mode in SHAPES.keys() & set(path.stem.split("_")):
        assert config.written["env_cfg"]["obs_mode"] == mode


def test_the_five_gpu_config_plans_and_builds_as_it_is(golden):
    _, plan, agent = built(golden / "five_gpu_config.py", ranks=5)
    totals = plan.totals
    assert (totals.num_procs, totals.n_steps, totals.batch_size, totals.total_steps) == (
        15,
        40000,
        1280,
        25e6,
    )
    assert agent.critic.shares_encoder and agent.dapg_lambda == 0.1
