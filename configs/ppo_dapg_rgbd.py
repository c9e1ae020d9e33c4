# DAPG+PPO on PickCube from two 128x128 RGB-D cameras. Sizes are per GPU, as in ppo_dapg.py.
_base_ = "ppo_dapg.py"

env_cfg = dict(
    _delete_=True,
    type="gym",
    env_name="PickCube-v0",
    obs_mode="rgbd",
    control_mode="pd_ee_delta_pose",
    reward_mode="dense",
    ignore_dones=True,
)

agent_cfg = dict(
    max_kl=0.1,
    detach_actor_feature=True,
    actor_cfg=dict(
        head_cfg=dict(init_log_std=-0.5),
        nn_cfg=dict(
            visual_nn_cfg=dict(
                _delete_=True,
                type="IMPALA",
                in_channel="image_channels",
                image_size="image_size",
                out_feature_size=384,
            ),
            mlp_cfg=dict(mlp_spec=["384 + agent_shape", 256, 128, "action_shape"], zero_init_output=False),
        ),
    ),
    critic_cfg=dict(
        nn_cfg=dict(mlp_cfg=dict(mlp_spec=["384 + agent_shape", 256, 128, 1], zero_init_output=False)),
    ),
)
