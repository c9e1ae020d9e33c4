# REDQ, from redq.py, on Gymnasium's Pendulum. A return above -200 counts as solved.
_base_ = ["../configs/sac/pendulum.py"]

custom_imports = dict(imports=["redq"])

agent_cfg = dict(
    # SAC's keys are not inherited.
    _delete_=True,
    type="REDQ",
    batch_size=128,
    gamma=0.98,
    update_coeff=0.02,
    actor_cfg=dict(
        type="ContinuousActor",
        head_cfg=dict(type="TanhGaussianHead"),
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape", 64, 64, "action_shape * 2"], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=2e-3),
    ),
    critic_cfg=dict(
        type="ContinuousCritic",
        num_heads=4,
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 64, 64, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=2e-3),
    ),
)
