"""A setting that does nothing in a run is named in its log, and one that does something is not."""

import logging
import re
from dataclasses import replace

import pytest

import pyrl
from pyrl.config.load import load_config
from pyrl.sim.multitask import TASK_ID
from pyrl.spaces import ArraySpec, EnvSpec
from tests.agents.helpers import BOUNDS, CLOUD_SPEC, STATE_SPEC
from tests.config.test_shipped import SHIPPED, panda_spec
from tests.migration.helpers import config_of, report_settings
from tests.runs import toy_config
from tests.toys import write_reach_demos

ACTOR, DEMOS = "agent_cfg.actor_cfg", "agent_cfg.demo_replay_cfg"
RECORDED = {DEMOS: dict(type="ReplayMemory", record=dict(num=1))}
FILES = {DEMOS: dict(type="ReplayMemory", buffer_filenames="demos.h5")}
EVALUATED = {"eval_cfg.type": "Evaluation"}
VECTOR = EnvSpec(STATE_SPEC.obs, *BOUNDS, horizon=10)


@pytest.fixture
def log_of(caplog):
    def check(cfg, changes=(), spec=VECTOR, device="cpu"):
        caplog.clear()
        with caplog.at_level(logging.INFO, "pyrl"):
            report_settings(cfg, changes, spec, device)
        return "\n".join(caplog.messages)

    return check


def idle(log):
    return set(re.findall(r"^(\S+) has no effect", log, re.MULTILINE))


@pytest.mark.parametrize(
    ("kind", "key", "value", "setting"),
    [
        ("PPO", "agent_cfg.dapg_lambda", 0.1, {}),
        ("PPO", "agent_cfg.dapg_damping", 0.9, {}),
        ("PPO", DEMOS, FILES[DEMOS], {"agent_cfg.dapg_lambda": 0}),
        ("PPO", "agent_cfg.max_grad_norm", 1.0, {"agent_cfg.rms_grad_clip": 1.0}),
        ("PPO", "agent_cfg.detach_actor_feature", True, {}),
        ("PPO", "agent_cfg.freeze_normalizer", True, {}),
        ("PPO", "agent_cfg.obs_norm", True, {"agent_cfg.freeze_normalizer": True}),
        ("PPO", "agent_cfg.ignore_dones", False, {"env_cfg.ignore_dones": True}),
        ("PPO", "agent_cfg.precision", "tf32", {}),
        ("PPO", f"{ACTOR}.head_cfg.init_log_std", 5, {}),
        ("PPO", f"{ACTOR}.nn_cfg.norm_init_cfg", dict(type="constant_init", val=1), {}),
        ("SAC", f"{ACTOR}.head_cfg.init_log_std", -1, {}),
        ("SAC", "agent_cfg.target_entropy", -1, {"agent_cfg.automatic_alpha_tuning": False}),
        ("SAC", "agent_cfg.imitation_coeff", 1, {}),
        ("GAIL", "agent_cfg.demo_ratio", 0.01, FILES),
        ("GAIL", "agent_cfg.use_demo_for_policy_update", True, {"agent_cfg.demo_ratio": 0.5}),
        ("PPO", "env_cfg.n_points", 100, {}),
        ("PPO", "env_cfg.obs_frame", "ee", {}),
        ("PPO", "env_cfg.img_size", (8, 8), {}),
        ("PPO", "env_cfg.camera_backend", "embree", {}),
        ("PPO", "eval_cfg.env_cfg.n_goal_points", 5, EVALUATED),
        ("PPO", "eval_cfg.num_videos", 3, EVALUATED | {"eval_cfg.save_video": False}),
        ("PPO", "eval_cfg.only_save_success_traj", True, EVALUATED | {"eval_cfg.save_traj": False}),
        ("PPO", "train_cfg.keep_checkpoints", 2, {}),
        ("PPO", "train_cfg.ep_stats_cfg", dict(info_keys_mode={}), {"rollout_cfg.with_info": False}),
        ("SAC", "rollout_cfg.reset_each_iteration", True, {}),
        ("BC", "train_cfg.n_updates", 5, {"train_cfg.n_log": 10}),
        ("BC", "scale_cfg.schedule", "per_gpu", {}),
        ("BC", f"{DEMOS}.record", dict(num=1), FILES),
        ("BC", f"{DEMOS}.capacity", 100, FILES | {f"{DEMOS}.max_memory": "1GB"}),
        ("BC", f"{DEMOS}.allow_failed", True, RECORDED),
        ("BC", f"{DEMOS}.record.push_steps", 5, RECORDED),
    ],
)
def test_an_idle_key_is_named_once_it_is_set(kind, key, value, setting, log_of):
    assert key not in idle(log_of(config_of(kind), setting))
    assert key in idle(log_of(config_of(kind), setting | {key: value}))


def test_tf32_is_not_called_idle_on_a_gpu(log_of):
    assert not idle(log_of(config_of("PPO", precision="tf32"), device="cuda:0"))


def test_a_discriminator_that_would_never_train_is_named(log_of):
    cfg, run = config_of("GAIL", discriminator_update_freq=0.01), {"train_cfg.warm_steps": 0}
    assert "may never train" in log_of(cfg, run | {"train_cfg.total_steps": 990})
    assert "may never train" not in log_of(cfg, run | {"train_cfg.total_steps": 1000})


def test_options_for_tensors_that_the_other_optimizer_steps_are_named(log_of):
    changes = {f"{ACTOR}.optim_cfg.param_cfg": {".*visual_nn": dict(lr=1e-5)}}
    assert "'.*visual_nn' has no effect" in log_of(config_of("PPO", CLOUD_SPEC), changes, CLOUD_SPEC)


def test_bootstrapping_through_terminations_is_pointed_out_unless_chosen(log_of):
    assert "bootstrap through terminations" in log_of(config_of("SAC"))
    assert "bootstrap" not in log_of(config_of("SAC", ignore_dones=True))
    assert load_config("sac/pendulum")["agent_cfg"]["ignore_dones"] is False


def test_the_log_says_what_each_network_reads(log_of):
    obs = CLOUD_SPEC.obs | dict.fromkeys(["visual_state", "qpos"], ArraySpec((2,), "float32"))
    spec = EnvSpec(obs, *BOUNDS, state_names={"privileged": (0, 1), "qpos": (1, 3)})
    changes = {f"{ACTOR}.nn_cfg.mlp_cfg": dict(columns=["features", "qpos"], mlp_spec=[10, 2])}
    log = log_of(config_of("PPO", CLOUD_SPEC), changes, spec)
    entries = "rgb (12 x 3), state (3: privileged 1, qpos 2), xyz (12 x 3)"
    assert f"The actor reads {entries}; its MLP takes features, qpos.\nThe critic reads {entries}.\n" in log
    assert "Left out of their input: visual_state." in log


def test_no_shipped_maniskill_config_has_an_idle_key(log_of):
    for path in SHIPPED:
        cfg = load_config(path)
        # test_shipped.py checks those that need a teacher.
        if (mode := (cfg.get("env_cfg") or {}).get("obs_mode")) and "teacher_cfg" not in cfg:
            spec = replace(panda_spec(cfg["env_cfg"]), horizon=200)
            spec.identity["obs_mode"] = mode
            if mode != "state":
                spec.identity["camera_backend"] = "embree"
            if "cloud" in mode:
                spec.identity["n_points"] = 1
            if isinstance(cfg["env_cfg"]["env_name"], list):
                spec.state_names[TASK_ID] = (0, len(cfg["env_cfg"]["env_name"]))
            assert idle(log_of(path, spec=spec)) == set(), path


def test_a_run_names_an_info_key_and_a_rename_that_match_nothing(tmp_path):
    files = write_reach_demos(tmp_path / "demos.h5")
    modes = dict.fromkeys(["success", "distnce"], [True, "mean", "mean"])
    changes = {
        "train_cfg.ep_stats_cfg.info_keys_mode": modes,
        DEMOS: dict(type="ReplayMemory", buffer_filenames=files, keys_map=dict(moves="actions", obs="obs")),
    }
    result = pyrl.run(toy_config(changes), work_dir=tmp_path / "run", seed=0)
    log = next(result.work_dir.glob("*.log")).read_text()
    assert re.findall(r"(\S+) has no effect", log) == [
        f"{DEMOS}.keys_map.moves",
        "train_cfg.ep_stats_cfg.info_keys_mode.distnce",
    ]
