"""The batched path through ManiSkill3's own vector wrapper, and what it assumes of ManiSkill3."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from mani_skill.envs.utils.system import backend
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from pyrl.agents.base import Context
from pyrl.agents.build import build_algorithm
from pyrl.config.load import load_config
from pyrl.engine.collector import Collector
from pyrl.errors import InputError
from pyrl.sim.experts.base import find_expert
from pyrl.sim.make import make_env
from pyrl.sim.maniskill3 import backend as our_backend
from pyrl.sim.maniskill3.task import build_task, own_renderer, plan_task
from pyrl.sim.maniskill3.vec_env import ManiSkill3VecEnv, backend_arguments
from pyrl.sim.settings import EnvSettings
from pyrl.sim.vec.setup import WorkerSetup, open_vec_env
from pyrl.utils.seeds import training_seed
from tests.exploring import no_state, stateless
from tests.runs import parsed

pytestmark = pytest.mark.maniskill3

CPU = torch.device("cpu")
PICK = dict(env_name="PickCube-v1", control_mode="pd_ee_delta_pose", sim_backend="gpu")


def collector_for(num_envs=1, device=CPU, **keys):
    vec_env = open_vec_env(WorkerSetup({**PICK, **keys}), num_envs, device, {"success": "max"})
    collector = Collector(vec_env, device, no_state)
    collector.reset(seed=0)
    return collector


def replaying(actions):
    upcoming = iter(actions)
    return stateless(lambda _: (torch.as_tensor(next(upcoming))[None], {}))


@pytest.fixture(scope="module")
def success():
    """The scripted actions that solve the first episode of a batch that was reset with seed 0."""
    env = make_env(PICK)
    env.reset(training_seed(0))
    expert, actions = find_expert("PickCube-v1")(env), []
    while not actions or not env.step(actions[-1]).terminated:
        actions.append(expert.act({}))
        assert len(actions) < 50
    return actions


@pytest.mark.parametrize("ignore_dones", [False, True])
def test_transitions_are_those_of_the_wrapper_that_resets_itself(success, ignore_dones):
    actions = (success + [np.array([0, 0, 0, 0, 0, 0, -1], np.float32)] * 50)[
        : 50 if ignore_dones else len(success)
    ]
    collector = collector_for(ignore_dones=ignore_dones)
    rollout, episodes = collector.collect(len(actions) + 1, replaying([*actions, actions[0]]))
    ours = rollout.transitions()

    renderer = own_renderer(plan_task(EnvSettings("PickCube-v1")))
    stock = gym.make("PickCube-v1", control_mode=PICK["control_mode"], render_backend=renderer)
    wrapper = ManiSkillVectorEnv(stock, ignore_terminations=ignore_dones, record_metrics=True)
    obs, _ = wrapper.reset(seed=training_seed(0))
    for row, action in enumerate(actions):
        torch.testing.assert_close(ours.obs["state"][row], obs[0])
        obs, reward, terminated, truncated, info = wrapper.step(torch.from_numpy(action)[None])
        torch.testing.assert_close(ours.next_obs["state"][row], info.get("final_observation", obs)[0])
        torch.testing.assert_close(ours.rewards[row], reward[0])
        assert (ours.dones[row], rollout.episode_ends[row]) == (terminated, terminated | truncated)
    assert "final_observation" in info and bool(terminated) != ignore_dones
    assert not torch.allclose(ours.next_obs["state"][row], ours.obs["state"][row + 1], atol=0.01)
    theirs = info["final_info"]["episode"]
    assert (episodes.lengths.item(), episodes.info["success"].item()) == (theirs["episode_len"], 1)
    assert episodes.returns.item() == pytest.approx(float(theirs["return"]))


@pytest.mark.parametrize("obs_mode", ["pointcloud", "rgbd"])
def test_a_batch_observes_as_the_single_env_that_evaluates_it(success, obs_mode):
    keys = dict(obs_mode=obs_mode, obs_frame="ee", n_points=100, n_goal_points=10, horizon=3)
    collector, single = collector_for(**keys), make_env({**PICK, **keys})
    assert collector.vec_env.spec == single.spec
    rollout, episodes = collector.collect(5, replaying(success))
    ours = rollout.transitions()
    single.reset(training_seed(0))
    for row in range(3):
        for key, value in single.step(success[row]).obs.items():
            np.testing.assert_allclose(ours.next_obs[key][row], value, atol=1e-5, err_msg=key)
    assert len(episodes) == 1 and not torch.equal(ours.next_obs["rgb"][2], ours.obs["rgb"][3])
    assert 0 < collector.vec_env.seconds().camera < collector.vec_env.seconds().waited


def test_the_image_config_of_maniskill2_updates_with_only_the_task_renamed():
    cfg = load_config("ppo_dapg_rgbd", {"env_cfg.env_name": "PickCube-v1", "agent_cfg.batch_size": 4})
    collector = collector_for(**cfg["env_cfg"])
    config = parsed(cfg, spec=collector.vec_env.spec)
    agent = build_algorithm(config.algorithm, config.agent, Context(collector.vec_env.spec))
    metrics = agent.run_update(collector.collect(4, agent.collect_actions)[0], None)
    assert 0 < metrics["grad/visual_grad"] < np.inf


@pytest.mark.parametrize("mode", ["pd_ee_target_delta_pose", "pd_joint_target_delta_pos"])
def test_a_partial_reset_keeps_the_targets_of_the_instances_that_go_on(mode, monkeypatch):
    env = ManiSkill3VecEnv(EnvSettings.from_cfg({**PICK, "control_mode": mode}), 1, CPU, {})
    task = env.batch.base_env
    # The CPU backend cannot place objects in no instance. The rest of a reset runs as it is.
    monkeypatch.setattr(task, "_initialize_episode", lambda *_: None)
    nobody = torch.zeros(0, dtype=torch.long)

    def keeps_target(reset):
        env.batch.step(torch.ones(1, *env.spec.action.shape))
        (before,) = (target.clone() for target in task.agent.get_controller_state()["arm"].values())
        reset()
        (after,) = task.agent.get_controller_state()["arm"].values()
        return torch.equal(before, after)

    assert not keeps_target(lambda: task.reset(options={"env_idx": nobody}))
    assert keeps_target(lambda: env._reset_some(nobody))
    assert not keeps_target(lambda: env._reset_some(torch.tensor([0])))


def test_maniskill3_reads_a_ranks_backends_as_that_ranks_gpu(monkeypatch):
    monkeypatch.setattr(backend.sapien, "Device", str)
    state, cloud = (plan_task(EnvSettings.from_cfg(dict(PICK, obs_mode=m))) for m in ("state", "pointcloud"))
    gpu = torch.device("cuda:3")
    for has_driver, plan, renderer in ((True, cloud, "cuda:3"), (False, state, None)):
        monkeypatch.setattr(our_backend, "has_gpu_driver", lambda _, answer=has_driver: answer)
        arguments = backend_arguments(plan, 4096, gpu)
        read = backend.parse_sim_and_render_backend(arguments["sim_backend"], arguments["render_backend"])
        assert (read.device, read.sim_device, read.render_device) == (gpu, "cuda:3", renderer)
        assert (read.sim_backend, arguments["num_envs"]) == ("physx_cuda", 4096)
    with pytest.raises(InputError, match="needs the GPU's Vulkan driver"):
        backend_arguments(cloud, 4096, gpu)


def test_render_backend_none_is_honoured_on_a_gpu_that_has_a_driver(monkeypatch):
    monkeypatch.setattr(our_backend, "has_gpu_driver", lambda _: True)
    plan = plan_task(EnvSettings.from_cfg(dict(PICK, obs_mode="state", render_backend="none")))
    assert backend_arguments(plan, 4096, torch.device("cuda:3"))["render_backend"] == "none"


def test_each_rank_draws_objects_of_its_own_and_keeps_them():
    def pegs(*seeds):
        keys = dict(env_name="PegInsertionSide-v1", reconfiguration_freq=0)
        env, sizes = ManiSkill3VecEnv(EnvSettings.from_cfg(keys), 1, CPU, {}), []
        for seed in seeds:
            env.reset(seed)
            env._reset_some(torch.tensor([0]))
            sizes.append(env.batch.base_env.peg_half_sizes.tolist())
        return sizes

    first, later = pegs(1, 2)
    assert [first] == [later] == pegs(1) != pegs(2)
    assert not plan_task(EnvSettings.from_cfg(PICK)).varies_its_objects


@pytest.mark.parametrize(
    "said",
    [
        "vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
        "Unable to create GPU parallelized camera group. If the error is about being unable to create a",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_a_batch_too_large_for_its_gpu_names_the_size_to_lower(said):
    def task(**_):
        raise RuntimeError(said)

    with pytest.raises(InputError, match="does not fit.*Lower rollout_cfg.num_envs"):
        build_task(replace(plan_task(EnvSettings.from_cfg(PICK)), task=task))


def test_without_a_gpu_a_rank_has_one_instance_and_says_so(caplog):
    assert collector_for(num_envs=4096).vec_env.num_envs == 1
    assert "has 1 instance(s) in a rank, not the 4,096" in caplog.text
