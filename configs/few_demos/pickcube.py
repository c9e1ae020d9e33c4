# PickCube from state and five demonstrations, with episodes that start from their states.
_base_ = "../ppo_dapg_state.py"

env_cfg = dict(horizon=50)

agent_cfg = dict(gamma=0.9, lmbda=0.9, dapg_damping=0.97, demo_replay_cfg=dict(record=dict(num=5)))

train_cfg = dict(total_steps=300_000, n_steps=2000, n_eval=50_000, n_checkpoint=50_000, curriculum_cfg=dict())

# Scored at the task's own time limit.
eval_cfg = dict(env_cfg=dict(horizon=None))
