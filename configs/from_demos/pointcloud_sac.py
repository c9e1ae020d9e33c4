# The point-cloud recipe with a long phase of residual SAC, for a task whose clone is only middling.
_base_ = "./pointcloud.py"

env_cfg = dict(
    # Only the critic reads the simulator's state.
    critic_state=True,
    relative_poses=True,
    # The size of the values, against which alpha holds the correction near 0.
    reward_scale=10,
    # A stuck episode teaches little after this.
    horizon=130,
)
eval_cfg = dict(env_cfg=dict(horizon=200))

agent_cfg = dict(
    _delete_=True,
    type="ResidualSAC",
    base_cfg=_base_.agent_cfg.base_cfg,
    clone_cfg=_base_.agent_cfg.clone_cfg,
    demo_replay_cfg=_base_.agent_cfg.demo_replay_cfg,
    residual_scale=0.1,
    explore_ramp=0.0,
    gamma=0.97,
    ignore_dones=False,
    batch_size=128,
    update_coeff=0.02,
    alpha=0.02,
    automatic_alpha_tuning=False,
    backup_entropy=False,
    actor_q="mean",
    actor_update_interval=2,
    lr_schedule=dict(type="cosine", start=0.5),
    actor_cfg=dict(
        type="ContinuousActor",
        # In the end-effector controllers, the noise is about 3 mm.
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
            # The state says all that the base's features do, without their noise.
            columns=["critic_only_state", "base_action", "action"],
            mlp_spec=["critic_state_shape + 2 * action_shape", 128, 128, 1],
            norm_cfg=dict(type="LN1d"),
            zero_init_output=True,
        ),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
)

train_cfg = dict(
    total_steps=110_000,
    warm_steps=4000,
    n_steps=32,
    n_updates=24,
    n_log=512,
    n_checkpoint=20_000,
    save_replay=True,
)
replay_cfg = dict(type="ReplayMemory", capacity=200_000)
