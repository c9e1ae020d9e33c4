# Learns from a few raw demonstrations and the whole state: retrace, clone, then residual SAC.
# For another task, change env_name, buffer_filenames and the budgets (steps, tries).
_base_ = ["../_base_/residual_sac.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

env_cfg = dict(
    relative_poses=True,
    camera_backend="embree",
    # Success is the only reward, and ends the episode.
    reward_mode="sparse",
    reward_scale=10,
    ignore_dones=False,
    # A stuck episode teaches little after this share of the task's time limit.
    time_horizon_factor=0.65,
)
eval_cfg = dict(env_cfg=dict(time_horizon_factor=1, reward_scale=1))

agent_cfg = dict(clone_cfg=dict(steps=15_000, batch_size=256))
