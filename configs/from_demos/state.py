# Learns from a few raw demonstrations and the whole state: retrace, clone, then residual PPO.
# For another task, change env_name, buffer_filenames and the budgets (steps, tries).
_base_ = ["../_base_/residual_ppo.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

env_cfg = dict(
    relative_poses=True,
    camera_backend="embree",
    # Success is the only reward, and ends the episode.
    reward_mode="sparse",
    ignore_dones=False,
)

agent_cfg = dict(clone_cfg=dict(steps=15_000, batch_size=256))
