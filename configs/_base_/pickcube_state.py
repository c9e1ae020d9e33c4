env_cfg = dict(
    type="gym",
    env_name="PickCube-v0",
    obs_mode="state",
    control_mode="pd_ee_delta_pose",
    reward_mode="dense",
    # Training episodes go on after success, which earns the highest reward. Evaluation ends there.
    ignore_dones=True,
)
