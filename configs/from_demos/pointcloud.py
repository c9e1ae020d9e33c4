# Learns from a few raw demonstrations and whole point clouds: retrace, clone, then residual SAC.
# For another task, change env_name, buffer_filenames and the budgets (steps, tries, points).
_base_ = ["../_base_/residual_sac.py", "../_base_/pickcube_pointcloud.py", "../_base_/evaluation.py"]

env_cfg = dict(
    n_points=256,
    # The hand, and what it holds, hide the place that they aim at, so some points are of the first view.
    point_sampling=dict(candidates=1200, first_view=96),
    # A task that has a goal gives its position in the state.
    n_goal_points=-1,
    camera_backend="embree",
    # Only the critic reads the simulator's state.
    critic_state=True,
    relative_poses=True,
    # Success is the only reward, and ends the episode.
    reward_mode="sparse",
    reward_scale=10,
    ignore_dones=False,
    # A stuck episode teaches little after this share of the task's time limit.
    time_horizon_factor=0.65,
)
eval_cfg = dict(env_cfg=dict(time_horizon_factor=1, reward_scale=1))

agent_cfg = dict(
    base_cfg=dict(
        visual_nn_cfg=dict(type="PointKeypoints", feat_dim="pcd_all_channel", xyz_scale=20, near=0.02)
    ),
    clone_cfg=dict(steps=20_000, batch_size=64),
    # A camera places things less exactly than the state does, so the clone must learn to correct its aim.
    demo_replay_cfg=dict(augment=dict(tries=1000, misjudge=0.7)),
    critic_cfg=dict(
        nn_cfg=dict(
            # The state says all that the base's features do, without their noise.
            columns=["critic_only_state", "base_action", "action"],
            mlp_spec=["critic_state_shape + 2 * action_shape", 128, 128, 1],
        )
    ),
)
