# PickCube from state and five scripted demonstrations: clone them, then DAPG+PPO from their states.
_base_ = "../ppo_dapg_state.py"

agent_cfg = dict(
    lmbda=0.9,
    num_epoch=6,
    dapg_damping=0.9,
    clone_cfg=dict(steps=500, weight_decay=0.1),
    demo_replay_cfg=dict(record=dict(num=5, noise=0.3)),
    actor_cfg=dict(
        head_cfg=dict(init_log_std=-1.8),
        # Five episodes can be memorised through any of the state's 51 numbers. So the policy reads only the
        # fingers, the hand's tilt, and the ways from hand to cube and from cube to goal.
        nn_cfg=dict(
            columns=[7, 8, 28, 30, 31, 45, 46, 47, 48, 49, 50], mlp_spec=[11, 128, 128, "action_shape"]
        ),
    ),
)

env_cfg = dict(horizon=40)
train_cfg = dict(
    total_steps=24_000,
    n_steps=1000,
    n_eval=8000,
    curriculum_cfg=dict(step_size=8, min_episodes=2, success_rate=0.3, hand_over_by=0.25),
)
