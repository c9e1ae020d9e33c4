# Reverse forward curriculum learning (Tao et al., 2024): SAC from 5 demonstrations and a sparse reward.
# This is the paper's fast setting. Its sample-efficient one has num_heads=10, actor_update_interval=20, and
# ten updates for each step.
_base_ = ["../_base_/sac_mlp.py", "../_base_/pickcube_state.py", "../_base_/evaluation.py"]

scale_cfg = dict(sizes="total", schedule="total")

env_cfg = dict(reward_mode="sparse", relative_poses=True, camera_backend="embree", horizon=100)
eval_cfg = dict(env_cfg=dict(horizon=200))

agent_cfg = dict(
    gamma=0.9,
    # Success does not end an episode, and is rewarded at each step.
    ignore_dones=True,
    alpha=1.0,
    target_entropy="-action_shape / 2",
    backup_entropy=False,
    target_heads=2,
    actor_q="mean",
    demo_ratio=0.5,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=5, expert="planner")),
    actor_cfg=dict(nn_cfg=dict(mlp_spec=["obs_shape", 256, 256, 256, "action_shape * 2"])),
    critic_cfg=dict(
        nn_cfg=dict(
            mlp_spec=["obs_shape + action_shape", 256, 256, 256, 1], norm_cfg=dict(_delete_=True, type="LN1d")
        )
    ),
)

train_cfg = dict(
    total_steps=500_000,
    warm_steps=5000,
    n_steps=32,
    n_updates=16,
    # Frontiers move once an iteration.
    n_log=320,
    n_eval=50_000,
    n_checkpoint=50_000,
    save_replay=True,
    curriculum_cfg=dict(
        success_rate=1.0,
        time_factor=1 / 3,
        spare_steps=16,
        weighted=True,
        hand_over_at=0.9,
        hand_over_buffer=True,
        forward_seeds=1000,
    ),
)
rollout_cfg = dict(type="Rollout", num_procs="auto", envs_per_proc=4)
replay_cfg = dict(type="ReplayMemory", capacity=1e6)
