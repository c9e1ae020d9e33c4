agent_cfg = dict(
    type="PPO",
    gamma=0.95,
    lmbda=0.95,
    max_kl=0.2,
    num_epoch=6,
    critic_warmup_epoch=4,
    obs_norm=True,
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="GaussianHead", init_log_std=-1, clip_return=True, predict_std=False),
        nn_cfg=dict(
            type="LinearMLP",
            mlp_spec=["obs_shape", 256, 256, "action_shape"],
            norm_cfg=None,
            zero_init_output=True,
        ),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        nn_cfg=dict(
            type="LinearMLP", mlp_spec=["obs_shape", 256, 256, 1], norm_cfg=None, zero_init_output=True
        ),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
)
