# RFCL's reverse curriculum for one CPU core: small networks, short episodes, and an added imitation loss.
_base_ = "./state.py"

# Success ends the episode, so that no steps go to holding still. The scale keeps values as large as they are
# when every such step is rewarded, which is what alpha and imitation_coeff are weighed against.
env_cfg = dict(horizon=50, ignore_dones=False, reward_scale=10)

agent_cfg = dict(
    # In their own units, the squashed relative poses outweigh the world's. Standardised, the world's would
    # count as much, and five episodes say little about those.
    obs_norm=False,
    gamma=0.95,
    ignore_dones=False,
    batch_size=128,
    update_coeff=0.01,
    # Alpha is tuned slowly, and planned actions are small.
    alpha=0.05,
    actor_update_interval=2,
    demo_ratio=0.25,
    imitation_coeff=1.0,
    lr_schedule=dict(type="cosine", start=0.4),
    actor_cfg=dict(
        nn_cfg=dict(mlp_spec=["obs_shape", 128, 128, "action_shape * 2"]), optim_cfg=dict(lr=1e-3)
    ),
    critic_cfg=dict(nn_cfg=dict(mlp_spec=["obs_shape + action_shape", 128, 128, 1]), optim_cfg=dict(lr=1e-3)),
)

train_cfg = dict(
    total_steps=150_000,
    warm_steps=1000,
    n_updates=24,
    n_log=128,
    curriculum_cfg=dict(
        step_size=8,
        min_episodes=2,
        success_rate=0.3,
        hand_over_by=0.13,
        # The imitation loss needs the demonstrations to the end.
        hand_over_buffer=False,
        # The forward curriculum repeats each seed, and so short a run has few episodes to spend.
        forward_seeds=0,
    ),
)
rollout_cfg = dict(envs_per_proc=8)
