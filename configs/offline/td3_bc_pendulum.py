# TD3+BC from a mixed-quality set of Pendulum episodes.
_base_ = ["../_base_/offline_pendulum.py"]

agent_cfg = dict(
    type="TD3BC",
    gamma=0.98,
    update_coeff=0.02,
    # One torque changes Pendulum's return little, so the value needs more weight than the default 2.5.
    alpha=50,
    actor_cfg=dict(head_cfg=dict(type="TanhHead", noise_std=0.1)),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=2,
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 64, 64, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=2e-3),
    ),
)
