# TD3 on Gymnasium's Pendulum, which needs no ManiSkill. A return above -200 counts as solved.
_base_ = ["../sac/pendulum.py"]

agent_cfg = dict(
    # SAC's keys are not inherited.
    _delete_=True,
    type="TD3",
    batch_size=128,
    gamma=0.98,
    update_coeff=0.02,
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="TanhHead", noise_std=0.1),
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape", 64, 64, "action_shape"], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=1e-3),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=2,
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 64, 64, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=2e-3),
    ),
)
