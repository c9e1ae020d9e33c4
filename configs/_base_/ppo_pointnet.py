agent_cfg = dict(
    type="PPO",
    gamma=0.95,
    lmbda=0.95,
    eps_clip=0.2,
    dual_clip=None,
    max_kl=0.2,
    max_grad_norm=0.5,
    critic_coeff=0.5,
    critic_clip=False,
    entropy_coeff=0,
    num_epoch=2,
    critic_warmup_epoch=4,
    obs_norm=False,
    rew_norm=True,
    adv_norm=True,
    recompute_value=True,
    ignore_dones=True,
    shared_backbone=True,
    detach_actor_feature=False,
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="GaussianHead", init_log_std=-1, clip_return=True, predict_std=False),
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=dict(
                type="PointNet", feat_dim="pcd_all_channel", mlp_spec=[64, 128, 512], feature_transform=[]
            ),
            mlp_cfg=dict(
                type="LinearMLP",
                mlp_spec=["512 + agent_shape", 256, 256, "action_shape"],
                norm_cfg=None,
                inactivated_output=True,
                zero_init_output=True,
            ),
        ),
        # The shared encoder is stepped once, by the critic's optimizer.
        optim_cfg=dict(type="Adam", lr=3e-4, param_cfg={"(.*?)visual_nn(.*?)": None}),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        nn_cfg=dict(
            type="Visuomotor",
            visual_nn_cfg=None,
            mlp_cfg=dict(
                type="LinearMLP",
                mlp_spec=["512 + agent_shape", 256, 256, 1],
                norm_cfg=None,
                inactivated_output=True,
                zero_init_output=True,
            ),
        ),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
)
