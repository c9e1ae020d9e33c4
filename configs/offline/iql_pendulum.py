# IQL from a mixed-quality set of Pendulum episodes.
_base_ = ["../_base_/offline_pendulum.py"]

agent_cfg = dict(
    type="IQL",
    gamma=0.98,
    update_coeff=0.02,
    expectile=0.8,
    beta=1.0,
    actor_cfg=dict(head_cfg=dict(type="GaussianHead", predict_std=False)),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=2,
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 64, 64, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=2e-3),
    ),
    value_cfg=dict(
        type="ContinuousCritic",
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape", 64, 64, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=2e-3),
    ),
)
