# PickCube from state and five scripted demonstrations: SAC, with episodes that start from their states.
_base_ = "../sac/pickcube_state.py"

agent_cfg = dict(demo_ratio=0.25, demo_replay_cfg=dict(record=dict(num=5)))
train_cfg = dict(total_steps=40_000, curriculum_cfg=dict())
