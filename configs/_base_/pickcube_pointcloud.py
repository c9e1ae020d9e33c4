env_cfg = dict(
    type="gym",
    env_name="PickCube-v0",
    obs_mode="pointcloud",
    control_mode="pd_ee_delta_pose",
    reward_mode="dense",
    obs_frame="ee",
    n_points=1200,
    n_goal_points=50,
    # Training episodes go on after success, which earns the highest reward. Evaluation ends there.
    ignore_dones=True,
)
