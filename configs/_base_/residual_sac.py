# Clones action chunks, freezes that policy, and has SAC learn a small correction to each of its actions.
_base_ = "./residual.py"

agent_cfg = dict(
    type="ResidualSAC",
    # In the end-effector controllers, the correction is then at most 5 mm, with noise of about 1.5 mm.
    # A larger one can leave a task of tight clearance with no success to learn from.
    residual_scale=0.05,
    explore_ramp=0.0,
    gamma=0.97,
    ignore_dones=False,
    batch_size=128,
    update_coeff=0.02,
    # This holds the correction near 0 wherever it gains little. It goes with env_cfg.reward_scale=10.
    alpha=0.02,
    automatic_alpha_tuning=False,
    backup_entropy=False,
    actor_q="mean",
    actor_update_interval=2,
    lr_schedule=dict(type="cosine", start=0.5),
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(
            type="TanhGaussianHead", predict_std=False, init_log_std=-1.2, log_std_bound=(-3, -1.0)
        ),
        nn_cfg=dict(
            type="LinearMLP",
            mlp_spec=["obs_shape", 128, 128, "action_shape"],
            norm_cfg=dict(type="LN1d"),
            zero_init_output=True,
        ),
        optim_cfg=dict(type="Adam", lr=2e-4),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=2,
        nn_cfg=dict(
            type="LinearMLP",
            mlp_spec=["obs_shape + action_shape", 128, 128, 1],
            norm_cfg=dict(type="LN1d"),
            zero_init_output=True,
        ),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
)

train_cfg = dict(
    total_steps=20_000,
    warm_steps=2500,
    n_steps=32,
    n_updates=24,
    n_log=512,
    save_replay=True,
    # Episodes that start late in a demonstration succeed even where the clone rarely does.
    curriculum_cfg=dict(max_demos=100, success_rate=0.3, min_episodes=2, spare_steps=15, hand_over_by=0.25),
)
replay_cfg = dict(type="ReplayMemory", capacity=200_000)
