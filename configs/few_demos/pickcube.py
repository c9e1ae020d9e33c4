# PickCube from state and five scripted demonstrations: SAC with a reverse curriculum.
_base_ = "../sac/pickcube_state.py"

# Success is the only reward, so no shaped one has to be designed.
env_cfg = dict(reward_mode="sparse")

# With all 51 numbers of the state, the networks would overfit five episodes. So they read only the finger
# positions, the hand's tilt, and the offsets from hand to cube and from cube to goal.
_read = [7, 8, 28, 30, 31, 45, 46, 47, 48, 49, 50]

agent_cfg = dict(
    demo_ratio=0.25,
    demo_replay_cfg=dict(record=dict(num=5)),
    actor_cfg=dict(nn_cfg=dict(columns=_read, mlp_spec=[11, 128, 128, "action_shape * 2"])),
    critic_cfg=dict(nn_cfg=dict(columns=[*_read, "action"], mlp_spec=[18, 128, 128, 1])),
)

train_cfg = dict(
    total_steps=40_000, curriculum_cfg=dict(step_size=8, min_episodes=2, success_rate=0.1, hand_over_by=0.1)
)
