agent_cfg = dict(
    type="SAC",
    batch_size=256,
    gamma=0.95,
    update_coeff=0.005,
    alpha=0.2,
    alpha_optim_cfg=dict(type="Adam", lr=3e-4),
    # One encoder, trained by the critic's loss alone.
    shared_backbone=True,
    detach_actor_feature=True,
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="TanhGaussianHead"),
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=dict(
                type="PointNet", feat_dim="pcd_all_channel", mlp_spec=[64, 128, 512], feature_transform=[]
            ),
            mlp_cfg=dict(
                type="LinearMLP",
                mlp_spec=["512 + agent_shape", 256, 256, "action_shape * 2"],
                norm_cfg=None,
                zero_init_output=True,
            ),
        ),
        optim_cfg=dict(type="Adam", lr=3e-4, param_cfg={"(.*?)visual_nn(.*?)": None}),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=2,
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=None,
            mlp_cfg=dict(
                type="LinearMLP",
                mlp_spec=["512 + agent_shape + action_shape", 256, 256, 1],
                norm_cfg=None,
                zero_init_output=True,
            ),
        ),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
)
