# Learns from a few raw demonstrations and the whole state: retrace, clone, then DAPG+PPO.
# For another task, change env_name, buffer_filenames and the budgets (steps, tries).
_base_ = ["../_base_/ppo_mlp.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(relative_poses=True, camera_backend="embree")

agent_cfg = dict(
    batch_size=500,
    num_epoch=4,
    dapg_lambda=0.1,
    dapg_damping=0.995,
    clone_cfg=dict(steps=20_000, batch_size=128, lr=2e-3, loss_type="l1_loss"),
    demo_replay_cfg=dict(
        type="ReplayMemory",
        # Planned on first use. Set buffer_filenames to your own raw file instead.
        record=dict(num=10, expert="planner"),
        # The tries are shared among the demonstrations, and each gets at least one.
        augment=dict(tries=300),
    ),
    # Low exploration noise and learning rate, so that PPO does not undo the cloned policy.
    actor_cfg=dict(head_cfg=dict(init_log_std=-3.5), optim_cfg=dict(lr=3e-6)),
)

train_cfg = dict(total_steps=8000, n_steps=4000)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=2)
