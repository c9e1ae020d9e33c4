# Learns from a few raw demonstrations and whole point clouds: retrace, clone, then DAPG+PPO.
# For another task, change env_name, buffer_filenames, n_goal_points and the budgets (steps, tries, points).
_base_ = ["../_base_/ppo_pointnet.py", "../_base_/pickcube_pointcloud.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(n_points=224, n_goal_points=32, camera_backend="embree")

agent_cfg = dict(
    batch_size=200,
    obs_norm=True,
    dapg_lambda=0.1,
    dapg_damping=0.995,
    clone_cfg=dict(steps=10_000, batch_size=64, lr=2e-3, loss_type="l1_loss"),
    demo_replay_cfg=dict(
        type="ReplayMemory",
        # Planned on first use. Set buffer_filenames to your own raw file instead.
        record=dict(num=10, expert="planner"),
        # The tries are shared among the demonstrations, and each gets at least one.
        augment=dict(tries=500),
    ),
    actor_cfg=dict(
        # Low exploration noise and learning rate, so that PPO does not undo the cloned policy.
        head_cfg=dict(init_log_std=-2.5),
        optim_cfg=dict(lr=1e-5),
        nn_cfg=dict(
            # In decimetres, positions are about as large as colours.
            visual_nn_cfg=dict(mlp_spec=[32, 64, 128], xyz_scale=10),
            mlp_cfg=dict(mlp_spec=["128 + agent_shape", 256, 256, "action_shape"]),
        ),
    ),
    critic_cfg=dict(
        # This optimizer also trains the shared encoder.
        optim_cfg=dict(lr=1e-5),
        nn_cfg=dict(mlp_cfg=dict(mlp_spec=["128 + agent_shape", 256, 256, 1])),
    ),
)

train_cfg = dict(total_steps=8000, n_steps=2000)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=2)
