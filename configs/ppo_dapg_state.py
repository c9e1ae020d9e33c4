# DAPG+PPO on PickCube from the simulator's state, with 100 scripted demonstrations and no cloning phase.
_base_ = "ppo_state.py"

agent_cfg = dict(
    dapg_lambda=0.1,
    dapg_damping=0.995,
    demo_replay_cfg=dict(type="ReplayMemory", record=dict(num=100)),
)
