"""How a task finds its back end, what a back end gets for free, and what a wrong one is told."""

import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import pyrl
from pyrl.config.load import custom_imports, load_config
from pyrl.errors import InputError
from pyrl.policies.user_obs import checked_obs
from pyrl.registry import BACKENDS
from pyrl.sim.make import find_backend, make_env
from pyrl.sim.vec.setup import WorkerSetup, open_vec_env
from tests.batched_toys import BatchedSlide
from tests.runs import REPOSITORY

CONFIG = REPOSITORY / "examples/toy_backend_config.py"
IMPORTS = custom_imports(load_config(CONFIG))
CPU = torch.device("cpu")


@pytest.fixture
def register(monkeypatch):
    """Registers the example's back end for the task "Mine", with some methods of it or its env replaced."""
    IMPORTS.apply()
    example = sys.modules["toy_backend"]

    def register(env=(), base=example.PuckEnv, **methods):
        env_class = type("MyEnv", (base,), dict(env))
        usual = dict(owns=lambda _, name: name == "Mine", make_env=lambda _, settings: env_class(settings))
        kept = {name: method for name, method in (usual | methods).items() if method is not None}
        monkeypatch.setitem(BACKENDS.module_dict, "MyBackend", type("MyBackend", (pyrl.Backend,), kept))

    return register


def stepped(**keys):
    env = make_env(dict(env_name="Mine", **keys))
    _ = env.spec
    env.reset(0)
    return env.step(np.zeros(2, np.float32))


WIDE = {"state": np.zeros(5, np.float32)}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (dict(make_env=None), "MyBackend lacks the method make_env"),
        (dict(make_env=lambda *_: {}), "MyBackend.make_env gave a dict, but must give a pyrl.Env"),
        (dict(env=dict(__init__=lambda *_: None)), r"gave a MyEnv, .*super\(\).__init__"),
        (dict(base=pyrl.Env), "MyEnv lacks the method _describe and _reset and _step"),
        (dict(env=dict(_describe=lambda _: None)), "MyEnv._describe gave a NoneType"),
        (dict(env=dict(_reset=lambda *_: np.zeros(4))), "MyEnv._reset gave array.*a dict of NumPy arrays"),
        (dict(env=dict(_reset=lambda *_: WIDE)), r"MyEnv._reset gave .*\(5,\).*_describe says.*\(4,\)"),
        (dict(env=dict(_step=lambda *_: (WIDE, 0, False, False, {}))), r"MyEnv._step gave .*\(5,\)"),
        (dict(env=dict(_step=lambda *_: (WIDE, 0, False, {}))), "MyEnv._step gave .*must give a pyrl.Step"),
        (dict(env=dict(_step=lambda *_: (WIDE, [0, 1], False, False, {}))), r"a reward of shape \(2,\)"),
    ],
)
def test_a_wrong_class_is_named_with_the_cause(register, changes, said):
    register(**changes)
    with pytest.raises(InputError, match=said):
        stepped()


def test_a_users_back_end_comes_before_gymnasiums(register):
    register(owns=lambda _, name: name == "CartPole-v1")
    assert type(find_backend("CartPole-v1")).__name__ == "MyBackend"
    assert type(find_backend("Pendulum-v1")).__name__ == "GymnasiumBackend"


def test_only_the_tasks_own_back_end_resolves_its_settings(register):
    register(resolve=lambda _, settings, gpus: {"device": gpus[0].token})
    gpus = [SimpleNamespace(token="GPU-3", shares_bus=False)]
    setup = WorkerSetup.resolve(dict(env_name="Mine"), None, IMPORTS, gpus)
    assert setup.env_cfg == dict(env_name="Mine", device="GPU-3") and setup.max_procs() is None


def test_episode_rules_wrappers_and_replay_by_state_come_for_free(register):
    register()
    plain, changed = stepped(), stepped(horizon=1, use_cost=True, extra_wrappers=dict(type="ClipAction"))
    assert (changed.reward, changed.truncated, plain.truncated) == (-plain.reward, True, False)
    env, state = make_env(dict(env_name="Mine")), np.array([1, 2, 3, 4], np.float32)
    env.reset(0)
    replayed = env.backend.replay_step(env, np.zeros(2), state)
    assert replayed.reward == plain.reward and np.array_equal(replayed.obs["state"], state)
    with pytest.raises(InputError, match="MyBackend has no convert_actions"):
        env.backend.convert_actions(env, "forces", np.zeros((1, 2)), None)


def test_a_back_end_may_offer_a_torch_vector_env(register):
    setup = WorkerSetup(dict(env_name="Mine", sim_backend="gpu"))
    register()
    with pytest.raises(InputError, match="no batched simulation in its back end, MyBackend"):
        make_env(setup.env_cfg)
    register(make_vec_env=lambda _, settings, num_envs, device, keys: BatchedSlide(num_envs, device))
    with pytest.raises(InputError, match="MyBackend.make_vec_env gave a BatchedSlide. Wrap it"):
        open_vec_env(setup, 4, CPU, {})

    def make_vec_env(self, settings, num_envs, device, info_keys):
        return pyrl.TorchVecEnv(BatchedSlide(num_envs, device), settings, device, info_keys, task_horizon=1)

    register(make_vec_env=make_vec_env)
    vec_env = open_vec_env(setup, 4, CPU, {})
    vec_env.reset(0)
    vec_env.step_async(range(4), torch.zeros(4, 2))
    assert vec_env.step_wait(range(4)).ended.tolist() == [0, 1, 2, 3] and len(vec_env.pop_episodes()) == 4
    with pytest.raises(InputError, match=r"MyBackend.make_vec_env has .*\(3,\).*the single one.*\(4,\)"):
        open_vec_env(setup, 4, CPU, {}, spec=make_env(setup.env_cfg).spec)


@pytest.mark.maniskill2
def test_the_launcher_finds_a_back_end_without_importing_a_simulator_or_torch():
    code = (
        "import sys; from pyrl.launch.simulators import load_config, worker_setup\n"
        "setup = worker_setup(load_config('ppo_dapg', {'env_cfg.camera_backend': 'embree'}))\n"
        "print(type(setup.backend).__name__, {'mani_skill2', 'sapien', 'torch'} & {*sys.modules})"
    )
    said = subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, text=True)
    assert said.stdout == "ManiSkill2Backend set()\n", said.stderr


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [
        "gymnasium/ppo_cartpole",
        dict(env_cfg=dict(env_name="Pendulum-v1", extra_wrappers=dict(type="TimeAwareObservation"))),
        CONFIG,
    ],
    ids=["a shipped name", "a dict", "a path"],
)
def test_make_env_passes_gymnasiums_checker(config):
    with closing(pyrl.make_env(config, {"env_cfg.horizon": 3})) as env:
        check_env(env)
        env.reset(seed=0)
        assert [env.step(env.action_space.sample())[3] for _ in range(3)] == [False, False, True]


@pytest.mark.maniskill2
def test_make_env_gives_maniskill2s_clouds_as_a_policy_takes_them():
    changes = ["env_cfg.camera_backend=embree", "env_cfg.enable_segmentation=True"]
    with closing(pyrl.make_env("quickstart", changes, render_mode="rgb_array")) as env:
        first, _ = env.reset(seed=1)
        obs, *_, info = env.step(env.action_space.sample())
        assert obs in env.observation_space and obs["xyz"].shape == (256, 3) and "success" in info
        assert np.array_equal(env.reset(seed=1)[0]["xyz"], first["xyz"]) and env.render().shape[0] == 256
        assert (
            checked_obs({key: value[None] for key, value in obs.items()}, env.inner.spec.obs).keys()
            == obs.keys()
        )
