"""What does not work as in ManiSkill2-Learn is refused by name with the alternative, or named in the log."""

import logging
import re

import pytest

from pyrl.config.load import load_config
from pyrl.errors import InputError
from pyrl.sim.settings import EnvSettings
from tests.agents.helpers import CLOUD_SPEC
from tests.migration.helpers import config_of, report_settings
from tests.migration.test_agent_keys import (
    ACTOR,
    CRITIC,
    ENCODER,
    FRAME_SPEC,
    FRAMEMINERS,
    IMAGE_SPEC,
    POINTNET,
    replaced,
)

BUFFER = dict(type="ReplayMemory", capacity=40)
DEMOS = dict(type="ReplayMemory", buffer_filenames="demos.h5")
ON_FRAMES = {
    f"{ACTOR}.nn_cfg": replaced(**FRAMEMINERS, visual_nn_cfg=POINTNET),
    f"{CRITIC}.nn_cfg": replaced(**FRAMEMINERS, is_critic=True),
}
ON_IMAGES = {ENCODER: replaced(type="IMPALA", in_channel=4, image_size=[8, 8], out_feature_size=8)}
SETTINGS = {
    **{kind: (kind, CLOUD_SPEC, {}) for kind in ("PPO", "BC", "SAC", "GAIL")},
    "frames": ("PPO", FRAME_SPEC, ON_FRAMES),
    "images": ("BC", IMAGE_SPEC, ON_IMAGES),
}

# The setting, the key, its value, and the alternative that the message gives.
REFUSED = [
    ("PPO", "agent_cfg.gama", 0.9, "Did you mean 'gamma'"),
    ("BC", "agent_cfg.loss", "nll", "Did you mean 'loss_type'"),
    ("SAC", "agent_cfg.alpah", 0.1, "Did you mean 'alpha'"),
    ("GAIL", "agent_cfg.clip_rewards", True, "Did you mean 'clip_reward'"),
    ("PPO", "env_cfg.obs_frame", "obj", "'base' or 'ee'"),
    ("PPO", "env_cfg.render_mode", "human", "'cameras'"),
    ("SAC", "train_cfg.on_policy", True, "Remove the key"),
    ("PPO", "train_cfg.warm_steps", 10, "must be 0"),
    ("SAC", "train_cfg.warm_up_training", True, "follow the first collection"),
    ("SAC", "train_cfg.warm_up_train_q_only", 10, "critic_warmup_epoch"),
    ("PPO", "rollout_cfg.multi_thread", True, "envs_per_proc"),
    ("SAC", "replay_cfg.data_coder_cfg", dict(type="DataCoder"), "HDF5"),
    ("SAC", "replay_cfg.sampling_cfg.horizon", 4, "single steps"),
    ("SAC", "replay_cfg.sampling_cfg", dict(with_replacement=False), "Remove those keys"),
    ("GAIL", "replay_cfg.sampling_cfg", dict(no_random=True), "Remove those keys"),
    ("SAC", "recent_traj_replay_cfg", BUFFER, "GAIL's discriminator"),
    ("GAIL", "recent_traj_replay_cfg", dict(type="ReplayMemory"), "capacity is -1"),
    ("PPO", "eval_cfg.eval_levels", [1, 2], "--seed"),
    ("PPO", "eval_cfg.video_format", "avi", "'mp4'"),
    ("PPO", f"{ACTOR}.nn_cfg.mlp_cfg.pretrained", "mlp.pth", "--resume-from"),
    ("PPO", f"{ACTOR}.head_cfg.num_heads", 2, "Set it to 1"),
    ("PPO", f"{ACTOR}.optim_cfg.type", "LBFGS", "must name one in torch.optim"),
    ("PPO", f"{ENCODER}.global_feat", False, "Set it to True"),
    ("PPO", f"{ENCODER}.type", "SparseResNet10", "use PointNet"),
    ("PPO", f"{ENCODER}.type", "ResNet18", "Did you mean 'ResNet'"),
    # These state a size or a role that the env or the agent already fixes.
    ("PPO", f"{ENCODER}.feat_dim", 3, "Set it to 6"),
    ("images", f"{ENCODER}.in_channel", 8, "Set it to 4"),
    ("images", f"{ENCODER}.image_size", [16, 16], "use 'image_size'"),
    ("frames", f"{ACTOR}.nn_cfg.vis_feat_dim", 9, "Set it to 8"),
    ("frames", f"{ACTOR}.nn_cfg.robot_state_dim", 9, "Set it to 6"),
]
# The same, where the message names the section in which the misfit shows.
MISFITS = [
    ("PPO", f"{ACTOR}.head_cfg.predict_std", True, r"head_cfg .*'action_shape \* 2'"),
    ("frames", f"{ACTOR}.nn_cfg.action_dim", 3, "head_cfg .*'action_shape'"),
    ("frames", f"{CRITIC}.nn_cfg.is_critic", False, "critic_cfg must give one value"),
    ("frames", f"{CRITIC}.nn_cfg.critic_mode", "Q", "critic_mode='V'"),
]
IDLE = [
    ("PPO", "agent_cfg.debug_grad", True),
    ("PPO", "agent_cfg.dapg_schedule", dict(end=0.5)),
    ("PPO", f"{ACTOR}.lr_scheduler_cfg", dict(type="StepLR", step_size=1)),
    ("PPO", f"{CRITIC}.nn_cfg.visual_nn_cfg", POINTNET),
    ("SAC", f"{ACTOR}.head_cfg.clip_return", True),
    ("PPO", "env_cfg.stack_frame", 4),
    ("PPO", "train_cfg.use_policy_to_warm_up", True),
    ("BC", "train_cfg.n_steps", 8),
    ("BC", "train_cfg.ep_stats_cfg", dict(info_keys_mode={})),
    ("BC", "rollout_cfg", dict(type="Rollout")),
    ("BC", "replay_cfg", BUFFER),
    ("SAC", "expert_replay_cfg", DEMOS),
    ("PPO", "replay_cfg.sampling_cfg", dict(with_replacement=True)),
    ("SAC", "replay_cfg.auto_buffer_resize", True),
    ("SAC", "replay_cfg.num_procs", 2),
    ("SAC", "replay_cfg.num_samples", 2),
    ("PPO", "replay_cfg.dynamic_loading", True),
    ("PPO", "eval_cfg.use_log", False),
    ("PPO", "eval_cfg.use_hidden_state", True),
    ("PPO", "eval_cfg.enable_merge", False),
    ("PPO", "eval_cfg.log_all", True),
]
# ManiSkill2-Learn's defaults of keys that are otherwise refused.
ACCEPTED = {
    "train_cfg.warm_up_training": False,
    "train_cfg.warm_up_train_q_only": -1,
    "rollout_cfg.multi_thread": False,
    "replay_cfg.data_coder_cfg": None,
    "replay_cfg.sampling_cfg": dict(type="OneStepTransition", with_replacement=True, no_random=False),
    "eval_cfg.eval_levels": None,
    "eval_cfg.video_format": "mp4",
    f"{ACTOR}.type": "ContinuousPolicy",
    f"{ACTOR}.nn_cfg.mlp_cfg.pretrained": None,
    f"{ACTOR}.head_cfg.num_heads": 1,
    f"{ENCODER}.global_feat": True,
}


def check(setting, changes):
    kind, spec, needed = SETTINGS[setting]
    cfg = load_config(config_of(kind, CLOUD_SPEC), {"eval_cfg.type": "BatchEvaluation", **needed, **changes})
    EnvSettings.from_cfg(cfg["env_cfg"])
    report_settings(cfg, spec=spec)


@pytest.mark.parametrize(("setting", "key", "value", "alternative"), REFUSED)
def test_refused_by_name_with_the_alternative(setting, key, value, alternative):
    with pytest.raises(InputError, match=f"^{key}.*({alternative})"):
        check(setting, {key: value})


@pytest.mark.parametrize(("setting", "key", "value", "message"), MISFITS)
def test_a_misfit_is_refused(setting, key, value, message):
    with pytest.raises(InputError, match=message):
        check(setting, {key: value})


@pytest.mark.parametrize(("setting", "key", "value"), IDLE)
def test_the_log_names_a_key_without_effect(setting, key, value, caplog):
    with caplog.at_level(logging.INFO, "pyrl"):
        check(setting, {key: value})
    assert f"{key} has no effect" in caplog.text


@pytest.mark.parametrize(
    ("setting", "changes"),
    [*((setting, {}) for setting in SETTINGS), ("SAC", ACCEPTED)],
    ids=[*SETTINGS, "all"],
)
def test_what_works_is_not_remarked_on(setting, changes, caplog):
    with caplog.at_level(logging.INFO, "pyrl"):
        check(setting, changes)
    # Every run says what its networks read, and how it treats terminations unless the config does.
    assert [
        text for text in caplog.messages if not re.search("^The .* reads? |bootstrap through", text)
    ] == []
