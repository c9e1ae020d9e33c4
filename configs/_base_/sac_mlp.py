agent_cfg = dict(
    type="SAC",
    batch_size=256,
    gamma=0.95,
    # Do not bootstrap after a termination: in many tasks it is the only penalty for failure.
    ignore_dones=False,
    update_coeff=0.005,
    alpha=0.2,
    alpha_optim_cfg=dict(type="Adam", lr=3e-4),
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="TanhGaussianHead"),
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape", 256, 256, "action_shape * 2"], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=2,
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 256, 256, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
)
