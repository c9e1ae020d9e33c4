# Behaviour cloning on LiftCube from two 48x48 RGB-D cameras, small enough for a CPU.
_base_ = ["../_base_/bc.py", "../_base_/evaluation.py"]

env_cfg = dict(
    type="gym",
    env_name="LiftCube-v0",
    obs_mode="rgbd",
    control_mode="pd_ee_delta_pose",
    reward_mode="dense",
    ignore_dones=True,
    camera_cfgs=dict(width=48, height=48),
)

agent_cfg = dict(
    batch_size=64,
    demo_replay_cfg=dict(record=dict(num=300)),
    actor_cfg=dict(
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=dict(
                type="NatureCNN", in_channel="image_channels", image_size="image_size", out_feature_size=128
            ),
            mlp_cfg=dict(
                type="LinearMLP",
                mlp_spec=["128 + agent_shape", 256, 256, "action_shape"],
                norm_cfg=None,
                zero_init_output=True,
            ),
        ),
    ),
)

train_cfg = dict(total_steps=4000, n_checkpoint=2000)
