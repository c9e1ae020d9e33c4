_base_ = ["pickcube_pointcloud.py", "evaluation.py"]

# Offline, a step is a gradient step. More GPUs share a minibatch instead of enlarging it.
scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(
    n_points=256,
    point_sampling=dict(candidates=1200),
    n_goal_points=-1,
    camera_backend="embree",
    reward_mode="sparse",
)

agent_cfg = dict(
    # Planned on first use. Set buffer_filenames to your own raw file instead.
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=10, expert="planner"), augment=dict(tries=500))
)

train_cfg = dict(total_steps=10_000, n_log=1000)
