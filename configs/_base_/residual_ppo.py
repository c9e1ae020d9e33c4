# Clones action chunks, freezes that policy, and has PPO learn a small correction to each of its actions.
_base_ = "./residual.py"

agent_cfg = dict(
    type="ResidualPPO",
    # In the end-effector controllers, the correction is then at most 10 mm, with noise of about 2 mm.
    residual_scale=0.1,
    gamma=0.98,
    lmbda=0.9,
    ignore_dones=False,
    obs_norm=True,
    batch_size=500,
    num_epoch=8,
    critic_warmup_epoch=8,
    max_kl=0.1,
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="GaussianHead", init_log_std=-1.5, predict_std=False),
        nn_cfg=dict(
            type="LinearMLP",
            mlp_spec=["obs_shape", 256, 256, "action_shape"],
            norm_cfg=None,
            zero_init_output=True,
        ),
        optim_cfg=dict(type="Adam", lr=1e-4),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        nn_cfg=dict(
            type="LinearMLP",
            mlp_spec=["obs_shape + critic_state_shape", 256, 256, 1],
            norm_cfg=None,
            zero_init_output=True,
        ),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
)

train_cfg = dict(total_steps=8000, n_steps=4000)
