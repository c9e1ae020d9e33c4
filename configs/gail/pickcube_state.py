# GAIL on PickCube from the simulator's state, with 100 scripted demonstrations.
_base_ = "../sac/pickcube_state.py"

agent_cfg = dict(
    type="GAIL",
    # The learned reward is positive, so an agent whose episodes ended at success would avoid it.
    ignore_dones=True,
    env_reward_proportion=0.3,
    imitation_coeff=0,
    discriminator_batch_size=512,
    discriminator_update_freq=0.25,
    discriminator_update_n=5,
    discriminator_cfg=dict(
        type="ContinuousCritic",
        nn_cfg=dict(type="LinearMLP", mlp_spec=["obs_shape + action_shape", 128, 128, 1], norm_cfg=None),
        optim_cfg=dict(type="Adam", lr=3e-4),
    ),
)
