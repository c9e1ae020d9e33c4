# PickCube from state and five demonstrations, with episodes that start from their states.
_base_ = "../ppo_dapg_state.py"

agent_cfg = dict(lmbda=0.9, dapg_damping=0.97, demo_replay_cfg=dict(record=dict(num=5)))
train_cfg = dict(total_steps=300_000, n_eval=50_000, curriculum_cfg=dict())
